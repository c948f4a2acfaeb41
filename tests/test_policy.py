"""The eviction policy and prefetching, alone and in a model."""

import random

import numpy as np
import pytest
import replay_traces
from support import IDS, logits, shared

from mlx_kimi.experts import prefetch
from mlx_kimi.experts.policy import Policy
from mlx_kimi.experts.prefetch import Prefetcher
from mlx_kimi.memplan import traces


def test_a_pinned_slot_is_never_given_away():
    rng = random.Random(0)
    policy = Policy([1] * 10, {3: 1, 5: 1}, 20)
    held = {}
    for _ in range(500):
        layer = rng.choice([3, 5])
        experts = rng.sample(range(20), 4)
        policy.observe(layer, np.array([experts]))
        pinned = set(np.flatnonzero(policy.pinned))
        keys = [(layer, expert) for expert in experts if (layer, expert) not in policy.slot_of]
        slots = policy.claim(keys)
        assert len(slots) == len(set(slots)) == min(len(keys), 10 - len(pinned)) and not pinned & set(slots)
        held.update(zip(slots, keys, strict=False))
        assert policy.slot_of == {key: slot for slot, key in held.items()}
        policy.pinned[rng.sample(range(10), 3)] = False


def test_the_baselines_on_a_textbook_sequence():
    """Silberschatz's reference string: with three frames, LRU has 12 faults and the optimum 9."""
    routes = np.array([7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]).reshape(-1, 1, 1)
    rates = replay_traces.baselines(routes, 8, 3)
    assert (rates["LRU"], rates["optimum"]) == (8 / 20, 11 / 20)


@pytest.mark.parametrize("share", replay_traces.SHARES)
def test_it_beats_lru_and_lfu_on_real_routes(share):
    routes = traces.read(shared("traces", "kimi_linear_300.jsonl"))
    slots = int(share * 26 * 256)
    rates = replay_traces.baselines(routes, 256, slots)
    assert max(rates["LRU"], rates["LFU"]) + 0.01 < traces.hits(routes, 256, slots).mean() < rates["optimum"]


def test_a_prompt_warms_the_cache_and_does_not_flush_it(tiny, load):
    """The prompt needs several times the cache, yet the experts that it used most, early on, are cached at its end."""
    model, _ = load(tiny("odd"), expert_cache=48 * load(tiny("odd"))[0].plan.footprint.slot_bytes)
    favourites = []

    def note(layer, routes):
        favourites.extend((layer, expert) for expert in np.argsort(np.bincount(routes.ravel()))[-3:])

    with model.observing(note):
        logits(model, [7] * 100 + list(range(100, 200)))
    assert model.stats.missed > 3 * 48 and len(favourites) == 6
    assert all(key in model.experts.policy.slot_of for key in favourites)


def test_experts_are_prefetched_only_while_the_predictions_are_right():
    prefetcher = Prefetcher(dict.fromkeys([1, 4], range(16)))
    predicted = list(range(16))
    assert prefetcher.select(1, predicted, {(4, 1)}) == [(4, 0), (4, 2), (4, 3), (4, 4)]
    for needed, prefetches in (([], False), ([(4, expert) for expert in predicted], True)):
        for _ in range(20):
            prefetcher.score(needed)
            reads = prefetcher.select(1, predicted, ())
        assert bool(reads) == prefetches


def test_prefetch_is_counted_separately_and_changes_no_output(tiny, load, monkeypatch):
    results = []
    for min_precision in (0, 2):
        monkeypatch.setattr(prefetch, "MIN_PRECISION", min_precision)
        model, _ = load(tiny("k3-vq3r"), expert_cache=8 * load(tiny("k3-vq3r"))[0].plan.footprint.slot_bytes)
        results.append(logits(model, IDS, [1]))
        stats = model.stats
        assert stats.reused + stats.prefetched + stats.missed == 9 * len(IDS)
        assert (stats.prefetched > 0) == (min_precision == 0)
        assert stats.bytes_read >= (stats.prefetched + stats.missed) * model.plan.footprint.expert_bytes
    assert np.array_equal(*results)
