"""Forecasts the expert cache's hit rate: the share of a token's experts that a warm cache holds already."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.memplan import traces
from mlx_kimi.memplan.footprint import ModelFootprint

TABLE = Path(__file__).with_name("hit_rates.json")  # hit rate by cache size, written by scripts/make_hit_table.py
GUESS = "a guess"  # the source that is given for a model that the table does not have


@functools.cache
def _curves() -> dict[str, Any]:
    return json.loads(TABLE.read_text("utf-8"))["models"]


def hit_rate(footprint: ModelFootprint, slots: int, routes: np.ndarray | None) -> tuple[float, str]:
    """Returns the hit rate of a cache with this many slots, and a few words on where that figure comes from.

    If `routes` has a recorded trace of the model's routing, the cache policy is replayed on it. Otherwise the rate
    comes from the shipped table.
    """
    if slots >= footprint.max_slots:
        return 1.0, "every expert fits"
    slots *= footprint.machines  # A cache for 1/n of the experts does as well as one n times as large for all of them.
    rate, source = _from_table(footprint, slots)
    if routes is None:
        return rate, source
    replayed = traces.warm_hit_rate(routes, footprint.experts, slots)
    experts_in_trace = sum(len(np.unique(layer)) for layer in routes.swapaxes(0, 1))
    if experts_in_trace <= slots and rate > replayed:
        return rate, f"{source}, since the trace is too short to fill this cache"
    return replayed, "replayed on the trace"


def _from_table(footprint: ModelFootprint, slots: int) -> tuple[float, str]:
    """Returns the hit rate and its source from the table's curve for a model of the same shape, or else a guess."""
    shape = [footprint.layers, footprint.experts, footprint.top_k]
    for curve in _curves().values():
        if curve["shape"] == shape:
            was_replayed = slots <= curve["replayed_up_to"]
            source = "replayed on recorded routes" if was_replayed else "from published measurements"
            return float(np.interp(slots, curve["slots"], curve["hit_rates"])), source
    return _guess(footprint, slots), GUESS


def _guess(footprint: ModelFootprint, slots: int) -> float:
    """Guesses a hit rate by analogy with Kimi-Linear.

    Even random routing hits in proportion to the cache's size. Of the remaining misses, the model is assumed to avoid
    the same share as Kimi-Linear does with a cache that holds the experts of as many tokens.
    """
    random_rate = slots / footprint.all_experts
    linear = _curves()["kimi-linear"]
    layers, experts, top_k = linear["shape"]
    linear_slots = min(slots / footprint.token_experts * layers * top_k, layers * experts / 2)
    linear_random_rate = linear_slots / (layers * experts)
    linear_rate = np.interp(linear_slots, linear["slots"], linear["hit_rates"])
    misses_avoided = (linear_rate - linear_random_rate) / (1 - linear_random_rate)
    return float(random_rate + (1 - random_rate) * misses_avoided)
