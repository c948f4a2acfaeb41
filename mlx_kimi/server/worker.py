"""The one thread that owns the model, and the line of requests that wait for it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from queue import SimpleQueue

from mlx_kimi.api.generate import run
from mlx_kimi.engine.generation import Step
from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.speculative import draft_models as drafting
from mlx_kimi.errors import Error
from mlx_kimi.server.answers import Json, Piece, logprobs_of
from mlx_kimi.server.errors import Problem
from mlx_kimi.server.parsing import Asked
from mlx_kimi.text import Tokenizer
from mlx_kimi.text.prompt import common_prefix_length

GRACE = 15.0  # seconds for which a prompt whose client has left keeps others waiting, in case that client retries
_REMEMBERED = 4  # cut replies
log = logging.getLogger("mlx_kimi.server")
Choice = tuple[int, Json | None]  # a token, and its log-probabilities
Event = Piece | Problem | None  # None ends a reply


@dataclass(eq=False)
class Job:
    asked: Asked
    digest: bytes  # of the request
    tell: Callable[[Event], object]  # called in the model's thread
    left: bool = False  # its client
    number: int = field(default_factory=count(1).__next__)
    chosen: list[Choice] = field(default_factory=list)


class _AbandonedError(Exception):
    """Ends a pass that nobody waits for."""


class Worker:
    def __init__(self, model: Model, tokenizer: Tokenizer, states: StateFolder | None, log_prompts: bool) -> None:
        self.model, self.tokenizer, self._states, self._log_prompts = model, tokenizer, states, log_prompts
        self.waiting: list[Job] = []
        self.current: Job | None = None
        self._closing = False
        self._cut: dict[bytes, list[Choice]] = {}  # the tokens of whole replies whose clients did not wait, by request
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="mlx_kimi model", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            self.waiting = [*self.waiting, job]
        self._bell.put(None)
        if self._closing:
            self.stop()

    def withdraw(self, job: Job) -> None:
        job.left = True
        with self._lock:
            self.waiting = [own for own in self.waiting if own is not job]

    def stop(self) -> None:
        """Tells every client."""
        with self._lock:
            self._closing, jobs = True, [self.current, *self.waiting]
        for job in filter(None, jobs):
            job.tell(Problem("The server is stopping.", status=503))
        self._bell.put(None)

    def close(self) -> None:
        """Waits for the state of the reply in hand to be saved."""
        self._closing = True
        self._bell.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while not self._closing:
            self._bell.get()
            with self._lock:
                self.current, self.waiting = next(iter(self.waiting), None), self.waiting[1:]
            if self.current:
                self._try(self.current)
            self.current = None

    def _try(self, job: Job) -> None:
        try:
            self._reply(job)
        except _AbandonedError:
            why = "the server is stopping" if self._closing else "its client left"
            log.info("Request %d: %s, after %d tokens.", job.number, why, len(job.chosen))
            if job.chosen and not job.asked.stream:
                self._cut = dict([*self._cut.items(), (job.digest, job.chosen)][-_REMEMBERED:])
        except BaseException as error:
            log.error("Request %d failed: %s", job.number, error, exc_info=not isinstance(error, Error))
            with suppress(RuntimeError):  # the event loop has ended
                job.tell(Problem.of(error.with_traceback(None)))

    def _reply(self, job: Job) -> None:
        asked, model, keys = job.asked, self.model, job.asked.prompt.cache_key()
        job.chosen = self._cut.pop(job.digest, [])
        rules = replace(asked.rules, begun=[token for token, _ in job.chosen])
        steps = run(model, asked.prompt, rules, drafting.pacer(model, self.tokenizer), self._states)
        with closing(steps), model.observing(self._watch(job, keys)):
            self._log_prompt(job, keys)
            for step in steps:
                if step.generation_tokens > len(job.chosen):
                    job.chosen.append((step.token, logprobs_of(step, asked.top_logprobs, self.tokenizer)))
                if self._closing or (job.left and len(job.chosen) > len(rules.begun)):
                    raise _AbandonedError
                barred = asked.most_calls == 0 and bool(step.tool_call_parts)
                told = replace(step, logprobs=None, tool_call_parts=() if barred else step.tool_call_parts)
                job.tell(Piece(told, job.chosen[step.generation_tokens - 1][1]))
                if step.finish_reason or barred or (asked.most_calls == 1 and step.tool_calls):
                    self._log_reply(job, step)
                    job.tell(None)
                    return

    def _watch(self, job: Job, keys: list[int]) -> Callable[..., None]:
        """Looks at each layer. Decoding ends at once; a prompt goes on, unless others wait who have no use for it."""
        begun, wanted_at = len(job.chosen), time.monotonic()

        def look(*_: object) -> None:
            nonlocal wanted_at
            if self._closing or (job.left and len(job.chosen) > begun):
                raise _AbandonedError
            waiting = self.waiting
            if not job.left or any(
                2 * common_prefix_length(keys, own.asked.prompt.cache_key()) > len(keys) for own in waiting
            ):
                wanted_at = time.monotonic()
            elif waiting and time.monotonic() - wanted_at > GRACE:
                raise _AbandonedError

        return look

    def _log_prompt(self, job: Job, keys: list[int]) -> None:
        held = self.model.snapshots.held
        saved = max((own.length for own in held if own.serves(keys)), default=0)
        runs = [*(own.keys for own in held), *(self._states.runs() if self._states else ())]
        common, whole = max(
            ((n := common_prefix_length(keys, own), n in (len(own), len(keys))) for own in runs), default=(0, True)
        )
        parting = "" if whole or not common else f" It leaves its saved prefix at token {common:,}."
        log.info("Request %d: %s prompt tokens, %s cached.%s", job.number, f"{len(keys):,}", f"{saved:,}", parting)
        if self._log_prompts:
            parts = [
                self.tokenizer.decode(own) for own in (job.asked.prompt.ids[:common], job.asked.prompt.ids[common:])
            ]
            log.info("Request %d: seen before: %r; new: %r", job.number, *parts)

    def _log_reply(self, job: Job, last: Step) -> None:
        message = "Request %d: %d tokens at %.2f tok/s, after the prompt at %.2f tok/s."
        log.info(message, job.number, last.generation_tokens, last.generation_tps, last.prompt_tps)
