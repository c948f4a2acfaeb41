"""Lossy routing for mlx-lm's models, whose routers all differ, but all choose with one call:

    routes = mx.argpartition(-keys, kth=k - 1, axis=-1)[..., :k]    or    mx.argpartition(keys, kth=-k)[..., -k:]

A lossy pass runs a copy of the router's function in which that call returns our choice. The model's own code then
computes those experts' weights, and renormalizes them or not.
"""

import gc
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.experts import StreamedExperts, evaluate_router
from mlx_kimi.experts.lossy import RouterScores

# These rank by logits, and take a softmax of the chosen ones. The others rank by score plus any selection bias.
_RANK_BY_LOGITS = ("gemma4_text", "gpt_oss", "granitemoe", "granitemoehybrid", "jamba", "llama4", "mixtral")
_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "router_bias")
_COMPILED = type(mx.compile(lambda: None))


class _ChoosingMlx:
    """Stands for the module `mlx.core` in a router's code."""

    def __init__(self, router: nn.Module, experts: StreamedExperts) -> None:
        self._router = router
        self._experts = experts
        self._ranks_by_logits = type(router).__module__.rpartition(".")[2] in _RANK_BY_LOGITS

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)

    def argpartition(self, values: mx.array, kth: int, axis: int = -1) -> mx.array:
        if axis != -1:  # a choice among groups of experts
            return mx.argpartition(values, kth, axis)
        rows = values.reshape(-1, values.shape[-1]).astype(mx.float32)
        bias = next((self._router[name] for name in _SELECTION_BIASES if name in self._router), mx.array(0))
        keys, biases = evaluate_router(rows if kth < 0 else -rows, bias.astype(mx.float32))
        if self._ranks_by_logits:
            keys = scores = np.exp(keys - keys.max(axis=1, keepdims=True))
        else:
            scores = keys - biases
            keys = np.where(keys == 0, -np.inf, keys)  # mlx-lm rules a group out with zeros.
        routes = self._experts.choose(RouterScores(keys, scores, -kth if kth < 0 else kth + 1))
        return mx.array(routes.astype(np.uint32)).reshape(*values.shape[:-1], -1)


def _calling(function: Any, stand_in: _ChoosingMlx) -> FunctionType | None:
    """Returns a copy of one of mlx-lm's functions that has `stand_in` as `mx`, or None if it chooses no experts."""
    if isinstance(function, _COMPILED):  # The copy evaluates arrays, which a compiled function cannot.
        function = next(each for each in gc.get_referents(function) if isinstance(each, FunctionType))
    if not (isinstance(function, FunctionType) and function.__module__.startswith("mlx_lm.models")):
        return None
    names = function.__code__.co_names
    helpers = {name: copy for name in names if (copy := _calling(function.__globals__.get(name), stand_in))}
    if not helpers and "argpartition" not in names:
        return None
    scope = function.__globals__ | helpers | {"mx": stand_in}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__, closure=function.__closure__)


def allow_lossy_routing(module: nn.Module, experts: StreamedExperts) -> bool:
    """If `module` is the router of these experts, makes it follow a lossy pass's choices. Returns whether it is."""
    lossy_call: Any = _calling(type(module).__call__, _ChoosingMlx(module, experts))
    if lossy_call is None:
        return False

    class Router(type(module)):  # type: ignore[misc]
        def __call__(self, *arguments: Any) -> Any:
            return lossy_call(self, *arguments) if experts.is_lossy else super().__call__(*arguments)

    object.__setattr__(module, "__class__", Router)
    return True
