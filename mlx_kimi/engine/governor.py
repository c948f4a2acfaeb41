"""`MemoryGovernor`: keeps a loaded model within its budget. It is the only code that changes the model's plan."""

import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlx_kimi.errors import DoesNotFitError
from mlx_kimi.experts import ExpertCache
from mlx_kimi.memplan.budget import longest_pass
from mlx_kimi.memplan.paging import PagingWatch
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import format_size


class MemoryGovernor:
    """Revises the plan when a request needs something that the load did not reserve, or when the system pages."""

    def __init__(self, plan: Plan, experts: ExpertCache, lock: threading.RLock) -> None:
        self._plan = plan
        self._experts = experts
        self._lock = lock
        self._paging = PagingWatch(plan.machine.ram)
        self.loaded_batch = plan.batch  # the batch size that the load reserved memory for
        self._batch_borrowers = weakref.WeakSet[object]()

    @property
    def plan(self) -> Plan:
        return self._plan

    def adopt(self, plan: Plan) -> None:
        """Puts a plan in force, and shrinks the expert cache if the plan has less room for it."""
        with self._lock:
            self._experts.resize(min(len(self._experts.pool), plan.slots))
            self._plan = plan

    def fit_expert_cache(self, num_rows: int, num_scored: int = 0) -> None:
        """Lends the expert cache's memory to a forward pass of this many rows, or takes back what it does not need."""
        with self._lock:
            self._experts.resize(self._plan.slots_during(num_rows, num_scored))

    def prepare_run(self, prompt_tokens: int, max_tokens: int | None) -> None:
        """Takes from the system the expert cache memory that a reply may fill, so that a shortage shows before it."""
        with self._lock:
            self._experts.commit(self._plan.for_run(prompt_tokens, max_tokens).slots_in_use)
            self._paging.restart()

    def reserve_for_images(self, prompt: Prompt) -> None:
        """Makes room for the vision encoder and for the prompt's largest image, if it has any."""
        if prompt.images:
            self.reserve_for_image(max(image.tokens for image in prompt.images.values()))

    def reserve_for_image(self, tokens: int) -> None:
        self._plan.footprint.require_vision()
        if tokens > self._plan.image_tokens:
            way_out = "Load it with vision or lower max_image_tokens"
            self._make_room(replace(self._plan, image_tokens=tokens), f"an image of {tokens:,} tokens", way_out)

    def hash_images(self, prompt: Prompt) -> None:
        """Decodes a prompt's images one at a time for their cache keys, which also finds any that are damaged."""
        for image in prompt.images.values():
            if not image.has_key:
                with self.lending(image.decoding_bytes, image.description):
                    _ = image.key

    @contextmanager
    def lending(self, size: int, need: str) -> Iterator[None]:
        """Makes room for `size` bytes within the block, between two forward passes.

        It has the activations' memory and whatever else is idle then, and borrows the rest from the expert cache.
        """
        with self._lock:
            plan, footprint = self._plan, self._plan.footprint
            memory.trim()
            shortfall = max(0, size - plan.idle_bytes(memory.held()))
            cache_bytes = footprint.cache_bytes(len(self._experts.pool)) - shortfall
            if (missing := footprint.cache_bytes(footprint.min_slots) - cache_bytes) > 0:
                raise DoesNotFitError(
                    f"{need} takes up to {format_size(size)} to read, which is {format_size(missing)} more than the "
                    f"budget of {format_size(plan.budget_bytes)} leaves. Give a smaller one, or a larger budget."
                )
            if shortfall:
                self._experts.resize(footprint.slots_in(cache_bytes))  # The next forward pass takes it back.
            try:
                yield
            finally:
                memory.trim()

    def reserve_for_drafts(self, draft_model_bytes: int = 0) -> None:
        """Makes room for speculative decoding, with draft models of this total size."""
        options = self._plan.options
        if not options.drafts or draft_model_bytes > options.draft_model_bytes:
            options = replace(options, drafts=True, draft_model_bytes=max(draft_model_bytes, options.draft_model_bytes))
            self._make_room(replace(self._plan, options=options), "drafts", "Give the draft option to load")

    def reserve_for_grammars(self) -> None:
        """Makes room for llguidance's copy of the vocabulary."""
        if not self._plan.has_grammars:
            self._make_room(replace(self._plan, has_grammars=True), "enforced output", "Leave out the schema")

    def borrow_for_batch(self, borrower: object, size: int) -> None:
        """Plans for as many of `size` sequences as the budget has room to spare for. No cache gives up anything."""
        with self._lock:
            self._batch_borrowers.add(borrower)
            larger_plans = (replace(self._plan, batch=batch) for batch in range(size, self._plan.batch, -1))
            self.adopt(next((plan for plan in larger_plans if plan.fits), self._plan))
            self.prepare_run(self._plan.context, None)

    def return_batch_memory(self, borrower: object) -> None:
        """Goes back to the batch size that the model was loaded with, unless another engine still runs a batch."""
        self._batch_borrowers.discard(borrower)
        if not self._batch_borrowers:
            self.adopt(replace(self._plan, batch=self.loaded_batch))

    def relieve_paging(self) -> None:
        """Gives back a segment of the expert cache if the system has begun to page, which is far slower."""
        if self._paging.paging() and (smaller := self._smaller_expert_caches()):
            self.adopt(replace(self._plan, slots=smaller[0]))
            warnings.warn(
                f"The system is paging, so the expert cache was cut to {format_size(self._plan.expert_cache_bytes)}. "
                "Close other programs, or give a smaller budget.",
                stacklevel=2,
            )

    def _smaller_expert_caches(self) -> list[int]:
        """Returns the numbers of slots that freeing whole segments can leave, the most first."""
        return [
            slots for slots in self._experts.pool.sizes() if self._plan.footprint.min_slots <= slots < self._plan.slots
        ]

    def _make_room(self, wanted: Plan, need: str, way_out: str) -> None:
        """Adopts a plan that has more in it. What the budget lacks comes from the prefix cache or the expert cache."""
        wanted = replace(wanted, pass_rows=min(wanted.pass_rows, longest_pass(wanted)))
        smaller_prefix_caches = [replace(wanted, prefix_entries=n) for n in range(wanted.prefix_entries, 0, -1)]
        smaller_expert_caches = [replace(wanted, slots=slots) for slots in self._smaller_expert_caches()]
        choices = [wanted, *smaller_prefix_caches, *smaller_expert_caches]
        chosen = next((plan for plan in choices if plan.fits), None)
        if chosen is None:
            raise DoesNotFitError(
                f"With {need} the model needs {format_size(wanted.peak_bytes)}, and the budget is "
                f"{format_size(wanted.budget_bytes)}. {way_out}, or give a larger budget."
            )
        self.adopt(chosen)
        memory.trim()
        if chosen.slots < wanted.slots:
            size = format_size(chosen.expert_cache_bytes)
            warnings.warn(f"The expert cache was cut to {size} to make room for {need}. {way_out}.", stacklevel=2)
