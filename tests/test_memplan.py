"""How a memory budget is divided, and that the loader allocates what the plan says."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support import IDS, TOLERANCE, error, logits

import mlx_kimi
from mlx_kimi.memplan.budget import refusal
from mlx_kimi.memplan.footprint import ActivationCosts, ModelFootprint, TrunkWeight
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import Options
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.quants import Dense, ExpertLayout
from mlx_kimi.utils.units import GB, GiB, MiB, parse_size, parse_tokens

FOOTPRINT = ModelFootprint(
    weights=(TrunkWeight(50_000, 102_400, Dense(mx.bfloat16), 4),),
    costs=ActivationCosts(
        state=50 * MiB,
        per_token=20_000,
        per_token_at_8_bits=6_000,
        per_row=200_000,
        per_score=0,
        per_block_row=0,
        workspace=10 * MiB,
        attention_flops=0,
    ),
    vocab_size=1000,
    longest_context=2**20,
    layers=30,
    experts=256,
    top_k=8,
    layout=ExpertLayout.uniform(1024, 1024, Dense(mx.bfloat16)),
    expert_bytes=10 * MiB,
    slot_bytes=10 * MiB,
    disk_bytes=90 * GB,
)
MACHINE = Machine("a machine", ram=64 * GiB, safe_budget=48 * GiB, held=100 * MiB, backend="cpu")


def plan(**options):
    return Plan.make(FOOTPRINT, MACHINE, Options(**options))


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("46GiB", 46 * GiB),
        ("48G", 48 * GiB),
        ("1.2GB", 1_200_000_000),
        ("64 gb", 64 * GB),
        ("1.5TiB", 1536 * GiB),
        (10**9, GB),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "budget") == size


@pytest.mark.parametrize(
    "text", ["46", 46, "-1GB", "GB", "1,5GB", "nan", "1e99GB", "9999999TB", "4 bananas", True, 0, ""]
)
def test_bad_sizes_get_an_example(text):
    with pytest.raises(mlx_kimi.InputError, match="such as 46GiB"):
        parse_size(text, "budget")


def test_token_counts():
    counts = [parse_tokens(text, "context") for text in (4096, "128k", "1M", " 1.5 K")]
    assert counts == [4096, 131072, 1048576, 1536]
    for text in (0, -1, "1.5", "4GB", "9999M"):
        with pytest.raises(mlx_kimi.InputError, match="128k"):
            parse_tokens(text, "context")


def test_the_floor_is_exactly_what_fits():
    options = {"trunk_bits": "stored", "context": 4096}
    floor = plan(**options).floor_bytes
    assert plan(budget=floor, **options).fits and not plan(budget=floor - 1, **options).fits
    assert (plan(budget=floor, **options).pass_rows, plan(budget=floor, **options).slots) == (512, 8)


def test_auto_keeps_the_stored_trunk_if_it_fits_well():
    assert [plan(budget=gb * GB).trunk_bits for gb in (16, 12, 7, 5.2, 4)] == [None, 8, 6, 5, 4]


def test_the_cache_option_changes_no_arithmetic():
    plans = [plan(budget=30 * GB, expert_cache=size) for size in (None, "min", GB)]
    assert len({(each.trunk_bits, each.context, each.pass_rows) for each in plans}) == 1
    assert [each.slots for each in plans[1:]] == [8, 95]
    assert 0 <= 30 * GB - plans[0].peak_bytes < 0.01 * 30 * GB
    with pytest.raises(mlx_kimi.InputError, match="too small"):
        plan(expert_cache=70 * MiB)


def test_a_refusal_offers_only_what_would_help():
    message = refusal(plan(budget=4 * GB, trunk_bits="stored"))
    assert "needs 10.7 GB" in message and "trunk_bits 5" in message and "context" not in message
    assert "context 32768" in refusal(plan(budget=12 * GB, trunk_bits="stored", context=2**20))


def test_an_expert_cache_that_is_too_large_is_reduced():
    wanted, reduced = (plan(budget=20 * GB, expert_cache=size) for size in (None, 19 * GB))
    assert reduced.fits and 20 * GB - reduced.peak_bytes < 10 * MiB
    assert replace(reduced, slots=wanted.slots, options=wanted.options) == wanted


@pytest.mark.parametrize(("name", "bits"), [("k3", "stored"), ("k3", 5), ("k3-vq3r", "stored"), ("odd-vq3r", 4)])
def test_the_loader_allocates_what_the_plan_says(name, bits, tiny, load):
    model, _ = load(tiny(name), trunk_bits=bits, expert_cache="min")
    codebooks = 6 * sum(book.size for bank in model.experts.store.banks.values() for book in bank.codebooks)
    assert sum(array.nbytes for _, array in tree_flatten(model.parameters())) + codebooks == model.plan.trunk_bytes
    assert sum(model.experts.pool.slot_sizes) == model.plan.expert_cache_bytes


def test_a_prompt_takes_as_few_passes_as_the_plan_allows(tiny, load):
    model, _ = load(tiny("k3"))
    wanted = logits(model, IDS)
    rows = []
    model.governor.adopt(replace(model.plan, pass_rows=8))
    with model.observing(lambda layer, routes: rows.append(len(routes))):
        assert error(logits(model, IDS), wanted) <= TOLERANCE
    assert np.array_equal(rows, [7] * 9)


def test_a_budget_above_the_safe_one_is_obeyed_with_a_warning(tiny, load):
    with pytest.warns(UserWarning, match="Paging"):
        assert load(tiny("k3"), budget="100TB")[0].plan.budget_bytes == 10**14
