"""The eviction policy and prefetching, alone and in a model."""

import itertools
import random

import numpy as np
import pytest
import replay_traces
from support import IDS, logits, shared

from mlx_kimi.experts import prefetch
from mlx_kimi.experts.policy import BLEND, HALF_LIVES, Policy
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
        pinned = set(policy.pinned)
        keys = [(layer, expert) for expert in experts if (layer, expert) not in policy.slot_of]
        slots = policy.claim(keys)
        assert len(slots) == len(set(slots)) == min(len(keys), 10 - len(pinned)) and not pinned & set(slots)
        held.update(zip(slots, keys, strict=False))
        assert policy.slot_of == {key: slot for slot, key in held.items()}
        policy.pinned.difference_update(rng.sample(range(10), 3))


def test_it_chooses_the_slots_that_a_scan_of_all_slots_would():
    """The experts have three sizes, slots stay pinned for a while, reads fail, and the cache shrinks and grows."""
    rng = random.Random(0)
    sizes = {2: 3, 3: 1, 5: 2, 8: 1}
    layers = list(sizes)
    slot_sizes = [rng.choice([1, 2, 3]) for _ in range(40)]
    policy = Policy(slot_sizes, sizes, 30)
    decay = 0.5 ** (1 / HALF_LIVES)
    averages = {(layer, expert): np.zeros(3) for layer in layers for expert in range(30)}
    held, pinned, num_slots, evictions = {}, set(), 40, 0

    def rank(slot, layer):
        if slot not in held:
            return 0, slot_sizes[slot] != sizes[layer], slot
        wait = ((layers.index(held[slot][0]) - layers.index(layer) - 1) % 4 + 1) / 4
        return 1, (BLEND @ averages[held[slot]] + 1e-12 * (30 - held[slot][1])) / (wait + 0.5)

    for turn in range(300):
        layer = layers[turn % 4]
        routes = [rng.sample(range(30), 4) for _ in range(rng.choice([1, 1, 1, 9]))]
        policy.observe(layer, np.array(routes))
        for chosen, expert in itertools.product(routes, range(30)):
            averages[layer, expert] = decay * averages[layer, expert] + (1 - decay) * (expert in chosen)
        missing = sorted({(layer, expert) for chosen in routes for expert in chosen} - set(held.values()))
        for keys in (missing[:2], missing[2:]):
            available = [slot for slot in range(num_slots) if slot not in pinned and slot_sizes[slot] >= sizes[layer]]
            assert policy.count_empty(layer) == len(set(available) - set(held))
            assert policy.count_unpinned(layer) == len(available)
            slots = policy.claim(keys)
            assert slots == sorted(available, key=lambda slot: rank(slot, layer))[: len(keys)]
            evictions += len(held.keys() & slots)
            held.update(zip(slots, keys, strict=False))
            pinned.update(slots)
        released = rng.sample(sorted(pinned), len(pinned) * 3 // 4)
        policy.pinned.difference_update(released)
        pinned.difference_update(released)
        if turn % 7 == 0:
            slot = rng.randrange(num_slots)
            policy.clear(slot)
            held.pop(slot, None)
            pinned.discard(slot)
        if turn % 50 == 49:
            num_slots = 55 - num_slots
            held, pinned = {slot: key for slot, key in held.items() if slot < num_slots}, set()
            policy.restore(num_slots, held.items())
        assert policy.slot_of == {key: slot for slot, key in held.items()}
    assert evictions > 500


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


def test_prediction_pauses_while_nothing_misses_and_resumes_with_a_miss(tiny, load):
    model, _ = load(tiny("odd"))
    for _ in range(2):
        assert model.experts.wants_prefetch
        logits(model, [1])
    assert not model.experts.wants_prefetch
    missed = model.stats.missed
    logits(model, [2])
    assert model.stats.missed > missed and model.experts.wants_prefetch
