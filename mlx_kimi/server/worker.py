"""The one thread that owns the model, and the line of requests that wait for it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count
from queue import SimpleQueue

from mlx_kimi import drafting
from mlx_kimi.decoding.reply import Step
from mlx_kimi.decoding.state_folder import StateFolder
from mlx_kimi.errors import Error
from mlx_kimi.generate import run
from mlx_kimi.runner import Model
from mlx_kimi.server.answers import Piece, logprobs_of
from mlx_kimi.server.parsing import Asked
from mlx_kimi.server.problems import Problem
from mlx_kimi.snapshots import common_length
from mlx_kimi.text import Tokenizer

GRACE = 15.0  # seconds for which a prompt whose client has left keeps others waiting, in case that client retries
_REMEMBERED = 4  # cut replies
log = logging.getLogger("mlx_kimi.server")
Event = Piece | Problem | None  # None ends a reply


@dataclass(eq=False)
class Job:
    asked: Asked
    digest: bytes  # of the request
    tell: Callable[[Event], object]  # called in the model's thread
    left: bool = False  # its client
    number: int = field(default_factory=count(1).__next__)
    tokens: list[int] = field(default_factory=list)


class _AbandonedError(Exception):
    """Ends a pass that nobody waits for."""


class Worker:
    def __init__(self, model: Model, tokenizer: Tokenizer, states: StateFolder | None, log_prompts: bool) -> None:
        self.model, self.tokenizer, self._states, self._log_prompts = model, tokenizer, states, log_prompts
        self.waiting: list[Job] = []
        self.busy, self._closing = False, False
        self._cut: dict[bytes, list[int]] = {}  # the tokens of whole replies whose clients did not wait, by request
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="mlx_kimi model", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            self.waiting = [*self.waiting, job]
        self._bell.put(None)

    def withdraw(self, job: Job) -> None:
        job.left = True
        with self._lock:
            self.waiting = [own for own in self.waiting if own is not job]

    def close(self) -> None:
        """Waits for the state of the reply in hand to be saved."""
        self._closing = True
        self._bell.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while not self._closing:
            self._bell.get()
            with self._lock:
                jobs, self.waiting, self.busy = self.waiting[:1], self.waiting[1:], bool(self.waiting)
            if jobs:
                self._try(jobs.pop())
            self.busy = False

    def _try(self, job: Job) -> None:
        try:
            self._reply(job)
        except _AbandonedError:
            log.info("Request %d: its client left, after %d tokens.", job.number, len(job.tokens))
            if job.tokens and not job.asked.stream and job.asked.top_logprobs is None:
                self._cut = dict([*self._cut.items(), (job.digest, job.tokens)][-_REMEMBERED:])
        except BaseException as error:
            log.error("Request %d failed: %s", job.number, error, exc_info=not isinstance(error, Error))
            job.tell(Problem.of(error.with_traceback(None)))

    def _reply(self, job: Job) -> None:
        asked, model, keys = job.asked, self.model, job.asked.prompt.keys()
        job.tokens = self._cut.pop(job.digest, [])
        rules, pacer = replace(asked.rules, begun=list(job.tokens)), drafting.pacer(model, self.tokenizer)
        with closing(run(model, asked.prompt, rules, pacer, self._states)) as steps, model.observing(self._watch(job)):
            self._log_prompt(job, keys)
            for step in steps:
                job.tokens += [step.token] * (step.generation_tokens > len(job.tokens))
                if job.left or self._closing:
                    raise _AbandonedError
                job.tell(Piece(replace(step, logprobs=None), logprobs_of(step, asked.top_logprobs, self.tokenizer)))
                if step.finish_reason or (asked.one_call and step.tool_calls):
                    self._log_reply(job, step)
                    job.tell(None)
                    return

    def _watch(self, job: Job) -> Callable[..., None]:
        """Looks at each layer. Decoding ends at once; a prompt goes on, unless others wait who have no use for it."""
        keys, wanted_at = job.asked.prompt.keys(), time.monotonic()

        def look(*_: object) -> None:
            nonlocal wanted_at
            if self._closing or (job.left and job.tokens):
                raise _AbandonedError
            waiting = self.waiting
            if not job.left or any(2 * common_length(keys, own.asked.prompt.keys()) > len(keys) for own in waiting):
                wanted_at = time.monotonic()
            elif waiting and time.monotonic() - wanted_at > GRACE:
                raise _AbandonedError

        return look

    def _log_prompt(self, job: Job, keys: list[int]) -> None:
        held = self.model.snapshots.held
        saved = max((own.length for own in held if own.serves(keys)), default=0)
        runs = [*(own.keys for own in held), *(self._states.runs() if self._states else ())]
        common, whole = max(
            ((n := common_length(keys, own), n in (len(own), len(keys))) for own in runs), default=(0, True)
        )
        parting = "" if whole else f" It leaves its saved prefix at token {common:,}."
        log.info("Request %d: %s prompt tokens, %s cached.%s", job.number, f"{len(keys):,}", f"{saved:,}", parting)
        if self._log_prompts:
            parts = [
                self.tokenizer.decode(own) for own in (job.asked.prompt.ids[:common], job.asked.prompt.ids[common:])
            ]
            log.info("Request %d: seen before: %r; new: %r", job.number, *parts)

    def _log_reply(self, job: Job, last: Step) -> None:
        message = "Request %d: %d tokens at %.3g tok/s, after the prompt at %.3g tok/s."
        log.info(message, job.number, last.generation_tokens, last.generation_tps, last.prompt_tps)
