"""What is remembered between tokens to save host time must never go stale, and the benchmark of that time must run."""

import weakref

import bench_depth
import mlx.core as mx
import pytest
from support import K3, ON_A_MAC

from mlx_kimi import kernels
from mlx_kimi.model.layers import Linear
from mlx_kimi.model.module import Module


def test_a_modules_attributes_follow_its_items():
    module = Module()
    module.weight = mx.array(1)
    module.update({"weight": mx.array(2)})
    assert module.weight.item() == module.parameters()["weight"].item() == 2
    module.weight = None
    assert module.weight is None and module.parameters() == {}
    for remove in (module.clear, lambda: module.pop("weight"), lambda: delattr(module, "weight")):
        module.weight = mx.array(3)
        assert module.weight.item() == 3
        remove()
        assert not hasattr(module, "weight")


def test_a_linear_layer_uses_new_weights_and_lets_go_of_old_ones(backend):
    layer, x = Linear(8, 8, kernels.select(backend)), mx.ones((1, 8))
    for scale in (1, 2):
        layer.update({"weight": scale * mx.eye(8)})
        assert layer(x).tolist() == [[scale] * 8]
    held = weakref.ref(layer.weight), weakref.ref(layer.matrix)
    layer.clear()
    assert [reference() for reference in held] == [None, None]


@pytest.mark.skipif(ON_A_MAC, reason="the C kernels are built on Linux only")
def test_the_depth_benchmark_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(bench_depth, "SLOTS", (20,))
    results = bench_depth.measure(tmp_path, K3 | {"num_experts": 32}, list(bench_depth.PARTS), rounds=1)
    layers = [f"{backend}, a cached layer{how}" for backend in ("cpu", "metal") for how in ("", ", predicting")]
    assert list(results) == ["policy, 20 slots, a token", *layers, "metal, a read"]
