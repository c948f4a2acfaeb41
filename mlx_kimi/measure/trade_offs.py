"""Measures what each setting of lossy routing loses on a text, and how much less it would read while decoding."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mlx_kimi.engine.model import Model
from mlx_kimi.experts.lossy import NUM_PROTECTED, RouterScores, choose
from mlx_kimi.experts.policy import Policy
from mlx_kimi.measure.predictions import differences, predictions, saved
from mlx_kimi.memplan.forecast import decode_tps_at
from mlx_kimi.utils.routing_options import EXACT, Routing
from mlx_kimi.utils.units import Progress

_SHARES_OF_EXPERTS = (7 / 8, 3 / 4, 1 / 2)
_PREFERENCES = (0.1, 0.25, 0.5, 0.75)


class SimulatedDecoding:
    """A `Chooser` for a prompt's passes, which routes each token as decoding it would, and counts the cache's misses.

    A prompt takes all its tokens through one layer before the next, so the layers cannot compete for slots as they do
    while decoding. Each gets an equal share, in which it keeps the experts that the cache policy ranks highest.
    """

    def __init__(self, model: Model, routing: Routing) -> None:
        self._routing = routing
        self._plan = plan = model.plan
        footprint = plan.footprint
        layers = list(model.experts.store.banks)
        self._policy = Policy([], dict.fromkeys(layers, 1), footprint.experts)
        self._slots = plan.slots * footprint.machines
        # The running layer's misses pass through some slots, unless every expert fits.
        lasting = self._slots - (footprint.top_k // 2 if self._slots < footprint.all_experts else 0)
        ends = np.arange(len(layers) + 1) * lasting // len(layers)
        self._shares = dict(zip(layers, np.diff(ends).tolist(), strict=True))
        self._is_cached = {layer: np.zeros(footprint.experts, bool) for layer in layers}
        self._num_misses = self._num_chosen = 0

    def __call__(self, layer: int, router: RouterScores) -> np.ndarray:
        is_cached = self._is_cached[layer]
        routes = []
        for keys, scores in zip(router.keys[:, None], router.scores[:, None], strict=True):
            routes.append(choose(RouterScores(keys, scores, router.top_k), self._routing, is_cached))
            chosen = routes[-1][routes[-1] < len(is_cached)]
            self._num_chosen += len(chosen)
            self._num_misses += int((~is_cached[chosen]).sum())
            self._policy.observe(layer, chosen[None])
            is_cached[chosen] = True
            cached = np.flatnonzero(is_cached)
            is_cached[cached[np.argsort(-self._policy.likelihoods(layer)[cached])[self._shares[layer] :]]] = False
        return np.concatenate(routes)

    def figures(self, num_tokens: int) -> dict[str, float]:
        hit_rate = 1 - self._num_misses / self._num_chosen
        return {
            "hit_rate": hit_rate,
            "bytes_per_token": self._num_misses * self._plan.footprint.expert_bytes / num_tokens,
            "decode_tps": decode_tps_at(self._plan, self._routing, hit_rate),
        }


def usual_settings(model: Model) -> list[Routing]:
    """Returns a range of settings that this model can run with."""
    footprint = model.plan.footprint
    counts = (round(share * footprint.top_k) for share in _SHARES_OF_EXPERTS)
    settings = [Routing(experts_per_token=count) for count in counts if 0 < count < footprint.top_k]
    if footprint.top_k > NUM_PROTECTED and footprint.machines == 1:
        settings += [Routing(prefer_cached=share) for share in _PREFERENCES]
    return settings if model.network.can_route_lossily else []


def measure_settings(
    model: Model, ids: list[int], window: int, settings: Sequence[Routing], progress: Progress
) -> list[dict[str, Any]]:
    """Returns a row for exact routing, and then one for each of `settings`. Each takes one reading of the text."""
    settings = list(dict.fromkeys([EXACT, *settings]))
    simulations = [SimulatedDecoding(model, routing) for routing in settings]

    def predicted(index: int) -> Iterable[np.ndarray]:
        def advance(done: int, total: int) -> None:
            progress(index * total + done, len(settings) * total)

        return predictions(model, ids, window, advance, simulations[index])

    with saved(predicted(0), len(ids), model.vocab_size) as exact:
        losses = [{"kl_divergence": 0.0, "kl_standard_error": 0.0, "top1_agreement": 1.0}]
        losses += [differences(exact, predicted(index)) for index in range(1, len(settings))]
    return [
        vars(routing) | loss | simulation.figures(len(ids) - 1)
        for routing, loss, simulation in zip(settings, losses, simulations, strict=True)
    ]


def fastest_within(rows: list[dict[str, Any]], max_kl: float) -> dict[str, Any]:
    """Returns the row with the fastest forecast among those that lose at most `max_kl`. Of equals, the most exact."""
    allowed = (row for row in rows if row["kl_divergence"] <= max_kl)
    return max(allowed, key=lambda row: (row["decode_tps"], -row["kl_divergence"]))
