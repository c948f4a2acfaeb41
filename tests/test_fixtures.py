"""Compares models with the results that Moonshot's code computed for the external fixtures."""

import mlx.core as mx
import numpy as np
import pytest
import reference
from support import TOLERANCE, error, logits, shared

import mlx_kimi
from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import trunk
from mlx_kimi.kernels import tuning

RELEASES = ["k3-tiny", "k3-wide", "kimi-linear-tiny"]
CONTAINERS = [f"{name}.waste" for name in (*RELEASES, "k3-tiny-vq4p", "kimi-linear-tiny-vq2r")]


def expected(name):
    """Returns a fixture's stored results, under the same keys for a release and for a container."""
    stored = {
        key: np.array(value) for key, value in mx.load(str(shared("fixtures", name, "expected.safetensors"))).items()
    }
    stored |= {key.removeprefix("release."): value for key, value in stored.items() if key.startswith("release.")}
    if "routes" in stored:
        stored |= {f"layer.{layer}.topk_ids": routes for layer, routes in enumerate(stored["routes"].swapaxes(0, 1))}
    return stored


@pytest.mark.parametrize("chunks", [[40], [7, 1, 19, 2], [1]], ids=["one pass", "uneven", "by token"])
@pytest.mark.parametrize("name", RELEASES + CONTAINERS)
def test_logits_and_experts(name, chunks, backend, load):
    wanted = expected(name)
    routes = {}
    model, _ = load(shared("fixtures", name), backend=backend, dtype="float32")
    if backend == "metal":  # Cover both decode algorithms, not only the one that happens to be faster here.
        model.kernels.use("experts", tuning.Designs("table" if name in CONTAINERS[:2] else "codebook").implementation)
    with model.observing(lambda layer, chosen: routes.setdefault(layer, []).append(chosen)):
        assert error(logits(model, wanted["input_ids"], chunks), wanted["logits"]) <= TOLERANCE
    assert len(routes) == model.plan.footprint.layers > 0
    for layer, chosen in routes.items():
        assert np.array_equal(np.sort(np.concatenate(chosen)), np.sort(wanted[f"layer.{layer}.topk_ids"]))


@pytest.mark.parametrize("name", RELEASES + CONTAINERS)
def test_greedy_tokens(name, backend, load):
    wanted = expected(name)
    model, tokenizer = load(shared("fixtures", name), backend=backend, dtype="float32")
    tokenizer.eos_token_ids = set()
    steps = mlx_kimi.stream_generate(model, tokenizer, wanted["input_ids"], max_tokens=16)
    assert [step.token for step in steps] == wanted["greedy_ids"].tolist()


@pytest.mark.parametrize("name", RELEASES)
def test_long_prompt(name, backend, load):
    wanted = expected(name)
    model, _ = load(shared("fixtures", name), backend=backend, dtype="float32")
    assert error(logits(model, wanted["long.input_ids"], [70])[-8:], wanted["long.logits_last"]) <= TOLERANCE


@pytest.mark.parametrize("name", CONTAINERS)
def test_trunk_is_mapped_without_loss(name):
    source = checkpoint.open_path(shared("fixtures", name))
    rows = {key.removeprefix("rows."): value for key, value in expected(name).items() if key.startswith("rows.")}
    assert rows
    for key, wanted in rows.items():
        tensor = (source.trunk | source.vision)[key.removeprefix("language_model.")]
        held = trunk.read_matrix(tensor, trunk.lossless_encoding(tensor), lambda matrix: matrix.decode())
        assert np.array_equal(np.array(held.decode()).reshape(tensor.shape)[-8:], wanted)


@pytest.mark.parametrize("name", ["k3-tiny", "kimi-linear-tiny", "k3-tiny-vq4p.waste", "kimi-linear-tiny-vq2r.waste"])
def test_our_float64_reference_agrees(name):
    wanted = expected(name)
    got = reference.logits(*reference.read(shared("fixtures", name)), wanted["input_ids"])
    assert error(got, wanted["logits"]) <= 1e-5
