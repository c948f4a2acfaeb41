"""What the Metal path costs at K3's size, counted with no GPU. `scripts/gpu_census.py` and `gpu_counts.py` count it."""

import json
import re
import subprocess
import sys

import gpu_census
import gpu_counts
import mlx.core as mx
import pytest
from apple_gpu.listing import Listing
from gpu_census import take_census
from support import ON_A_MAC, ROOT

import mlx_kimi
from mlx_kimi.experts.groups import GROUP_ROWS
from mlx_kimi.kernels import experts, gpu
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.memplan import gpu_cycles
from mlx_kimi.quants import Affine

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="a Mac would wire the census's cache of 11 GB")
MAX_DISPATCHES = {"KDA": 24, "KDA, starting a block": 24, "MLA": 32}
# The limits on GPU cycles per weight are what MLX's and ggml's kernels take, counted in the same way. Neither has a
# kernel for VQ3R to compare with.
MAX_CYCLES = {"affine4": 4.8, "affine8": 4.5, "mxfp4": 7.8, "q2_k": 5.8, "q4_k": 6.6, "iq2_xxs": 11.9}
MAX_CYCLES |= {"vq3r": 2.8, "vq3r_codebook": 6}


@pytest.mark.parametrize(("design", "dispatches_per_extra_batch"), [("codebook", 2), ("table", 4)])
@pytest.mark.parametrize("kind", MAX_DISPATCHES)
def test_a_decoded_layer(kind, design, dispatches_per_extra_batch):
    cached, streamed = (take_census(kind, 1, streaming, Designs(design)) for streaming in (False, True))
    assert (cached.expert_batches, streamed.expert_batches) == (1, 16)
    assert cached.dispatches <= MAX_DISPATCHES[kind]
    assert streamed.dispatches == cached.dispatches + 15 * dispatches_per_extra_batch
    assert cached.host_waits == streamed.host_waits == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [("KDA", {"dtype": mx.bfloat16}), ("MLA", {"dtype": mx.bfloat16}), ("MLA", {"latents": Affine(8, 64)})],
    ids=str,
)
def test_a_decoded_layer_in_lower_precision(kind, options):
    assert take_census(kind, 1, False, **options).dispatches <= MAX_DISPATCHES[kind]


@pytest.mark.parametrize("tokens", gpu_census.TOKENS[1:-1])
@pytest.mark.parametrize("kind", ["KDA", "MLA"])
def test_a_prompt_waits_once_and_stays_within_the_plan(kind, tokens):
    census = take_census(kind, tokens, streaming=False)
    assert census.host_waits == 1
    assert census.expert_weight_reads <= 1 + tokens * 16 / 896 / 64  # once for each tile of an expert's rows
    plan = mlx_kimi.plan("kimi-k3", ram="512GB", experts="vq3r", context=16384).for_run(tokens, gpu_census.CONTEXT)
    assert plan.pass_rows >= tokens and census.peak_temporary_bytes < plan.activation_bytes


@pytest.mark.parametrize("kind", ["KDA, starting a block", pytest.param("MLA", marks=pytest.mark.slow)])
def test_a_sweep_stays_within_the_plan_and_waits_only_to_free_temporaries(kind):
    tokens = 4096
    census = take_census(kind, tokens, streaming=False)
    num_blocks, num_groups = tokens // gpu_census.BLOCK_ROWS, census.expert_batches
    assert num_groups <= 1.05 * tokens * 16 / GROUP_ROWS
    # Three for each block, one for each group, and one each to join the inputs and to free the last slots.
    assert census.host_waits == 3 * num_blocks + num_groups + 2
    assert census.expert_weight_reads <= 1 + tokens * 16 / 896 / 64
    plan = mlx_kimi.plan("kimi-k3", ram="64GB", experts="vq3r").for_run(tokens, gpu_census.CONTEXT)
    saved_residuals = 3 * tokens * 4 * 7168  # K3 has eight, and the census five at most
    assert plan.block_rows == gpu_census.BLOCK_ROWS
    assert census.peak_temporary_bytes < plan.activation_bytes + plan.sweep_bytes(tokens) - saved_residuals


def test_unpacking_needs_no_wait(monkeypatch):
    monkeypatch.setattr(experts, "MIN_UNPACKED_ROWS", 2)
    fused, unpacked = (take_census("KDA", 16, False, Designs(prefill=design)) for design in ("fused", "unpack"))
    assert unpacked.host_waits == 1 and unpacked.temporary_bytes > fused.temporary_bytes + 20 * 3 * 2 * 3072 * 3584


def test_a_streamed_prompt_waits_only_to_free_slots():
    assert take_census("KDA", 512, streaming=True).host_waits <= 896 // 8  # at most one wait for each window of 8 reads


@pytest.mark.slow
def test_the_docs_have_the_current_census():
    assert gpu_census.table() in (ROOT / "docs/performance.md").read_text()


def test_the_stored_counts_are_of_these_kernels_and_meet_the_targets():
    stored = gpu_cycles.stored()
    assert stored["sources_digest"] == gpu.sources_digest(), "Run scripts/gpu_counts.py --save."
    cycles = {key: row["cycles_per_weight"] for key, row in stored["kernels"].items()}
    assert all(cycles[key] <= limit for key, limit in MAX_CYCLES.items())
    documented = re.findall(r"(?m)^\| [^|]*`(\w+)`[^|]* \| (\d+\.\d) \|", (ROOT / "docs/performance.md").read_text())
    assert MAX_CYCLES.keys() <= dict(documented).keys()
    assert all(figure == f"{cycles[key]:.1f}" for key, figure in documented)


@pytest.mark.parametrize(
    ("key", "weights"), [("affine4", 4 * 32), ("vq3r", 12 * 16), ("kda", 32), ("mxfp4_64_tokens", 8)]
)
def test_weights_per_loop_iteration_are_counted_from_the_kernel(key, weights):
    (workload,) = (workload for workload in gpu_counts.workloads() if workload.key == key)
    assert workload.weights == weights * gpu_counts.capture(workload).turns


def test_reading_a_listing():
    final = """block0 {
   r0 = mov1 u0
} -> block1
block1 {
   r1 = bfeil r0
   r2 = convert r1
   r3 = ffma r2, r2, r3
} -> block1 block2  from block0 block1
block2 {
   r3 = ffma r3, r3, r3
   stop
} from block1
"""
    listing = Listing("block0 {\n}\n" * 2 + final + "12 gprs, 4 uniforms, 16 scratch, 1024 threads")
    assert (listing.registers, listing.scratch_bytes, listing.whole().instructions) == (6, 16, 6)
    assert (listing.main_loop().instructions, listing.main_loop().cycles) == (3, 8)


@pytest.mark.slow
def test_mesas_counts():
    """Compiles the kernels with Mesa's Apple GPU compiler, which means fetching 112 MB of Debian's packages."""
    done = subprocess.run([sys.executable, ROOT / "scripts/gpu_counts.py", "--json"], capture_output=True, check=True)
    counts = json.loads(done.stdout)
    assert {row["kernel"] for row in counts.values()} == {path.stem for path in gpu.SOURCES.glob("*.metal")}
    assert [key for key, row in counts.items() if row["scratch_bytes"]] == []
    assert all(counts[key]["cycles_per_weight"] <= limit for key, limit in MAX_CYCLES.items())
    assert counts["kda"]["barriers"] == 0
