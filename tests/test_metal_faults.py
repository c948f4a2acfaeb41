"""Faults planted in the shipped Metal sources must be caught, or the emulator proves nothing."""

import re
import shutil

import emulator
import mlx.core as mx
import numpy as np
import pytest
from conftest import ON_A_MAC
from support import IDS, TOLERANCE, error, logits

from mlx_kimi import kernels
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.kernels import check, experts, gpu, tuning
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.quants import VQ, Mxfp4

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="faulty kernels are not run on a real GPU")
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SOURCES = {path.name: path.read_text() for path in gpu.SOURCES.iterdir() if path.suffix in (".metal", ".h")}
USED_BY = {
    "kda.metal": "kda",
    "mix.metal": "mix",
    "common.h": "mix",
    "activate.metal": "activate",
    "route.metal": "route",
    "search.metal": "search",
}


@pytest.fixture
def plant(metal, tmp_path, monkeypatch):
    def edit(file, old, new, occurrence=0):
        pieces = SOURCES[file].split(old)
        assert len(pieces) > occurrence + 1
        monkeypatch.setattr(gpu, "SOURCES", shutil.copytree(gpu.SOURCES, tmp_path / "metal"))
        (gpu.SOURCES / file).write_text(old.join(pieces[: occurrence + 1]) + new + old.join(pieces[occurrence + 1 :]))
        gpu.compiled.cache_clear()

    return edit


def first_fault(file):
    forms = [ExpertForm.all_in(0, 0, encoding) for encoding in (VQ(), Mxfp4())]
    cases = (case for case in Samples().cases([], forms) if case[0] == USED_BY.get(file, "experts"))
    fast = list(tuning.metal_sets().values())[file == "vq_lookup.metal"]
    faults = (check.fault(getattr(fast, op), kernels.OPERATIONS[op].plain, arguments) for op, _, arguments in cases)
    return next(filter(None, faults), None)


@pytest.mark.parametrize(
    ("file", "which"), [(f, i) for f, text in sorted(SOURCES.items()) for i in range(text.count(BARRIER))]
)
def test_each_barrier_is_needed(file, which, plant):
    assert first_fault(file) is None
    plant(file, BARRIER, "", which)
    assert re.search("order of the threads|disagrees", first_fault(file))


@pytest.mark.parametrize(
    ("file", "old", "new", "symptom"),
    [
        ("matvec.metal", "v < COLS / 8", "v <= COLS / 8", "bounds|disagrees"),
        ("matvec.metal", "s < SLICES", "s < SLICES - 1", "disagrees"),
        ("matvec.metal", "if (writes) {", f"if (writes) {{ {BARRIER}", "barrier"),
        ("matvec.metal", "partial[256]", "partial[2048]", "threadgroup memory"),
        ("matvec.metal", "const device ulong* job", "const constant ulong* job", "cannot initialize"),
        ("decode_vq.h", "stage * 256", "stage * 255", "disagrees"),
        ("decode_mxfp4.h", "octet / 4", "octet / 4 + 1", "disagrees"),
        ("unpack.metal", "r < 4 &&", "r < 3 &&", "disagrees"),
        ("kda.metal", "window[which][j + 1]", "window[which][j + 2]", "bounds"),
        ("vq_lookup.metal", "end - first, 8u", "end - first, 7u", "disagrees"),
        ("route.metal", "if (rank < TOP_K)", "if (rank <= TOP_K)", "bounds"),
        ("search.metal", "p < paths; p++) {", "p < 1; p++) {", "disagrees"),
        ("search.metal", "index < ulong", "index <= ulong", "bounds"),
        ("mix.metal", "j <= count", "j < count", "disagrees"),
        ("activate.metal", "column < width", "column <= width", "bounds|order"),
    ],
)
def test_planted_fault(file, old, new, symptom, plant):
    plant(file, old, new)
    assert re.search(symptom, first_fault(file))


def test_a_32_bit_slot_offset(plant):
    plant("common.h", "(pool) + (offsets)[0]", "(pool) + uint((offsets)[0])")
    near, far = (Samples().experts(ExpertForm.all_in(64, 64, VQ()), SITU, np.array([[0]]), skip) for skip in (0, 2**32))
    assert check.fault(experts.metal, experts.plain, near) is None
    assert "disagrees" in check.fault(experts.metal, experts.plain, far)


@pytest.mark.parametrize(("new", "symptom"), [("s[i] *= 1.0f", "disagrees"), ("s[i] *= nothing", "failed")])
def test_the_self_check_falls_back(new, symptom, plant, tiny, load):
    wanted = logits(load(tiny("k3"), backend="ops")[0], IDS)
    plant("kda.metal", "s[i] *= decays[first_key + i]", new)
    with pytest.warns(UserWarning, match=f"metal kernel kda .* {symptom}") as caught:
        model, _ = load(tiny("k3"))
    assert len(caught) == 1
    assert error(logits(model, IDS), wanted) <= TOLERANCE


def test_pointers_and_references_name_their_address_space():
    """Metal demands it, and the emulator's dialect does not."""
    declaration = re.compile(r"((?:\w+ )*)(?:float\d?|half\d?|u?int|uchar|ushort|ulong|Packed|Octet)[*&]")
    assert [match[1] for match in declaration.finditer("float* p; const device uint* q;")] == [
        "",
        "const device ",
    ]
    for name, text in SOURCES.items():
        for match in declaration.finditer(re.sub("//.*", "", text)):
            assert {"device", "threadgroup", "thread", "constant"} & set(match[1].split()), (name, match[0])


def test_the_emulator_declares_what_mlx_declares(tmp_path, capfd):
    names, inputs = (
        ["small", "large", "table"],
        [mx.zeros(7), mx.zeros((2, 4), mx.float16), mx.zeros(8, mx.uint64)],
    )
    source = "y[0] = large_shape[0];"
    kernel = mx.fast.metal_kernel(name="probe", input_names=names, output_names=["y"], source=source)
    launch = {
        "output_shapes": [(1,)],
        "output_dtypes": [mx.float32],
        "grid": (1, 1, 1),
        "threadgroup": (1, 1, 1),
    }
    mx.export_function(
        str(tmp_path / "probe.mlxfn"), lambda *x: kernel(inputs=list(x), verbose=True, **launch), *inputs
    )
    declared = re.findall(r"^\s+(.*\*) (\w+) \[\[buffer", capfd.readouterr().out, re.MULTILINE)
    assert declared == [
        (kind, name) for kind, name, _ in emulator.parameters(names, inputs, ["y"], [mx.float32], source)
    ]
