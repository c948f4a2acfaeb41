"""What only runs on a Mac, with the platform faked and the GPU emulated."""

import ctypes
import errno
import fcntl
import io
import json
import os
import platform
import re
import runpy
import sys
from collections import Counter
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest
import reference
from conftest import ON_A_MAC
from mlx.utils import tree_flatten
from support import IDS, K3, ROOT, TOLERANCE, error, invoke, logits, reported
from synthetic import text_config, write_container

import mlx_kimi
from mlx_kimi import durable, memory, user_cache
from mlx_kimi.experts import methods
from mlx_kimi.kernels import experts, gpu, tuning
from mlx_kimi.memplan import paging
from mlx_kimi.units import GB, MiB

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="the rest of the suite takes these paths there")
VIEWS = {"Reshape", "Slice", "Broadcast", "Transpose", "Squeeze", "ExpandDims", "Split", "View", "Flatten", "Unflatten"}


def test_macos_calls(tiny, load, metal, monkeypatch):
    wanted, calls, libc = reference.logits(*reference.read(tiny("k3")), IDS), [], memory.libc

    class MacLibrary:
        madvise, mprotect = libc.madvise, libc.mprotect

        def proc_pid_rusage(self, pid, flavor, usage):
            usage[9], usage[30] = 100 * MiB, 200 * MiB

        def sysctlbyname(self, name, value, *_):
            calls.append(name)
            ctypes.cast(value, ctypes.POINTER(ctypes.c_uint64))[0] = 5

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(memory, "libc", MacLibrary())
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, *request: calls.append(request))
    monkeypatch.setattr(
        mx, "device_info", lambda: {"device_name": "Apple M5", "max_recommended_working_set_size": 2 * GB}
    )
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: calls.append(("wired", size)))
    monkeypatch.setattr(mx, "set_cache_limit", lambda size: calls.append(("cache", size)))
    model, _ = load(tiny("k3"))
    assert error(logits(model, IDS), wanted) <= TOLERANCE
    assert (model.backend, model.experts.store.method, model.plan.budget_bytes) == ("metal", "direct", 2 * GB)
    assert set(calls) == {
        (48, 1),
        ("wired", 2 * GB),
        ("cache", 16 * MiB),
        b"vm.compressor_bytes_used",
    }  # 48 is F_NOCACHE
    assert (memory.held(), memory.peak()) == (100 * MiB, 200 * MiB)


@pytest.mark.parametrize("winners", tuning.metal_sets().values(), ids=tuning.metal_sets())
def test_the_faster_designs_are_used_and_remembered(winners, tiny, load, metal, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path, timed, forms = user_cache.folder() / "tuning.json", [], (winners.experts, winners.linear)
    user_cache.write_json(path, "damaged")
    monkeypatch.setattr(tuning, "seconds", lambda form, _: timed.append(form) or float(form not in forms))
    for _ in range(2):
        monkeypatch.setattr(tuning, "_chosen_here", {})  # as in a new process
        model, _ = load(tiny("k3-vq3r"), trunk_bits=4)
        assert (model.kernels.experts, model.kernels.linear) == forms and len(timed) == 4
    assert json.loads(path.read_text())["format_version"] == 1
    assert (
        error(logits(model, IDS[:4], [1]), logits(load(tiny("k3-vq3r"), backend="cpu", trunk_bits=4)[0], IDS[:4]))
        <= TOLERANCE
    )


def one_token(model, monkeypatch):
    """Counts our kernels, MLX's operations other than views, and waits for the GPU."""
    counts, evaluate, launch, cache = Counter(), mx.eval, gpu.launch, model.make_cache()
    model.next_logits([1], cache)

    def counted(*arrays, waits):
        graph = io.StringIO()
        flat = [a for a in dict(tree_flatten(list(arrays))).values() if isinstance(a, mx.array)]
        if flat:
            mx.export_to_dot(graph, *flat)
        names = re.findall(r'label ="(\w+)"', graph.getvalue())
        counts["MLX"] += sum(name not in VIEWS for name in names)
        counts["in flight"] += len(names)
        if waits and sys._getframe(2).f_globals["__name__"] != "emulator":  # which evaluates what a GPU would queue
            counts["waits"] += counts.pop("in flight") > 0
        evaluate(flat)

    def ours(*arguments, **options):
        counts.update(["ours", "in flight"])
        return launch(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(mx, "eval", lambda *arrays: counted(*arrays, waits=True))
        patch.setattr(mx, "async_eval", lambda *arrays: counted(*arrays, waits=False))
        patch.setattr(mx.fast, "rms_norm", lambda x, *_: mx.tanh(x))  # one dispatch on Metal, and several here
        patch.setattr(gpu, "launch", ours)
        model.next_logits([1], cache)
    return counts


@pytest.mark.parametrize(
    ("kind", "design", "most"), [("K", "mlx", 61), ("M", "mlx", 68), ("K", "fused", 31), ("M", "fused", 44)]
)
def test_dispatches_and_waits_of_a_k3_layer(kind, design, most, load, metal, tmp_path, monkeypatch):
    """The difference between a model and one with a layer more. Every matrix is 4-bit, as in K3's container."""
    sizes = {key: value for key, value in K3.items() if isinstance(value, int) and key != "num_hidden_layers"}
    sizes |= dict.fromkeys(["q_lora_rank", "moe_intermediate_size", "routed_expert_hidden_size", "num_experts"], 128)
    totals = []
    for layers in ("KK", f"KK{kind}"):
        config = text_config(layers, {"num_heads": 64, "head_dim": 128}, **sizes | {"attn_res_block_size": 12})
        model, _ = load(write_container(tmp_path / layers, config))
        vars(model.kernels).update(experts=experts.metal, linear=tuning.DESIGNS["linear"][design])
        monkeypatch.setattr(model.experts.readers, "finished", all_at_once(model.experts))
        totals.append(one_token(model, monkeypatch))
    layer = totals[1] - totals[0]
    print(kind, design, dict(layer))
    assert layer["waits"] == 1 and layer["ours"] + layer["MLX"] <= most


def all_at_once(cache):
    """So that the count does not depend on how the reads happen to finish."""
    finished = cache.readers.finished

    def wait_for_all(wait):
        reads = []
        while len(reads) < len(cache._reading):
            reads += finished(True)
        return reads

    return wait_for_all


def refuse(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_macs_network_drive(tiny, tmp_path, load, monkeypatch):
    """It has no uncached reads, no full flush and no locks. This Mac has no caffeinate either."""
    wanted, flushed = reported("generate", "--model", tiny("brief"), "-p", "a", "-m", "3")["tokens"], []
    model, _ = load(tiny("brief"), io="mmap")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(memory, "_mac_usage", lambda pid: [100 * MiB] * 64)
    monkeypatch.setattr(paging, "paged_out", int)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2 * GB})
    monkeypatch.setattr(mx, "set_wired_limit", int)
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.ENOTSUP))
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOTSUP))
    monkeypatch.setattr(os, "fsync", flushed.append)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not methods.can_populate() and logits(model, IDS).any()
    assert reported("mirror", "--model", tiny("brief"), "--out", tmp_path / "mirror")["experts"] == 8 and flushed
    flags = ["generate", "--model", tiny("brief"), "-p", "a", "-m", "3", "--mirror", tmp_path / "mirror"]
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.7", (), ""))
    done = invoke(*flags, "-o", tmp_path / "out", "--json")
    assert json.loads(done.stdout)["tokens"] == wanted and "macOS 15" in done.stderr
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.EIO))
    with pytest.raises(mlx_kimi.WriteError, match="Input/output"):
        durable.write(tmp_path / "file", b"")


def test_the_compressor_counts_as_paging(monkeypatch):
    def sysctlbyname(name, value, *_):
        ctypes.cast(value, ctypes.POINTER(ctypes.c_uint64))[0] = 7 * GB

    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(used=GB))
    monkeypatch.setattr(memory, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert paging.paged_out() == 8 * GB
    memory.trim()  # with no malloc_trim


def test_a_mac_builds_no_c(monkeypatch):
    calls = []
    fake = SimpleNamespace(Extension=lambda *_, **__: None, setup=lambda **options: calls.append(options))
    monkeypatch.setitem(sys.modules, "setuptools", fake)
    monkeypatch.setattr(sys, "platform", "darwin")
    runpy.run_path(ROOT / "setup.py")
    assert calls == [{}]
