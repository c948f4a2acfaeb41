"""Faults planted in the shipped Metal sources must be caught, or the emulator proves nothing."""

import re
import shutil
from dataclasses import replace

import emulator
import mlx.core as mx
import numpy as np
import pytest
from support import IDS, ON_A_MAC, TOLERANCE, error, logits

from mlx_kimi import kernels
from mlx_kimi.kernels import check, experts, gpu
from mlx_kimi.kernels.cases import Case, KernelUse, conversion_cases, expert_cases, model_cases
from mlx_kimi.kernels.samples import SITU, Samples
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.quants import VQ, Dense, ExpertLayout, Mxfp4

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="faulty kernels are not run on a real GPU")
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SOURCES = {path.name: path.read_text() for path in gpu.SOURCES.iterdir() if path.suffix in (".metal", ".h")}
USED_BY = {
    "activate.metal": "activate",
    "common.h": "residual_norm",
    "kda.metal": "kda",
    "kda_inputs.metal": "kda",
    "latent_attention.metal": "latent_attention",
    "latent_attention_merge.metal": "latent_attention",
    "matvec_transposed.metal": "per_head",
    "residual_norm.metal": "residual_norm",
    "route.metal": "route",
    "search.metal": "search",
    "top_k.h": "route",
    "unpack.metal": "unpack",
}
USE = KernelUse(
    unpacked=[Mxfp4()],
    per_head=[Dense(mx.float32)],
    kda=(1, 16, 4),
    latents=(24, 32),
    router=(300, 5),
    residual_width=300,
)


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
    operation, encoding = USED_BY.get(file, "experts"), Mxfp4() if "mxfp4" in file else VQ()
    cases = [
        *model_cases(replace(USE, experts=[ExpertLayout.uniform(0, 0, encoding)])),
        *conversion_cases([], [(3, 4)]),
    ]
    implementation = kernels.metal_kernels().fast[operation]
    if file.startswith("vq_table"):
        implementation = Designs("table").implementation
        layout = ExpertLayout.uniform(2048, 64, VQ())  # So wide that each split has several steps.
        arguments = Samples().experts(layout, SITU, np.array([[0]]))
        cases.append(Case(operation, "", arguments))
    faults = (check.find_fault(implementation, case) for case in cases if case.operation == operation)
    return next(filter(None, faults), None)


@pytest.mark.parametrize(
    ("file", "which"), [(f, i) for f, text in sorted(SOURCES.items()) for i in range(text.count(BARRIER))]
)
def test_each_barrier_is_needed(file, which, plant):
    assert first_fault(file) is None
    plant(file, BARRIER, "", which)
    assert re.search("order of the threads|disagrees|out of bounds", first_fault(file))


@pytest.mark.parametrize(
    ("file", "old", "new", "symptom"),
    [
        ("matvec.metal", "index < cols / BLOCK_WEIGHTS", "index <= cols / BLOCK_WEIGHTS", "bounds|disagrees"),
        ("matvec.metal", "ushort(8)", "ushort(4)", "disagrees"),
        ("matvec.metal", "< rows) {\n    result", f"< rows) {{ {BARRIER}\n    result", "barrier"),
        ("matvec.metal", "STAGED_BOOK_SIZE + 1", "2049", "threadgroup memory"),
        ("matvec.metal", "const device Job& job", "const constant Job& job", "address space"),
        ("matvec.metal", "previous[at]", "0.0f", "disagrees"),
        ("matvec_batch.metal", "HALF_BLOCK + step + s", "step + s", "disagrees"),
        ("matvec_transposed.metal", "row += LANES", "row += 2 * LANES", "disagrees"),
        ("matmul.metal", "pair[STRIDE]", "pair[1]", "disagrees"),
        ("matmul.metal", "n < count && row", "row", "bounds|order"),
        ("fragments.h", "lane / 2 % 4", "lane % 4", "disagrees|order"),
        ("decode_vq.h", "(stage << BITS) + entry", "entry", "disagrees"),
        ("decode_mxfp4.h", "m.scales[number]", "m.scales[number + 1]", "disagrees"),
        ("unpack.metal", "row >= job.rows", "row > job.rows", "bounds"),
        ("kda_inputs.metal", "token + j < PAST", "token + j <= PAST", "bounds|disagrees"),
        ("vq_table.metal", "(byte + 2) % 3", "byte % 3", "disagrees"),
        ("vq_table_sum.metal", "split < splits", "split < splits - 1", "disagrees"),
        ("latent_attention.metal", "side ^= 1", "side = 0", "order|disagrees"),
        ("latent_attention.metal", "seen_by_first + token", "seen_by_first", "disagrees|bounds"),
        ("latent_attention_merge.metal", "sum * shrink", "sum", "disagrees"),
        ("route.metal", "if (t < TOP_K) {", "if (t <= TOP_K + 3) {", "bounds|order"),
        ("top_k.h", "? NO_KEY : keys[i]", "? keys[i] : keys[i]", "disagrees"),
        ("search.metal", "earlier >= stage", "earlier >= 1", "disagrees"),
        ("search.metal", "index >= ulong", "index > ulong", "bounds"),
        ("residual_norm.metal", "j <= saved_count", "j < saved_count", "disagrees"),
        ("activate.metal", "i < size", "i <= size", "bounds|order"),
        ("activate.metal", "STORE(y, i,", "STORE(y, i + 20000,", "bounds"),
    ],
)
def test_planted_fault(file, old, new, symptom, plant):
    plant(file, old, new)
    assert re.search(symptom, first_fault(file))


def test_a_32_bit_slot_offset(plant):
    plant("packed.h", "+ at.codes", "+ uint(at.codes)")
    layout = ExpertLayout.uniform(0, 0, VQ())
    near, far = (next(expert_cases(layout, KernelUse(segment_bytes=size))) for size in (2**30, 2**33))
    assert check.find_fault(experts.metal, near) is None
    assert "disagrees" in check.find_fault(experts.metal, far)


@pytest.mark.parametrize(("new", "symptom"), [("*= 1.0f", "disagrees"), ("*= nothing", "failed")])
def test_the_self_check_falls_back(new, symptom, plant, tiny, load):
    wanted = logits(load(tiny("k3"), backend="ops")[0], IDS)
    plant("kda.metal", "*= decay[i]", new)
    with pytest.warns(UserWarning, match=f"metal kernel kda .* {symptom}") as caught:
        model, _ = load(tiny("k3"))
    assert len(caught) == 1
    assert error(logits(model, IDS), wanted) <= TOLERANCE


def test_pointers_and_references_name_their_address_space():
    """Metal requires an address space on each, and the emulator's dialect does not."""
    declaration = re.compile(
        r"((?:\w+ )*)(?:float\d?|half\d?|u?int\d?|uchar|ushort|ulong|Packed|Block|Inputs|Job|AttentionSizes)[*&]"
    )
    assert [match[1] for match in declaration.finditer("float* p; const device uint* q;")] == [
        "",
        "const device ",
    ]
    for name, text in SOURCES.items():
        for match in declaration.finditer(re.sub("//.*", "", text)):
            assert {"device", "threadgroup", "thread", "constant", "BOOK_SPACE"} & set(match[1].split()), (
                name,
                match[0],
            )


def test_the_emulator_declares_what_mlx_declares(tmp_path, capfd):
    names = ["small", "large", "table", "scalar"]
    inputs = [mx.zeros(7), mx.zeros((2, 4), mx.float16), mx.zeros(8, mx.uint64), mx.array(1, mx.uint32)]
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
    declared = re.findall(r"^\s+(.*[*&]) (\w+) \[\[buffer", capfd.readouterr().out, re.MULTILINE)
    assert declared == [
        (kind, name) for kind, name, _ in emulator.parameters(names, inputs, ["y"], [mx.float32], source)
    ]
