"""A long prompt goes through one layer at a time, in blocks of rows, with memory that the expert cache lends."""

import random
import time
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support import IDS, TOLERANCE, error, in_blocks, invoke, logits, passes, reported

import mlx_kimi
from mlx_kimi.experts import ExpertStore, groups
from mlx_kimi.memplan.forecast import share_of_prompt_time
from mlx_kimi.utils.units import GB, ceil_div

PROMPT = np.random.default_rng(2).integers(0, 256, 60).tolist()


@pytest.fixture
def small_groups(monkeypatch):
    """Gives a short prompt several groups of experts, and experts that are too large for one."""
    monkeypatch.setattr(groups, "GROUP_ROWS", 12)


@pytest.fixture
def reads(monkeypatch):
    """Records every (layer, expert) that is read. The reads finish in a random order."""
    seen, read, delays = [], ExpertStore.read, random.Random(0)

    def recorded(store, layer, expert, slot):
        seen.append((layer, expert))
        time.sleep(delays.random() / 1000)
        return read(store, layer, expert, slot)

    monkeypatch.setattr(ExpertStore, "read", recorded)
    return seen


@pytest.mark.parametrize("name", ["k3", "linear", "odd-vq3r"])
def test_blocks_give_the_logits_of_a_plain_pass(name, tiny, load, small_groups):
    model, _ = load(tiny(name), dtype="float32")
    wanted = logits(model, PROMPT)
    with passes(in_blocks(model, 13)) as rows:
        assert error(logits(model, PROMPT, [45, 15]), wanted) <= TOLERANCE
    assert rows == [45, 15]


def test_placement_changes_no_bit_and_no_expert_is_read_twice(backend, tiny, load, small_groups, reads):
    results = []
    for size in ("min", None):
        model = in_blocks(load(tiny("brief"), backend=backend, dtype="float32", expert_cache=size)[0], 8)
        for _ in range(2):  # The second time, the cache starts with experts in it.
            reads.clear()
            results.append(logits(model, IDS))
            assert max(Counter(reads).values(), default=1) == 1
    assert all(np.array_equal(results[0], other) for other in results[1:])
    assert error(results[0], logits(in_blocks(model, 512), IDS)) <= TOLERANCE


def test_cached_experts_that_are_needed_last_make_way(tiny, load, small_groups):
    """The sum starts with the first experts, so it cannot wait for a slot that one of the last experts holds."""
    wanted = logits(in_blocks(load(tiny("k3"))[0], 16), PROMPT)
    model = in_blocks(load(tiny("k3"), expert_cache="min")[0], 16)
    with model.experts.one_pass():
        model.network.model.layers[1].block_sparse_moe.experts(mx.ones((1, 64)), mx.array([[9, 10, 11]]))
    assert np.array_equal(logits(model, PROMPT), wanted)


def test_the_next_layers_experts_are_read_during_attention(tiny, load):
    model = in_blocks(load(tiny("k3"))[0], 16)
    logits(model, PROMPT)
    assert model.stats.missed <= 12 and model.stats.prefetched > 20  # only the first of three layers has to wait


def test_a_batch_and_its_checkpoints_cross_blocks(tiny, load):
    model, _ = loaded = load(tiny("k3"), dtype="float32")
    system = {"role": "system", "content": "the rain in spain " * 3}
    chats = [[system, {"role": "user", "content": text}] for text in ("a", "stays mainly in the plain", "b c")]

    def first_steps(prompts):
        steps = dict(mlx_kimi.stream_batch(*loaded, prompts, 1, thinking=False, logprobs=True))
        return [steps[i] for i in range(len(prompts))]

    wanted = first_steps(chats)
    model.prefix_cache.clear()
    with passes(in_blocks(model, 17)) as rows:
        got = first_steps(chats[:2]) + first_steps(chats[2:])
    assert len(rows) == 2 and got[2].cached_tokens > 17
    assert all(error(step.logprobs, other.logprobs) <= TOLERANCE for step, other in zip(got, wanted, strict=True))


def test_the_cache_lends_its_memory_and_is_warmed_when_decoding_follows(tiny, load, reads):
    model, _ = loaded = load(tiny("k3"), context=128)
    wanted = [step.token for step in mlx_kimi.stream_generate(*loaded, PROMPT, 3)]
    model.prefix_cache.clear()
    plan = replace(model.plan, block_rows=16, pass_rows=16)
    model.governor.adopt(replace(plan, pass_rows=60, budget_bytes=plan.peak_bytes))
    plan, pool = model.plan, model.experts.pool
    assert plan.fits

    steps = mlx_kimi.stream_generate(*loaded, PROMPT, 3)
    tokens = [next(steps).token]
    lent = plan.expert_cache_bytes - sum(segment.nbytes - 2**14 for segment in pool.segments)
    assert plan.sweep_bytes(60) <= lent < plan.sweep_bytes(60) + plan.footprint.slot_bytes

    reads.clear()
    warmed = []
    with model.observing(lambda layer, _: layer == 1 and warmed.append(list(reads))):
        tokens += [step.token for step in steps]
    assert tokens == wanted and len(pool) == plan.slots
    assert len(warmed[0]) * plan.footprint.slot_bytes == lent


def test_warming_takes_the_most_used_experts(tiny, load, reads):
    cache = load(tiny("k3"))[0].experts
    slots = len(cache.pool)
    cache.resize(slots - 3)
    cache.policy.observe(2, np.array([[7, 4, 1], [7, 4, 2], [7, 9, 4], [7, 9, 0], [9, 4, 7]] * 4))
    cache.resize(slots)
    for _ in range(2):
        with cache.one_pass():
            cache.warm()
    assert sorted(reads) == [(2, 4), (2, 7), (2, 9)]


def test_progress_is_steady_and_a_callback_can_end_the_sweep(tiny, load, small_groups):
    model, _ = loaded = load(tiny("k3"))
    in_blocks(model, 8)
    reports = []
    wanted = mlx_kimi.generate(*loaded, PROMPT, 2, prompt_progress_callback=lambda done, _: reports.append(done))
    assert reports == sorted(reports) and (reports[0], reports[-1]) == (0, 60) and max(np.diff(reports)) <= 2

    for stop in (5, 28, 50):
        model.prefix_cache.clear()

        def interrupt(done, _, stop=stop):
            if done >= stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            mlx_kimi.generate(*loaded, PROMPT, 2, prompt_progress_callback=interrupt)
        assert mlx_kimi.generate(*loaded, PROMPT, 2) == wanted


def k3(**options):
    return mlx_kimi.plan("kimi-k3", ram="64GiB", experts="vq3r", **options)


def test_k3_takes_32000_tokens_in_one_sweep_on_64_gib():
    plan = k3(prompt_tokens=32000)
    assert plan.fits and plan.context >= 32768 and plan.pass_rows >= 32000
    # Ten hidden states of 7,168 floats, and the experts' input and sum of 3,584.
    assert plan.sweep_bytes(32000) / 32000 == pytest.approx(4 * (10 * 7168 + 2 * 3584), rel=0.01)
    assert plan.slots_during(32000) >= 100 and plan.slots_during(1) == plan.slots
    assert 0.95 <= plan.prompt_bytes_read / (92 * 896 * plan.footprint.expert_bytes) <= 1


def test_the_cache_option_decides_nothing_else():
    plans = [k3(expert_cache=size) for size in (None, "min", "13GB")]
    with pytest.warns(UserWarning, match=r"reduced from 30.0 GB to 13.\d GB.*larger budget"):
        plans.append(k3(expert_cache="30GB"))
    assert len({(plan.context, plan.pass_rows, plan.block_rows, plan.prefix_entries) for plan in plans}) == 1
    assert all(plan.fits for plan in plans) and plans[-1].slots >= plans[0].slots


@pytest.mark.parametrize("name", ["kimi-k3", "kimi-linear", "deepseek-v4"])
def test_the_default_context_is_32k_where_that_costs_under_a_fifth_of_the_cache(name):
    base = mlx_kimi.plan(name, ram="512GB", trunk_bits=4, context=4096)
    cost = replace(base, context=32768).floor_bytes - base.floor_bytes
    for times, is_long in ((5.1, True), (2, False)):
        options = replace(base.options, context=None, budget=int(base.floor_bytes + times * cost), expert_cache="min")
        plan = type(base).make(base.footprint, base.machine, options)
        assert plan.fits and (plan.context >= 32768) == is_long


def test_the_progress_bar_allows_for_slower_later_passes():
    plan = k3(context="128k")
    num_passes = ceil_div(120_000, plan.pass_rows)
    first_end = 120_000 // num_passes
    wanted = plan.prompt_seconds(first_end) / plan.prompt_seconds(120_000)
    assert wanted < 0.8 / num_passes
    assert share_of_prompt_time(plan, first_end, 120_000) == pytest.approx(wanted, rel=0.05)
    assert [share_of_prompt_time(plan, done, 8000) for done in (0, 2000, 8000)] == [0, 0.25, 1]


def test_the_forecast_for_a_prompt():
    flags = ["plan", "--ram", "64GiB", "--experts", "vq3r"]
    one_sweep, several = (reported(*flags, "--prompt-tokens", tokens) for tokens in ("20000", "100k"))
    assert one_sweep["prefill_tps"] == pytest.approx(20000 / one_sweep["first_token_seconds"])
    assert 900 * GB < one_sweep["prompt_bytes_read"] < one_sweep["disk_bytes"] < several["prompt_bytes_read"] / 3
    assert several["context"] > 102400 == several["prompt_tokens"]
    report = invoke(*flags).stdout
    assert "after a prompt of 512 tokens" in report and "after a prompt of 32,000 tokens" in report
    for options, message in (
        ({"prompt_tokens": 0}, "prompt_tokens"),
        ({"prompt_tokens": 5000, "context": 4096}, "4,096"),
    ):
        with pytest.raises(mlx_kimi.InputError, match=message):
            k3(**options)
