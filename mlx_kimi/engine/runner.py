"""The model that `load` returns: a network, its expert cache and its plan, used by one caller at a time."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.engine.prefix_cache.cache import Snapshots
from mlx_kimi.errors import CheckpointError, ContextError, DoesNotFitError, InputError
from mlx_kimi.experts import ExpertCache, Stats
from mlx_kimi.experts.cache import Observer
from mlx_kimi.experts.readers import DriveStats
from mlx_kimi.kernels import Kernels, native
from mlx_kimi.kernels.gpu_products import MATMUL
from mlx_kimi.memplan import Plan
from mlx_kimi.memplan.claims import Holder
from mlx_kimi.memplan.paging import PagingWatch
from mlx_kimi.model.batching import BatchedCache
from mlx_kimi.model.kimi.model import Images
from mlx_kimi.model.vision.tower import Vision
from mlx_kimi.text.images import PromptImage
from mlx_kimi.utils import macos, memory
from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.units import format_size


class Origin(NamedTuple):
    """What a model may need from its files after the load."""

    name: str
    identity: Callable[[], dict[str, Any]]  # all that its state depends on
    load_tower: Callable[[], Vision]
    require_finite: Callable[[list[int], dict[int, np.ndarray]], None]  # of a pass's weights. Its error names the file


class Feed(NamedTuple):
    """One sequence's part of a pass."""

    ids: Sequence[int]
    cache: list[Any]
    wanted: int = 1  # of its last rows, how many need logits
    images: Images = ()


class Model(nn.Module):
    def __init__(
        self, network: nn.Module, experts: ExpertCache, kernels: Kernels, plan: Plan, claim: Holder, origin: Origin
    ) -> None:
        super().__init__()
        self.network, self.experts, self.kernels, self.plan = network, experts, kernels, plan
        self.name, self.identity, self._load_tower, self._require_finite = origin
        self.vocab_size, self.snapshots = plan.footprint.vocab_size, Snapshots()
        self._claim, self._watch, self.lock = claim, PagingWatch(plan.machine.ram), threading.RLock()
        self.rewinds = all(hasattr(layer, "rewind") for layer in self.make_cache())  # mlx-lm's rarer caches do not
        self.stacks = self.rewinds and getattr(network, "stacks", True)  # whether a pass can have several sequences
        self.batch = plan.options.batch  # as it was loaded; a batch may raise the plan's
        self.draft: Any = None  # "ngram" or a draft model, for replies that do not say
        self.named_draft: Any = None  # the last draft model that a reply named

    @property
    def backend(self) -> str:
        return self.kernels.backend

    @property
    def stats(self) -> Stats:
        return sum(self.stats_by_rank, Stats())

    @property
    def stats_by_rank(self) -> list[Stats]:
        return [replace(self.experts.stats), *(self.experts.helpers.stats if self.experts.helpers else ())]

    @property
    def drives(self) -> list[DriveStats]:
        """The model's own, and then its mirrors."""
        return self.experts.readers.stats()

    def make_cache(self) -> list[Any]:
        return self._open_network().make_cache()

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Logits [1, tokens, vocabulary] for ids [1, tokens]. Their own memory is the caller's, outside the plan."""
        ids = np.array(inputs)
        if ids.ndim != 2 or len(ids) != 1:
            raise InputError(f"The model takes token ids of shape [1, tokens], not {list(ids.shape)}.")
        cache = self.make_cache() if cache is None else cache
        with self.lock:
            passes = [self.run_pass([Feed(rows, cache, len(rows))])[0] for rows in self._cut(ids[0], cache)]
        mx.eval(logits := mx.concatenate(passes)[None])
        return logits

    def next_logits(self, ids: Sequence[int], cache: list[Any]) -> mx.array:
        """Logits [1, vocabulary] for the token after `ids`."""
        with self.lock:
            for rows in self._cut(np.array(ids), cache):
                (logits,) = self.run_pass([Feed(rows, cache)])
        return logits

    def run_pass(self, feeds: Sequence[Feed], progress: Callable[[float], None] | None = None) -> list[mx.array]:
        """Once through the layers. Gives each feed's logits [wanted, vocabulary]. `progress` is told a share."""
        counts, layers = [len(feed.ids) for feed in feeds], list(self.experts.store.banks)
        ids, ends = [i for feed in feeds for i in feed.ids], list(accumulate(counts))
        wanted = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - feed.wanted, end)]
        images = [(end - len(f.ids) + at, rows) for f, end in zip(feeds, ends, strict=True) for at, rows in f.images]
        caches = [feed.cache for feed in feeds]
        cache = [BatchedCache(own, counts) for own in zip(*caches, strict=True)] if feeds[1:] else caches[0]
        routes: dict[int, np.ndarray] = {}

        def report(layer: int, chosen: np.ndarray) -> None:
            routes[layer] = chosen
            if progress:
                progress(layers.index(layer) / len(layers))

        with self.lock, self.observing(report):
            network = partial(self._open_network(), images=images) if images else self._open_network()
            self._yield_to_paging()
            with self._on_device(len(ids)), self.experts.one_pass():
                logits = network(mx.array(ids), cache, np.array(wanted) if len(wanted) < len(ids) else None)
                each = mx.split(logits, list(accumulate(f.wanted for f in feeds))[:-1]) if feeds[1:] else [logits]
                mx.eval(each, [layer.state for own in caches for layer in own])
            if len(ids) > len(wanted):
                memory.trim()
        self._require_sense(native.floats(logits), ids, routes)
        return list(each)

    def pass_ends(self, start: int, end: int) -> list[int]:
        """As few passes as the plan allows, since each reads the experts anew."""
        count = -(-(end - start) // self.plan.pass_rows)
        return [start + (end - start) * (i + 1) // count for i in range(count)]

    def check_prompt(self, ids: Sequence[int]) -> None:
        self._open_network()
        self._check(np.array(ids), [])

    def prepare(self, prompt_tokens: int, max_tokens: int | None, image_tokens: Sequence[int] = ()) -> None:
        """Takes the memory that a run may fill, so that a shortage shows before the reply."""
        with self.lock:
            self._open_network()
            if image_tokens:
                self._make_room_for_image(max(image_tokens))
            self.experts.commit(self.plan.for_run(prompt_tokens, max_tokens).slots_in_use)
            self._watch.restart()

    def afford(self, plan: Plan, need: str, way_out: str) -> None:
        """Adopts a plan with more in it. What the budget cannot spare comes from snapshots, or the expert cache."""
        least, counts = plan.footprint.min_slots, range(plan.snapshots, 0, -1)
        choices = [plan, *(replace(plan, snapshots=count) for count in counts)]
        choices += [replace(plan, slots=count) for count in self.experts.pool.sizes() if count >= least]
        if (chosen := next((choice for choice in choices if choice.fits), None)) is None:
            raise DoesNotFitError(
                f"With {need} the model needs {format_size(plan.peak_bytes)}, and the budget is "
                f"{format_size(plan.budget_bytes)}. {way_out}, or give a larger budget."
            )
        with self.lock:
            while len(self.experts.pool) > chosen.slots:
                self.experts.shrink(least)
            self.plan = chosen
            memory.trim()
        if chosen.slots < plan.slots:
            size = format_size(chosen.expert_cache_bytes)
            warnings.warn(f"The expert cache was cut to {size} to make room for {need}. {way_out}.", stacklevel=2)

    def embed_image(self, picture: PromptImage) -> mx.array:
        """An image's rows of the prompt. The first image loads the tower."""
        with self.lock:
            self._open_network()
            self._make_room_for_image(picture.tokens)
            if "tower" not in self:
                self.tower = self._load_tower()
            with self._on_device(picture.tokens):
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
            self.draft = self.named_draft = None
            self._require_finite = lambda ids, routes: None  # it held the experts' codebooks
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

    @contextmanager
    def _on_device(self, rows: int) -> Iterator[None]:
        """The settings under which so many rows are computed.

        A long pass on a GPU never waits for its temporaries, so MLX is told how much they may take.
        """
        plan, is_long = self.plan, self.backend == "metal" and rows > MATMUL.vectors
        room = plan.activation_bytes + plan.sequence_bytes(rows) if is_long else 0
        with (
            macos.explaining_gpu_errors(),
            self.kernels.precision(),
            memory.room_for_temporaries(room, plan.buffer_cache_bytes) if is_long else nullcontext(),
        ):
            yield

    def _open_network(self) -> nn.Module:
        if "network" not in self:
            raise InputError("The model is closed. Load it again.")
        return self["network"]

    def _repr_html_(self) -> str:
        footprint, plan = self.plan.footprint, self.plan
        width = f"{plan.trunk_bits} bits" if plan.trunk_bits else "as stored"
        rows = {
            "backend": self.backend,
            "experts": f"{footprint.layers} layers of {footprint.experts} in {footprint.layout.name}, {footprint.top_k} a token",
            "trunk": f"{format_size(plan.trunk_bytes)}, {width}",
            "expert cache": f"{format_size(plan.expert_cache_bytes)}, {plan.slots:,} of {footprint.max_slots:,} experts",
            "context": f"{plan.context:,} tokens",
            "budget": format_size(plan.budget_bytes),
        }
        return table(self.name + ("" if "network" in self else " (closed)"), rows.items())

    def _require_sense(self, logits: np.ndarray, ids: list[int], routes: dict[int, np.ndarray]) -> None:
        with np.errstate(invalid="ignore"):
            high, low = logits.max(), logits.min()
        if not math.isfinite(high) or high == low:
            with self.lock, self.experts.one_pass():
                self._require_finite(ids, routes)
            raise CheckpointError(
                f"The logits of {self.name} are {'all alike' if high == low else 'not finite (NaN)'}: its weights are "
                "damaged, or float16 overflowed. `mlx_kimi verify` names a damaged file; mend it and load again."
            )

    def _cut(self, ids: np.ndarray, cache: list[Any]) -> list[list[int]]:
        self._check(ids, cache)
        return [rows.tolist() for rows in np.split(ids, self.pass_ends(0, len(ids))[:-1])]

    def _make_room_for_image(self, tokens: int) -> None:
        self.plan.footprint.require_tower()
        if tokens > self.plan.image_tokens:
            way_out = "Load it with vision or lower max_image_tokens"
            self.afford(replace(self.plan, image_tokens=tokens), f"an image of {tokens:,} tokens", way_out)

    def _yield_to_paging(self) -> None:
        if self._watch.paging() and self.experts.shrink(self.plan.footprint.min_slots):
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
            raise ContextError(
                f"The prompt needs {needed:,} tokens, but the context is {self.plan.context}. "
                "Shorten it, or load the model with a larger context."
            )
