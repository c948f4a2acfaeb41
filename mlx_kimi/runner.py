"""The model that `load` returns: a network, its expert cache and its plan, used by one caller at a time."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi import memory
from mlx_kimi.errors import DoesNotFitError, InputError
from mlx_kimi.experts import ExpertCache, Stats
from mlx_kimi.experts.cache import Observer
from mlx_kimi.html_table import table
from mlx_kimi.images import Picture
from mlx_kimi.kernels import Kernels, native
from mlx_kimi.memplan import Plan
from mlx_kimi.memplan.claims import Holder
from mlx_kimi.memplan.paging import PagingWatch
from mlx_kimi.model.kimi import Images
from mlx_kimi.model.vision import Vision
from mlx_kimi.snapshots import Snapshots
from mlx_kimi.units import format_size

Progress = Callable[[int, int], None]  # done, total


class Origin(NamedTuple):
    """What a model may need from its files after the load."""

    name: str
    identity: Callable[[], dict[str, Any]]  # all that its state depends on
    load_tower: Callable[[], Vision]


class Model(nn.Module):
    def __init__(
        self, network: nn.Module, experts: ExpertCache, kernels: Kernels, plan: Plan, claim: Holder, origin: Origin
    ) -> None:
        super().__init__()
        self.network, self.experts, self.kernels, self.plan = network, experts, kernels, plan
        self.name, self.identity, self._load_tower = origin
        self.vocab_size, self.snapshots = plan.demands.vocab_size, Snapshots()
        self._claim, self._watch, self.lock = claim, PagingWatch(plan.machine.ram), threading.RLock()

    @property
    def backend(self) -> str:
        return self.kernels.backend

    @property
    def stats(self) -> Stats:
        return replace(self.experts.stats)

    def make_cache(self) -> list[Any]:
        return self._open_network().make_cache()

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Logits [1, tokens, vocabulary] for ids [1, tokens]. Their own memory is the caller's, outside the plan."""
        ids = np.array(inputs)
        if ids.ndim != 2 or len(ids) != 1:
            raise InputError(f"The model takes token ids of shape [1, tokens], not {list(ids.shape)}.")
        logits = mx.concatenate(self._passes(ids[0], self.make_cache() if cache is None else cache, False, None))[None]
        mx.eval(logits)
        return logits

    def next_logits(
        self, ids: Sequence[int], cache: list[Any], progress: Progress | None = None, images: Images = ()
    ) -> mx.array:
        """Logits [1, vocabulary] for the token after `ids`. With `images`, they must make one pass."""
        return self._passes(np.array(ids), cache, True, progress, images)[-1]

    def pass_ends(self, start: int, end: int) -> list[int]:
        """As few passes as the plan allows, since each reads the experts anew."""
        count = -(-(end - start) // self.plan.pass_rows)
        return [start + (end - start) * (i + 1) // count for i in range(count)]

    def prepare(self, ids: Sequence[int], max_tokens: int | None, image_tokens: Sequence[int] = ()) -> None:
        """Checks a prompt, and takes the memory that its run may fill, so that a shortage shows before the reply."""
        with self.lock:
            self._open_network()
            self._check(np.array(ids), [])
            if image_tokens:
                self._make_room_for_image(max(image_tokens))
            self.experts.commit(self.plan.for_run(len(ids), max_tokens).slots_in_use)
            self._watch.restart()

    def see(self, picture: Picture) -> mx.array:
        """An image's rows of the prompt. The first image loads the tower."""
        with self.lock:
            self._open_network()
            self._make_room_for_image(picture.tokens)
            if "tower" not in self:
                self.tower = self._load_tower()
            rows = self.tower(picture.patches(), picture.grid)
            memory.trim()
            return rows

    @contextmanager
    def observing(self, observer: Observer) -> Iterator[None]:
        """Tells `observer` of each layer's routes."""
        self.experts.observers.append(observer)
        try:
            yield
        finally:
            self.experts.observers.remove(observer)

    def close(self) -> None:
        """Gives back the memory, the threads and the files."""
        with self.lock:
            self.experts.close()
            self.snapshots.held.clear()
            for part in [self.pop(name) for name in ("network", "tower") if name in self]:
                for module in part.modules():  # emptied, in case a traceback still refers to them
                    module.clear()
            self._claim.release()
            native.stop_workers()
            memory.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mlx_kimi model on {self.backend}. {self.plan.summary() if 'network' in self else 'Closed.'}>"

    def _open_network(self) -> nn.Module:
        if "network" not in self:
            raise InputError("The model is closed. Load it again.")
        return self["network"]

    def _repr_html_(self) -> str:
        needs, plan = self.plan.demands, self.plan
        width = f"{plan.trunk_bits} bits" if plan.trunk_bits else "as stored"
        rows = {
            "backend": self.backend,
            "experts": f"{needs.layers} layers of {needs.experts} in {needs.form.name}, {needs.top_k} a token",
            "trunk": f"{format_size(plan.trunk_bytes)}, {width}",
            "expert cache": f"{format_size(plan.expert_cache_bytes)}, {plan.slots:,} of {needs.most_slots:,} experts",
            "context": f"{plan.context:,} tokens",
            "budget": format_size(plan.budget_bytes),
        }
        return table(self.name + ("" if "network" in self else " (closed)"), rows.items())

    def _passes(
        self, ids: np.ndarray, cache: list[Any], last_only: bool, progress: Progress | None, images: Images = ()
    ) -> list[mx.array]:
        self._check(ids, cache)
        layers = list(self.experts.store.banks)
        logits: list[mx.array] = []
        done = 0

        def report(layer: int, routes: np.ndarray) -> None:
            if progress:
                progress(done + len(routes) * layers.index(layer) // len(layers), len(ids))

        with self.lock, self.observing(report):
            network = partial(self._open_network(), images=images) if images else self._open_network()
            for rows in np.split(ids.astype(np.int32), self.pass_ends(0, len(ids))[:-1]):
                self._yield_to_paging()
                with self.experts.one_pass():
                    logits = [*([] if last_only else logits), network(mx.array(rows), cache, last_only)]
                    mx.eval(logits, [layer.state for layer in cache])
                done += len(rows)
                if len(rows) > 1:
                    memory.trim()
        if progress:
            progress(len(ids), len(ids))
        return logits

    def _make_room_for_image(self, tokens: int) -> None:
        """What the budget has not got to spare comes from the expert cache, a segment at a time."""
        self.plan.demands.require_tower()
        if tokens <= self.plan.image_tokens:
            return
        plan, least = replace(self.plan, image_tokens=tokens), self.plan.demands.least_slots
        slots = next(
            (count for count in self.experts.pool.sizes() if count >= least and replace(plan, slots=count).fits), None
        )
        if slots is None:
            raise DoesNotFitError(
                f"With an image of {tokens:,} tokens the model needs {format_size(plan.peak_bytes)}, and the budget is "
                f"{format_size(plan.budget_bytes)}. Lower max_image_tokens, or load it with vision or a larger budget."
            )
        while len(self.experts.pool) > slots:
            self.experts.shrink(least)
        self.plan = replace(plan, slots=slots)
        if slots < plan.slots:
            warnings.warn(
                f"The expert cache was cut to {format_size(self.plan.expert_cache_bytes)} to make room for images. "
                "Loading with vision, or a lower max_image_tokens, would cost it less.",
                stacklevel=2,
            )

    def _yield_to_paging(self) -> None:
        if self._watch.paging() and self.experts.shrink(self.plan.demands.least_slots):
            self.plan = replace(self.plan, slots=len(self.experts.pool))
            memory.trim()
            warnings.warn(
                f"The system is paging, so the expert cache was cut to {format_size(self.plan.expert_cache_bytes)}. "
                "Close other programs, or give a smaller budget.",
                stacklevel=2,
            )

    def _check(self, ids: np.ndarray, cache: list[Any]) -> None:
        if len(ids) == 0:
            raise InputError("The prompt is empty. Give at least one token.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= self.vocab_size:
            raise InputError(f"Token ids must be whole numbers from 0 to {self.vocab_size - 1}.")
        offsets = {layer.offset for layer in cache if hasattr(layer, "offset")} or {0}
        if len(offsets) > 1:
            raise InputError("This cache was left half-updated by an interrupt or an error. Make a new one.")
        if (needed := offsets.pop() + len(ids)) > self.plan.context:
            raise InputError(
                f"The prompt needs {needed:,} tokens, but the context is {self.plan.context}. "
                "Shorten it, or load the model with a larger context."
            )
