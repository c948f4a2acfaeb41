"""The share of a token's experts that the cache will have, once it is warm."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.memplan import traces
from mlx_kimi.memplan.footprint import Demands

TABLE = Path(__file__).with_name("hit_rates.json")  # written by scripts/make_hit_table.py
GUESS = "a guess"


@functools.cache
def _curves() -> dict[str, Any]:
    return json.loads(TABLE.read_text("utf-8"))["models"]


def hit_rate(demands: Demands, slots: int, routes: np.ndarray | None) -> tuple[float, str]:
    """The rate, and where it comes from."""
    shape = [demands.layers, demands.experts, demands.top_k]
    if slots >= demands.most_slots:
        return 1.0, "every expert fits"
    slots *= demands.machines  # a cache for a part of the experts does as well as a larger one for all
    rate, source = _from_curves(demands, shape, slots)
    if routes is None:
        return rate, source
    replayed = traces.warm_hit_rate(routes, demands.experts, slots)
    distinct = sum(len(np.unique(layer)) for layer in routes.swapaxes(0, 1))
    if distinct <= slots and rate > replayed:
        return rate, f"{source}, since the trace is too short to fill this cache"
    return replayed, "replayed on the trace"


def _from_curves(demands: Demands, shape: list[int], slots: int) -> tuple[float, str]:
    for curve in _curves().values():
        if curve["shape"] == shape:
            source = (
                "replayed on recorded routes" if slots <= curve["replayed_up_to"] else "from published measurements"
            )
            return float(np.interp(slots, curve["slots"], curve["hit_rates"])), source
    # What chance alone gives; and of the rest, what Kimi-Linear gains over chance from as many tokens' worth of slots.
    linear, chance = _curves()["kimi-linear"], slots / demands.all_experts
    layers, experts, top_k = linear["shape"]
    alike = min(slots / demands.token_experts * layers * top_k, layers * experts / 2)
    its_chance = alike / (layers * experts)
    gain = (np.interp(alike, linear["slots"], linear["hit_rates"]) - its_chance) / (1 - its_chance)
    return float(chance + (1 - chance) * gain), GUESS
