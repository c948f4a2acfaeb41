"""`Scheduler`: which requests run, and which of their tokens go into the next forward pass."""

from collections import deque
from dataclasses import dataclass, field

from mlx_kimi.engine.generation import GenerationState
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.entry import Span
from mlx_kimi.engine.speculative.length_controller import DraftLengthController

HEADROOM_TOKENS = 1024  # a request joins the batch only if every sequence could then grow by this much


@dataclass(eq=False)
class Scheduled:
    """One request's share of a forward pass."""

    generation: GenerationState
    num_tokens: int  # of its pending tokens
    draft: list[int] = field(default_factory=list)  # guesses at the tokens that follow those
    draft_controller: DraftLengthController | None = None  # set if it was asked, even if it gave no draft
    checkpoints: list[int] = field(default_factory=list)  # positions inside the pass whose state is to be cached

    @property
    def num_rows(self) -> int:
        return self.num_tokens + len(self.draft)


class Scheduler:
    """Requests start in the order of their arrival. If the running ones outgrow the memory, the newest waits again."""

    def __init__(self, model: Model, max_batch: int) -> None:
        self._model = model
        self._max_batch = max_batch
        self.waiting: deque[GenerationState] = deque()
        self.running: list[GenerationState] = []  # the oldest first

    def can_admit(self) -> bool:
        """Whether the first waiting request can start now."""
        if not self.waiting or len(self.running) >= self._max_batch:
            return False
        return not self.running or self._free_bytes([*self.running, self.waiting[0]], HEADROOM_TOKENS) >= 0

    def abort(self, generation: GenerationState) -> None:
        """Ends a request. One that has ever run stays in `running`, or returns there, until its state is saved."""
        generation.is_aborted = True
        if generation in self.waiting:
            self.waiting.remove(generation)
            if generation.sequence.num_cached is not None:
                self.running.append(generation)

    def running_spans(self) -> list[Span]:
        return [generation.sequence.span() for generation in self.running]

    def trim_prefix_cache(self) -> None:
        """Evicts the prefix cache entries that the running sequences leave no room for."""
        self._evict(self.running_spans())

    def schedule(self) -> list[Scheduled]:
        """Plans the next forward pass, and evicts from the prefix cache what that pass leaves no room for."""
        self._fit_in_memory()
        ready = [generation for generation in self.running if not generation.is_finished]
        suspects = [generation for generation in ready if generation.must_run_alone]
        batch = self._share_rows(suspects[:1] or ready)
        if all(item.generation.sequence.num_pending() == 1 for item in batch):  # a prompt's pass is not drafted
            self._add_drafts(batch)
        if self._model.runner.can_restore_cache:
            self._plan_checkpoints(batch)
        return batch

    def _free_bytes(self, generations: list[GenerationState], headroom: int = 0) -> int:
        """Returns the memory that these sequences would leave, if each grew by up to `headroom` tokens."""
        lengths = [len(each.sequence.token_ids) + min(each.tokens_left - 1, headroom) for each in generations]
        return self._model.plan.prefix_cache_room(*lengths)

    def _extra_draft_bytes(self) -> int:
        """Returns the memory for the running requests' drafts, beyond that for one, which the plan has a line for."""
        num_drafting = sum(generation.draft_controller is not None for generation in self.running)
        return (num_drafting - 1) * self._model.plan.draft_bytes if num_drafting > 1 else 0

    def _fit_in_memory(self) -> None:
        """While memory is short, the newest request gives up its drafts. After that, the newest is preempted."""
        while len(self.running) > 1 and self._free_bytes(self.running) < self._extra_draft_bytes():
            drafting = [generation for generation in self.running if generation.draft_controller]
            if len(drafting) > 1:
                drafting[-1].draft_controller = None
            else:
                newest = self.running.pop()
                newest.draft_controller = None
                newest.sequence.release()
                self.waiting.appendleft(newest)

    def _share_rows(self, generations: list[GenerationState]) -> list[Scheduled]:
        """Divides a pass among requests. Those with the fewest pending tokens go first, so decoding never waits."""
        pending = {generation: generation.sequence.num_pending() for generation in generations}
        num_decoding = min(list(pending.values()).count(1), self._model.plan.pass_rows)
        rows_left = max(self._model.runner.pass_ends(sum(pending.values()))[0], num_decoding)
        batch = []
        for generation in sorted(generations, key=pending.__getitem__):
            if num_tokens := min(rows_left, pending[generation]):
                batch.append(Scheduled(generation, num_tokens))
                rows_left -= num_tokens
        return batch

    def _add_drafts(self, batch: list[Scheduled]) -> None:
        rows_left = max(0, min(self._model.plan.pass_rows, self._model.plan.block_rows) - len(batch))
        for item in batch:
            generation = item.generation
            if generation.draft_controller and generation.num_sampled:
                item.draft_controller = generation.draft_controller
                max_length = min(generation.tokens_left - 1, rows_left)
                item.draft = item.draft_controller.propose(generation.sequence.token_ids, max_length)
                rows_left -= len(item.draft)

    def _plan_checkpoints(self, batch: list[Scheduled]) -> None:
        rows = {item.generation: item.num_rows for item in batch}
        spans = {generation: generation.sequence.span(rows.get(generation, 0)) for generation in self.running}
        checkpoints = self._evict(list(spans.values()))
        for item in batch:
            item.checkpoints = checkpoints[spans[item.generation].sequence_id]

    def _evict(self, spans: list[Span]) -> dict[int, list[int]]:
        next_key = self.waiting[0].sequence.cache_key if self.waiting else None
        return self._model.prefix_cache.evict(spans, self._extra_draft_bytes(), next_key)
