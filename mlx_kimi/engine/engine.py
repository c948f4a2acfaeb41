"""`Engine`: the one token loop, which the library, the commands and the server all drive.

    with Engine(model, tokenizer, max_batch=8) as engine:
        engine.add(request)
        while engine.has_unfinished:
            for request_id, result in engine.step():
                ...

A step runs at most one forward pass, and only when the caller asks for it. Nothing is computed ahead, because a pass of
K3 takes seconds and its token may never be wanted.
"""

import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Self

from mlx_kimi.engine.generation import GenerationState
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Output
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.scheduler import Scheduled, Scheduler
from mlx_kimi.errors import WriteError
from mlx_kimi.text.prompt import common_prefix_length
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils.forks import require_unforked


class _AbandonedError(Exception):
    """Ends a forward pass that is no longer worth finishing, because of requests that were aborted."""


class Engine:
    """Generates replies to up to `max_batch` requests at a time. Requests join and leave between steps.

    An exception fails only the request that caused it, and is returned as that request's last output. An interrupt
    (Ctrl-C) passes through, and the engine must then be closed. One thread drives an engine. Several engines can share
    a model, and take turns at its forward passes.
    """

    def __init__(
        self, model: Model, tokenizer: Tokenizer, max_batch: int = 1, keeps_conversations: bool = False
    ) -> None:
        """With `keeps_conversations`, a request waits rather than join a batch that would evict one's latest state."""
        if max_batch > 1 and not model.runner.can_batch:
            warnings.warn("This model's kind of cache cannot be batched, so the prompts run one by one.", stacklevel=2)
            max_batch = 1
        self.max_batch = max_batch
        self._model = model
        self._tokenizer = tokenizer
        self._scheduler = Scheduler(model, max_batch, keeps_conversations)
        self._request_ids = count()
        self._outputs: list[Output] = []  # of the step that is running
        if max_batch > 1:
            model.runner.require_open()
            model.governor.borrow_for_batch(self, max_batch)

    @property
    def has_unfinished(self) -> bool:
        """Whether `step` has work left. That includes saving the state of a request that has just ended."""
        return bool(self._scheduler.waiting or self._scheduler.running)

    @property
    def num_waiting(self) -> int:
        return len(self._scheduler.waiting)

    def add(self, request: Request) -> int:
        """Queues a request, and returns its id. Ids count up from 0.

        On an idle engine the request starts at once, so a lack of memory or an unusable state file raises here.
        """
        self._model.governor.hash_images(request.prompt)
        generation = GenerationState(next(self._request_ids), request, self._model, self._tokenizer)
        if self.has_unfinished:
            self._scheduler.waiting.append(generation)
        else:
            self._start(generation)
        return generation.id

    def abort(self, request_id: int) -> None:
        """Ends a request, which then gives no more tokens. An id that has already ended is ignored.

        A callback may call this during a step. The forward pass then stops early, unless that would cost the others
        more than it saves.
        """
        for generation in [*self._scheduler.running, *self._scheduler.waiting]:
            if generation.id == request_id:
                self._scheduler.abort(generation)
        self._outputs = [output for output in self._outputs if output.request_id != request_id]

    def step(self) -> list[Output]:
        """Advances the running requests by at most one forward pass, and returns their new tokens and errors.

        The list is empty while a long prompt is being computed. An accepted draft gives a request several tokens.
        """
        require_unforked()
        scheduler = self._scheduler
        self._retire_finished()
        for generation in scheduler.running:  # resumed tokens, and a prompt that is wholly cached, need no pass
            self._emit_steps(generation)
        while scheduler.can_admit():
            generation = scheduler.waiting.popleft()
            with self._failing_only(generation):
                self._start(generation)
            self._emit_steps(generation)
            # Its cache is now allocated. Free that much again before the next request's is.
            with self._model.lock:
                scheduler.trim_prefix_cache()
        if not self._outputs and scheduler.running and not any(each.is_finished for each in scheduler.running):
            self._advance()
        outputs, self._outputs = self._outputs, []
        return outputs

    def close(self) -> None:
        """Aborts every request, saves the state of those that have a store, and returns borrowed memory."""
        require_unforked()
        self._outputs = []
        for generation in [*self._scheduler.running, *self._scheduler.waiting]:
            self._scheduler.abort(generation)
        try:
            self._retire_finished()
        finally:
            if self.max_batch > 1:
                with self._model.lock:
                    self._model.governor.return_batch_memory(self)
                    self._scheduler.trim_prefix_cache()
        for _, result in self._outputs:
            if isinstance(result, Exception):  # a state could not be saved
                raise result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, generation: GenerationState) -> None:
        """Reserves a request's memory, so that a shortage shows before its reply, and restores its saved state."""
        model, request = self._model, generation.request
        with model.lock:
            model.runner.require_open()
            if not request.routing.prefer_cached:  # A draft's length depends on timing, and would change that reply.
                generation.draft_controller = model.drafters.make_controller(request.drafts, self._tokenizer)
            model.governor.reserve_for_images(request.prompt)
            if request.grammar:
                model.governor.reserve_for_grammars()
            if not self._scheduler.running:
                model.governor.prepare_run(len(request.prompt.ids), request.sampling.max_tokens)
            if request.store:
                key = [*request.cache_key(), *request.resumed_tokens]
                model.prefix_cache.load(request.store, key, self._scheduler.running_spans())
                shared = [common_prefix_length(key, stored) for stored in request.store.cache_keys()]
                generation.sequence.stored_fork = max(shared, default=0)
        self._scheduler.running.append(generation)

    def _retire_finished(self) -> None:
        """Saves and frees the requests that ended in the last step. Their last token does not wait for the disk."""
        for generation in [each for each in self._scheduler.running if each.is_finished]:
            self._scheduler.running.remove(generation)
            generation.sequence.release()
            self._save_state(generation)

    def _save_state(self, generation: GenerationState) -> None:
        if store := generation.request.store:
            prompt = generation.request.prompt
            next_turn = prompt.chat.next_turn if prompt.chat else len(prompt.ids)
            with self._failing_only(generation):
                try:
                    self._model.prefix_cache.save(store, generation.sequence.cache_key, next_turn)
                except WriteError as error:
                    if generation.request.sampling.max_tokens == 0:  # The state was all that it asked for.
                        raise
                    warnings.warn(f"The model's state is not saved. {error}", stacklevel=2)

    def _emit_steps(self, generation: GenerationState) -> list[int]:
        """Outputs every step of a request that needs no further forward pass. Returns their tokens."""
        tokens = []
        with self._failing_only(generation):
            for step in generation.ready_steps():
                if not generation.is_aborted:  # a logits processor may have aborted it
                    self._outputs.append(Output(generation.id, step))
                tokens.append(step.token)
        return tokens

    def _advance(self) -> None:
        """Runs one forward pass, and samples from its logits."""
        began = time.perf_counter()
        with self._model.lock:
            batch = self._scheduler.schedule()
            pass_began = time.perf_counter()
            batch = self._forward(batch)
        pass_ended = time.perf_counter()
        for generation in self._scheduler.running:
            generation.seconds += pass_ended - began
        num_rows = sum(item.num_rows for item in batch)
        for item in batch:
            self._finish_pass(item, (pass_ended - pass_began) * item.num_rows / num_rows)

    def _forward(self, scheduled: list[Scheduled]) -> list[Scheduled]:
        """Runs the model on the scheduled tokens. Returns the items that were computed."""
        entries = {}
        if any(item.generation.request.prompt.images for item in scheduled):  # their embeddings need the room already
            self._model.governor.fit_expert_cache(sum(item.num_rows for item in scheduled))
        for item in scheduled:
            with self._failing_only(item.generation):  # this may encode an image
                entries[item] = item.generation.sequence.begin_pass(item.num_tokens, item.draft, item.checkpoints)
        batch = list(entries)
        if not batch:
            return []

        def on_progress(share_done: float) -> None:
            for item in batch:
                self._report_progress(item.generation, int(share_done * item.num_tokens))
            if self._scheduler.should_abandon(batch, share_done):
                raise _AbandonedError

        num_scored = sum(item.num_rows for item in batch if item.generation.sequence.is_scoring)
        try:
            logits = self._model.runner.run_pass(list(entries.values()), on_progress, num_scored)
        except BaseException as error:
            for item in batch:
                item.generation.sequence.abandon_pass()
            if not isinstance(error, Exception):
                raise
            self._recover_from(error, [item.generation for item in batch])
            return []
        for item, item_logits in zip(batch, logits, strict=True):
            with self._failing_only(item.generation):
                item.generation.sequence.end_pass(item.num_tokens, item.checkpoints, item_logits)
        return batch

    def _recover_from(self, error: Exception, batch: list[GenerationState]) -> None:
        """Handles a failed forward pass. If it was shared, each request is tried alone, to see which fail."""
        if isinstance(error, _AbandonedError) or all(generation.is_aborted for generation in batch):
            return
        if len(batch) == 1:
            self._fail(batch[0], error)
            return
        for generation in batch:
            generation.must_run_alone = True
        warnings.warn(f"A forward pass of {len(batch)} replies failed, so each is tried alone: {error}", stacklevel=2)

    def _finish_pass(self, item: Scheduled, pass_seconds: float) -> None:
        """After a pass, emits a request's steps, rolls back its rejected draft, and saves a newly computed prompt.

        `pass_seconds` is the request's share of the pass's time, from which its draft controller learns.
        """
        generation, sequence = item.generation, item.generation.sequence
        began = time.perf_counter()
        self._report_progress(generation)
        if not sequence.num_pending():
            generation.must_run_alone = False
        was_in_prompt = not generation.num_sampled
        tokens = self._emit_steps(generation)
        if item.draft:
            rollback_began = time.perf_counter()
            with self._model.lock, self._failing_only(generation):
                sequence.roll_back()
            generation.seconds += time.perf_counter() - rollback_began
        if item.draft_controller:
            item.draft_controller.learn(tokens, pass_seconds + time.perf_counter() - began)
        if was_in_prompt and generation.num_sampled and not generation.is_finished:
            self._save_state(generation)  # so that a kill during the reply does not lose the prompt

    def _report_progress(self, generation: GenerationState, num_in_pass: int = 0) -> None:
        if generation.request.on_progress and not generation.is_aborted:
            with self._failing_only(generation):
                generation.report_progress(num_in_pass)

    @contextmanager
    def _failing_only(self, generation: GenerationState) -> Iterator[None]:
        """An exception in this block ends the given request, and no other."""
        try:
            yield
        except Exception as error:
            self._fail(generation, error)

    def _fail(self, generation: GenerationState, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold a pass's activations, and other requests go on
        generation.is_aborted = True
        self._outputs.append(Output(generation.id, error))
