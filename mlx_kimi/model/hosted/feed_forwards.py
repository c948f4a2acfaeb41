"""Runs mlx-lm's dense MLPs and mixtures of experts (MoE) a block of rows at a time, during a sweep.

The routed experts must run once for all the blocks, but they are called from the middle of mlx-lm's MoE module:

    y = experts(x, routes);   out = (y * weights[..., None]).sum(axis=-2) + shared_experts(x)

So the module is called twice for each block, with a stand-in for `y`. The first call ends at the multiplication, where
the routes and weights are known. In the second, the multiplication returns the weighted sum that the experts have
computed meanwhile. No token's separate outputs ever exist.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

from mlx_kimi.experts import RoutedBlock, await_routes
from mlx_kimi.model.hosted.mixers import CurrentPass, parameter_names, submodules
from mlx_kimi.model.network import OnProgress

Forward = Callable[[mx.array], mx.array]
_EXPERTS_SHARE = 0.8  # the routed experts' share of an MoE's time, for reporting progress


class _Routing(NamedTuple):
    """What an MoE module decided for some rows. `routes` and `weights` have `top_k` items for each row of `x`."""

    x: mx.array
    routes: mx.array
    weights: mx.array


class _Outputs:
    """Stands for the routed experts' outputs. Multiplying it by their weights calls `on_weights`."""

    def __init__(self, x: mx.array, routes: mx.array, on_weights: Callable[[_Routing], mx.array]) -> None:
        self.dtype = x.dtype
        self._arguments = x, routes
        self._on_weights = on_weights

    def __mul__(self, weights: mx.array) -> mx.array:
        return self._on_weights(_Routing(*self._arguments, weights.squeeze(-1)))


class _Routed(Exception):
    """Ends an MoE module's call early. Its argument is the `_Routing`."""


class _Mixture(NamedTuple):
    """One of mlx-lm's MoE modules, the name of its routed experts, and its original `__call__`."""

    module: nn.Module
    name: str
    forward: Forward

    def route(self, x: mx.array) -> _Routing:
        """Runs the module until it would weight its experts' outputs."""

        def stop(routing: _Routing) -> NoReturn:
            raise _Routed(routing)

        try:
            self._call(x, stop)
        except _Routed as routed:
            return routed.args[0]
        raise TypeError("The module does not weight its experts' outputs.")

    def finish(self, x: mx.array, sums: mx.array) -> mx.array:
        """Returns the module's output, given the weighted sums [rows, width] of its experts' outputs."""

        def as_only_term(routing: _Routing) -> mx.array:
            return sums.reshape(routing.x.shape)[..., None, :].astype(mx.result_type(routing.x, routing.weights))

        return self._call(x, as_only_term)

    def _call(self, x: mx.array, on_weights: Callable[[_Routing], mx.array]) -> mx.array:
        experts = self.module[self.name]
        try:
            self.module[self.name] = lambda inputs, routes: _Outputs(inputs, routes, on_weights)
            return self.forward(x)
        finally:
            self.module[self.name] = experts

    def sweep(self, blocks: list[mx.array], progress: OnProgress) -> Iterator[mx.array]:
        """Yields the evaluated output of each block. The routed experts run once, on all the blocks together."""
        routed = []
        for block in blocks:
            x, routes, weights = self.route(block)
            x = x.flatten(0, -2)
            weights = weights.reshape(len(x), -1).astype(mx.float32)
            routed.append(RoutedBlock(x, await_routes(x, routes, weights).reshape(weights.shape), weights))
            progress(0)
        sums = self.module[self.name].weighted_sums(routed, lambda share: progress(_EXPERTS_SHARE * share))
        for i, block in enumerate(blocks):
            output = self.finish(block, sums[i])
            mx.eval(output)
            progress(_EXPERTS_SHARE + (1 - _EXPERTS_SHARE) * (i + 1) / len(blocks))
            yield output


def _dense_sweep(forward: Forward, blocks: list[mx.array], progress: OnProgress) -> Iterator[mx.array]:
    for i, block in enumerate(blocks):
        output = forward(block)
        mx.eval(output)
        progress((i + 1) / len(blocks))
        yield output


def weighted_sum(outputs: mx.array, weights: mx.array) -> mx.array:
    """Replaces the compiled function that Ling's MoE module uses for this, which could not take a stand-in."""
    return mx.sum(outputs * weights[..., None], axis=-2).astype(outputs.dtype)


def _experts_name(module: nn.Module) -> str | None:
    return next((name for name, child in module.items() if isinstance(child, SwitchGLU)), None)


def find_feed_forwards(model: nn.Module) -> list[nn.Module]:
    """Returns the layers' MLPs and MoE modules. Like norms they take only the rows, but they have submodules."""
    children = (module for layer in model.layers for module in submodules(layer))
    return [module for module in children if submodules(module) and len(parameter_names(module)) == 1]


def can_sweep(model: nn.Module, feed_forwards: Sequence[nn.Module]) -> bool:
    """Whether all of mlx-lm's unchanged routed experts are used in the way that this file expects."""
    mixtures = [_Mixture(module, name, module) for module in feed_forwards if (name := _experts_name(module))]
    if len(mixtures) != sum(isinstance(module, SwitchGLU) for module in model.modules()):
        return False
    for mixture in {type(mixture.module): mixture for mixture in mixtures}.values():
        x = mx.zeros((1, 2, mixture.module[mixture.name].gate_proj.input_dims))  # These graphs are never evaluated.
        try:
            routing = mixture.route(x)
            if routing.weights.shape != routing.routes.shape or mixture.finish(x, x[0]).shape != x.shape:
                return False
        except (TypeError, ValueError, AttributeError):  # The module did something else with the stand-in.
            return False
    return True


def run_in_blocks(module: nn.Module, current: CurrentPass) -> None:
    """Makes an MLP or an MoE module take a sweep's rows in blocks. Call it before the experts are replaced."""
    name = _experts_name(module)

    class BlockedFeedForward(type(module)):  # type: ignore[misc]
        def __call__(self, x: mx.array) -> mx.array:
            forward = super().__call__
            if not current.sweep:
                return forward(x)
            blocks = [x[:, rows] for rows in current.sweep.blocks]
            progress = next(current.sweep.steps)
            if name:
                return mx.concatenate(list(_Mixture(self, name, forward).sweep(blocks, progress)), axis=1)
            return mx.concatenate(list(_dense_sweep(forward, blocks, progress)), axis=1)

    object.__setattr__(module, "__class__", BlockedFeedForward)
