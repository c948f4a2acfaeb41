"""Runs mlx-lm's token mixers on one part of a forward pass at a time.

A *mixer* is a module that takes a cache: attention, or a recurrent layer in its place. Everything else in a model
treats each token alone. So mlx-lm's model can be given the tokens of several sequences as if they were one, with a
`PassCache` for each layer. Only the mixers tell the parts apart, and use the sequences' real caches. A sweep is
one such call too, with a part for each sequence of each block.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList

from mlx_kimi.model.cache import State
from mlx_kimi.model.hosted.projections import SharedRows
from mlx_kimi.model.hosted.recurrent import Opener
from mlx_kimi.model.network import ImageEmbeddings, OnProgress


class Part(NamedTuple):
    """Consecutive tokens of one sequence: their rows in the forward pass, and that sequence's cache for one layer."""

    rows: slice
    cache: Any


class Sweep(NamedTuple):
    """A forward pass in which each module evaluates a block of rows at a time."""

    blocks: list[slice]  # the rows of each block. No `Part` spans two of them.
    steps: Iterator[OnProgress]  # Each mixer and each feed-forward module takes the next one, to report its progress.


@dataclass
class CurrentPass:
    """What the modules of a model share during a forward pass. mlx-lm's calls have no argument that could carry it."""

    sweep: Sweep | None = None
    images: ImageEmbeddings = ()
    part: int = 0  # the index of the part that a mixer is running
    shared: SharedRows | None = None  # set while a mixer runs for several parts, other than in a sweep
    chosen: dict[int, mx.array | None] = field(default_factory=dict)  # an indexer's latest positions, by part


class _MaskOptions(NamedTuple):
    """Stands for a mask on its way from the model to a mixer, which makes each part's real mask with these options."""

    options: dict[str, Any]


class PassCache:
    """What mlx-lm's model is given as a layer's cache. `opener` is None unless the parts' caches are recurrent."""

    offset = 0  # Some models hand this to their mixers, which use each part's own offset in its place.

    def __init__(self, parts: Sequence[Part], opener: Opener | None) -> None:
        self.parts = parts
        self.opener = opener

    def __getitem__(self, index: int) -> "PassCache":
        return PassCache([Part(rows, cache[index]) for rows, cache in self.parts], None)

    def make_mask(self, _: int, **options: Any) -> _MaskOptions:
        return _MaskOptions(options)


def submodules(module: nn.Module) -> list[nn.Module]:
    """Returns the modules directly below `module`, including those in its lists."""
    return [child for _, child in tree_flatten(module.children(), is_leaf=nn.Module.is_module)]


def parameter_names(module: nn.Module) -> list[str]:
    """Returns the names of the arguments that `module` is called with."""
    return list(inspect.signature(module.__call__).parameters) if callable(module) else []


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules that take a cache, other than the model's layers and the modules around those."""
    layer_ids = set(map(id, model.layers))

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for module in submodules(parent):
            if id(module) in layer_ids or layer_ids.intersection(map(id, module.modules())):
                yield from search(module)
            elif "cache" in parameter_names(module):
                yield module

    return list(search(model))


def can_split(mixer: nn.Module) -> bool:
    """Whether all of a mixer's arguments can be worked out for a part of the pass."""
    return parameter_names(mixer)[1:] in (["mask", "cache"], ["mask", "cache", "offset"], ["cache"])


def split_by_part(mixer: nn.Module, current: CurrentPass) -> None:
    """Makes a mixer accept a `PassCache`, by running for one part at a time."""
    names = parameter_names(mixer)[1:]

    class SplitMixer(type(mixer)):  # type: ignore[misc]
        def __call__(self, x: mx.array, *arguments: Any, **keywords: Any) -> mx.array:
            given = dict(zip(names, arguments, strict=False)) | keywords
            mask = given.get("mask")
            options = mask.options if isinstance(mask, _MaskOptions) else {}
            original = super().__call__

            def run(rows: slice, cache: Any, offset: int) -> mx.array:
                part = x[:, rows]
                if current.shared:
                    current.shared.part, current.shared.rows = part, rows
                masking = cache[0] if isinstance(cache, CacheList) else cache
                values = {"mask": masking.make_mask(part.shape[1], **options), "cache": cache, "offset": offset}
                return original(part, *(values[name] for name in names))

            progress = next(current.sweep.steps) if current.sweep else None
            parts = given["cache"].parts
            shared = current.shared = SharedRows(x) if len(parts) > 1 and not current.sweep else None
            outputs = []
            for current.part, (rows, cache) in enumerate(parts):
                chunks = _run_part(run, rows, cache, given["cache"].opener)
                outputs += chunks
                if progress:
                    mx.eval(chunks)  # so that this part's temporaries are freed before the next part runs
                    progress(rows.stop / x.shape[1])
            current.shared = None
            output = mx.concatenate(outputs, axis=1)
            return shared.finish(output) if shared and shared.finish else output

    object.__setattr__(mixer, "__class__", SplitMixer)


def _run_part(
    run: Callable[[slice, Any, int], mx.array], rows: slice, cache: Any, opener: Opener | None
) -> list[mx.array]:
    """Returns a mixer's output for one part, in the chunks that a recurrent cache's `scan` divides it into."""
    first = cache.offset
    if opener is None:
        return [run(rows, cache, first)]

    def recurrence(state: State, start: int, end: int) -> tuple[mx.array, State]:
        working = opener(state, first + start)
        return run(slice(rows.start + start, rows.start + end), working, first + start), working.next_state()

    return cache.scan(recurrence, rows.stop - rows.start)
