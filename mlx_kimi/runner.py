"""The model that `load` returns: a network, its expert cache and its plan, used by one caller at a time."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi import memory
from mlx_kimi.errors import InputError
from mlx_kimi.experts import ExpertCache, Stats
from mlx_kimi.experts.cache import Observer
from mlx_kimi.kernels import Kernels, native
from mlx_kimi.memplan import Plan
from mlx_kimi.memplan.claims import Holder
from mlx_kimi.memplan.paging import PagingWatch
from mlx_kimi.units import format_size

Progress = Callable[[int, int], None]  # done, total


class Model(nn.Module):
    def __init__(self, network: nn.Module, experts: ExpertCache, kernels: Kernels, plan: Plan, claim: Holder) -> None:
        super().__init__()
        self.network, self.experts, self.kernels, self.plan = network, experts, kernels, plan
        self.vocab_size = plan.demands.vocab_size
        self._claim, self._watch, self._lock = claim, PagingWatch(plan.machine.ram), threading.RLock()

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

    def next_logits(self, ids: Sequence[int], cache: list[Any], progress: Progress | None = None) -> mx.array:
        """Logits [1, vocabulary] for the token after `ids`."""
        return self._passes(np.array(ids), cache, True, progress)[-1]

    def prepare(self, prompt_tokens: int, max_tokens: int | None) -> None:
        """Takes the expert cache's memory that such a run may fill, so that a shortage shows before the reply."""
        with self._lock:
            self._open_network()
            self.experts.commit(self.plan.for_run(prompt_tokens, max_tokens).slots_in_use)
            self._watch.restart()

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
        with self._lock:
            self.experts.close()
            if "network" in self:
                for module in self.pop("network").modules():  # emptied, in case a traceback still refers to them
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

    def _passes(self, ids: np.ndarray, cache: list[Any], last_only: bool, progress: Progress | None) -> list[mx.array]:
        """As few passes as the plan allows, since each reads the experts anew."""
        self._check(ids, cache)
        layers = list(self.experts.store.banks)
        logits: list[mx.array] = []
        done = 0

        def report(layer: int, routes: np.ndarray) -> None:
            if progress:
                progress(done + len(routes) * layers.index(layer) // len(layers), len(ids))

        with self._lock, self.observing(report):
            network = self._open_network()
            for rows in np.array_split(ids.astype(np.int32), -(-len(ids) // self.plan.pass_rows)):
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
