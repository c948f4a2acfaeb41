"""`Scheduler`: which requests run, and which of their tokens go into the next forward pass."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import count

from mlx_kimi.engine.generation import GenerationState
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.entry import Entry, Span
from mlx_kimi.engine.speculative.length_controller import DraftLengthController

HEADROOM_TOKENS = 1024  # a request joins the batch only if every sequence could then grow by this much
MAX_WASTED_ROWS = 64  # a shared pass is finished if aborted requests have no more than this left in it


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
    """Requests start in the order of their arrival. If the running ones outgrow the memory, the newest waits again.

    A new prompt joins the next pass whole, as far as the plan allows, because each further pass would read all the
    experts again. The requests that are decoding get one token from that pass, however long it takes.
    """

    def __init__(self, model: Model, max_batch: int, keeps_conversations: bool) -> None:
        self._keeps_conversations = keeps_conversations
        self._has_batched = False  # until then, the prefix cache favours the one running prompt
        self._pass_numbers = count()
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
        batch = self._share_rows(self._next_group())
        number = next(self._pass_numbers)
        for item in batch:
            item.generation.last_pass = number
        if all(item.generation.sequence.num_pending() == 1 for item in batch):  # a prompt's pass is not drafted
            self._add_drafts(batch)
        if self._model.runner.can_restore_cache:
            self._plan_checkpoints(batch)
        return batch

    def should_abandon(self, batch: list[Scheduled], share_done: float) -> bool:
        """Whether the aborted requests' part of the rest of a pass is more than the others would compute again."""
        wanted = [item.generation.sequence for item in batch if not item.generation.is_aborted]
        unwanted_rows = (1 - share_done) * sum(item.num_rows for item in batch if item.generation.is_aborted)
        if not wanted or unwanted_rows <= MAX_WASTED_ROWS:
            return not wanted
        cached = (self._model.prefix_cache.match_length(sequence.cache_key) for sequence in wanted)
        return unwanted_rows > sum(len(sequence.cache_key) for sequence in wanted) - sum(cached)

    def _next_group(self) -> list[GenerationState]:
        """Returns the requests of the next pass. Groups that cannot share a pass take turns."""
        ready = [generation for generation in self.running if not generation.is_finished]
        if suspects := [generation for generation in ready if generation.must_run_alone]:
            return suspects[:1]
        sharing = defaultdict(list)
        for generation in ready:
            if not generation.request.runs_alone:
                routing = generation.request.routing
                sharing[routing, routing.prefer_cached and generation.sequence.is_decoding].append(generation)
        groups = [*([generation] for generation in ready if generation.request.runs_alone), *sharing.values()]
        return min(groups, key=lambda group: min(generation.last_pass for generation in group), default=[])

    def _free_bytes(self, generations: list[GenerationState], headroom: int = 0) -> int:
        """Returns the memory that these sequences would leave, if each grew by up to `headroom` tokens.

        Conversations' latest states do not count as free, as far as the longest sequence alone would leave them.
        """
        plan = self._model.plan
        lengths = [len(each.sequence.token_ids) + min(each.tokens_left - 1, headroom) for each in generations]
        kept_bytes = self._model.prefix_cache.bytes_of(self._latest_states(generations))
        return plan.prefix_cache_room(*lengths) - min(kept_bytes, max(0, plan.prefix_cache_room(max(lengths))))

    def _latest_states(self, generations: list[GenerationState]) -> list[Entry]:
        """Returns the entries of other conversations that a batch of these requests must leave in the prefix cache."""
        self._has_batched |= len(self.running) + len(self.waiting) > 1
        if not (self._keeps_conversations and self._has_batched):
            return []
        states = self._model.prefix_cache.latest_states([each.sequence.span().sequence_id for each in generations])
        new_keys = [each.sequence.cache_key for each in generations if not each.sequence.cache]
        return [entry for entry in states if not any(map(entry.can_continue, new_keys))]  # those will be their own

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
        if any(generation.sequence.is_scoring for generation in generations):
            rows_left = min(rows_left, max(self._model.plan.scored_rows, num_decoding))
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
        return self._model.prefix_cache.evict(
            spans, self._extra_draft_bytes(), next_key, self._latest_states(self.running)
        )
