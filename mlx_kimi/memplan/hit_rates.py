"""The share of a token's experts that the cache will have, once it is warm."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.memplan import traces
from mlx_kimi.memplan.footprint import ModelFootprint

TABLE = Path(__file__).with_name("hit_rates.json")  # written by scripts/make_hit_table.py
GUESS = "a guess"


@functools.cache
def _curves() -> dict[str, Any]:
    return json.loads(TABLE.read_text("utf-8"))["models"]


def hit_rate(footprint: ModelFootprint, slots: int, routes: np.ndarray | None) -> tuple[float, str]:
    """The rate, and where it comes from."""
    shape = [footprint.layers, footprint.experts, footprint.top_k]
    if slots >= footprint.max_slots:
        return 1.0, "every expert fits"
    slots *= footprint.machines  # a cache for a part of the experts does as well as a larger one for all
    rate, source = _from_curves(footprint, shape, slots)
    if routes is None:
        return rate, source
    replayed = traces.warm_hit_rate(routes, footprint.experts, slots)
    distinct = sum(len(np.unique(layer)) for layer in routes.swapaxes(0, 1))
    if distinct <= slots and rate > replayed:
        return rate, f"{source}, since the trace is too short to fill this cache"
    return replayed, "replayed on the trace"


def _from_curves(footprint: ModelFootprint, shape: list[int], slots: int) -> tuple[float, str]:
    for curve in _curves().values():
        if curve["shape"] == shape:
            source = (
                "replayed on recorded routes" if slots <= curve["replayed_up_to"] else "from published measurements"
            )
            return float(np.interp(slots, curve["slots"], curve["hit_rates"])), source
    # What chance alone gives; and of the rest, what Kimi-Linear gains over chance from as many tokens' worth of slots.
    linear, chance = _curves()["kimi-linear"], slots / footprint.all_experts
    layers, experts, top_k = linear["shape"]
    alike = min(slots / footprint.token_experts * layers * top_k, layers * experts / 2)
    its_chance = alike / (layers * experts)
    gain = (np.interp(alike, linear["slots"], linear["hit_rates"]) - its_chance) / (1 - its_chance)
    return float(chance + (1 - chance) * gain), GUESS
