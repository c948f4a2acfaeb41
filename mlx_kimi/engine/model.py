"""`Model`: what `load` returns. It holds the parts that outlive a request, and offers mlx-lm's model interface."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.engine.blocks import BatchEntry
from mlx_kimi.engine.governor import MemoryGovernor
from mlx_kimi.engine.prefix_cache.cache import PrefixCache
from mlx_kimi.engine.runner import ModelRunner, Weights
from mlx_kimi.engine.speculative.draft_models import Drafters, DraftModel
from mlx_kimi.errors import InputError
from mlx_kimi.experts import ExpertCache, Stats
from mlx_kimi.experts.cache import Observer
from mlx_kimi.experts.readers import DriveStats
from mlx_kimi.kernels import Kernels
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.utils import memory
from mlx_kimi.utils.forks import require_unforked
from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.routing_options import EXACT
from mlx_kimi.utils.units import format_size


class Model(nn.Module):
    """A loaded model. Call it for logits, or give it to `generate`. Close it, or use `with`, to free its memory."""

    def __init__(
        self,
        name: str,
        weights: Weights,
        experts: ExpertCache,
        kernels: Kernels,
        plan: Plan,
        on_close: ExitStack,
        identity: Callable[[], dict[str, Any]],
        default_drafter: str | DraftModel | None,
    ) -> None:
        super().__init__()
        self.name = name
        self.identity = identity  # returns all that saved state depends on: the weights' hash, and the settings
        self.network = weights.network
        self.experts = experts
        self.kernels = kernels
        self.vocab_size = plan.footprint.vocab_size
        self.lock = threading.RLock()  # held by the thread that is using any of the parts below
        self.governor = MemoryGovernor(plan, experts, self.lock)
        self.runner = ModelRunner(name, weights, experts, kernels, self.governor, self.lock)
        self.prefix_cache = PrefixCache(self.governor, self.lock)
        self.drafters = Drafters(default_drafter, self.governor, kernels, self.runner.can_restore_cache)
        self.routing = self.runner.routing_for(EXACT)  # the load's
        self._on_close = on_close  # releases the claim on memory, and MLX's limits

    @property
    def plan(self) -> Plan:
        """The memory plan that is in force now."""
        return self.governor.plan

    @property
    def backend(self) -> str:
        return self.kernels.backend

    @property
    def stats(self) -> Stats:
        """The expert cache's hits, misses and bytes read since the load, summed over all Macs."""
        return sum(self.stats_by_rank, Stats())

    @property
    def stats_by_rank(self) -> list[Stats]:
        """The same statistics for each Mac that serves experts, starting with this one."""
        return [replace(self.experts.stats), *(self.experts.helpers.stats if self.experts.helpers else ())]

    @property
    def drives(self) -> list[DriveStats]:
        """Read statistics for the model's drive, followed by those for each mirror."""
        return self.experts.readers.stats()

    def make_cache(self) -> list[LayerCache]:
        """Returns an empty cache for one sequence."""
        return self.runner.make_cache()

    def __call__(self, inputs: mx.array, cache: list[LayerCache] | None = None) -> mx.array:
        """Returns logits [1, tokens, vocabulary] for ids [1, tokens]. The plan does not count the logits' memory."""
        self.runner.require_open()
        ids = np.array(inputs)
        if ids.ndim != 2 or len(ids) != 1:
            raise InputError(f"The model takes token ids of shape [1, tokens], not {list(ids.shape)}.")
        cache = self.make_cache() if cache is None else cache
        with self.lock:
            entries = self._split_into_passes(ids[0], cache)
            by_pass = [self.runner.run_pass([entry._replace(num_logits=len(entry.ids))])[0] for entry in entries]
        logits = mx.concatenate(by_pass)[None]
        mx.eval(logits)
        return logits

    def next_logits(self, ids: Sequence[int], cache: list[LayerCache]) -> mx.array:
        """Adds `ids` to the cache, and returns only the logits [1, vocabulary] for the token after them."""
        self.runner.require_open()
        with self.lock:
            for entry in self._split_into_passes(np.array(ids), cache):
                (logits,) = self.runner.run_pass([entry])
        return logits

    def observing(self, observer: Observer) -> AbstractContextManager[None]:
        """Within this block, `observer` is called with each MoE layer's index and its chosen experts."""
        return self.runner.observing(observer)

    def close(self) -> None:
        """Gives back the model's memory, threads and files, and restores MLX's limits."""
        require_unforked()
        with self.lock:
            self.runner.close()
            self.pop("network", None)
            self.prefix_cache.clear()
            self.drafters.close()
            self._on_close.close()
            memory.trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mlx_kimi model on {self.backend}. {self.plan.summary() if self.runner.is_open else 'Closed.'}>"

    def _repr_html_(self) -> str:
        plan, footprint = self.plan, self.plan.footprint
        experts = f"{footprint.layers} layers of {footprint.experts} in {footprint.layout.name}"
        cached = f"{plan.slots:,} of {footprint.max_slots:,} experts"
        width = f"{plan.trunk_bits} bits" if plan.trunk_bits else "as stored"
        rows = {
            "backend": self.backend,
            "experts": f"{experts}, {footprint.top_k} a token",
            "trunk": f"{format_size(plan.trunk_bytes)}, {width}",
            "expert cache": f"{format_size(plan.expert_cache_bytes)}, {cached}",
            "context": f"{plan.context:,} tokens",
            "budget": format_size(plan.budget_bytes),
        }
        return table(self.name if self.runner.is_open else f"{self.name} (closed)", rows.items())

    def _split_into_passes(self, ids: np.ndarray, cache: list[LayerCache]) -> list[BatchEntry]:
        """A direct call has the load's routing. With one token it is a step of decoding, and with more a prompt."""
        self.runner.check_tokens(ids, cache)
        chunks = np.split(ids, self.runner.pass_ends(len(ids))[:-1])
        return [BatchEntry(chunk.tolist(), cache, routing=self.routing, is_decoding=len(ids) == 1) for chunk in chunks]
