"""`Worker`: the one thread that drives the engine, and the queue of requests that wait for it."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from mlx_kimi.engine.engine import Engine
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Step
from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
from mlx_kimi.engine.sampler import token_logprobs
from mlx_kimi.errors import Error
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.events import Token
from mlx_kimi.server.jobs import Choice, Generated, Job
from mlx_kimi.text import Tokenizer
from mlx_kimi.text.prompt import common_prefix_length
from mlx_kimi.utils.awake import awake

# A prompt whose client has left may hold other requests up for this long, in case that client retries.
GRACE_SECONDS = 15.0
_GATHER_SECONDS = 0.25  # an idle server waits this long at most for requests that are still being parsed
_MAX_UNFINISHED_JOBS = 4  # whose tokens are kept for a retry
_MIN_SHARED_TOKENS = 256  # a request waits for a prompt that is being computed, if that saves it this many tokens

log = logging.getLogger("mlx_kimi.server")


class Worker:
    """Runs up to `max_batch` replies at a time. They start in the order of their requests' arrival."""

    def __init__(self, model: Model, tokenizer: Tokenizer, states: StateFolder | None, log_prompts: bool) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_batch = model.plan.batch if model.runner.can_batch else 1
        self.jobs: list[Job] = []  # replaced and never changed in place, so that any thread can read it
        self.is_busy = False
        self.num_parsing = 0  # the requests that have arrived, and will soon be submitted
        self._running: dict[int, Choice] = {}  # by their ids in the engine
        self._states = states
        self._log_prompts = log_prompts
        self._closing = False
        self._unfinished: dict[bytes, list[Generated]] = {}  # the replies of jobs whose clients gave up, by digest
        self._wake_up: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="mlx_kimi model", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            self.jobs = [*self.jobs, job]
        self._wake_up.put(None)
        if self._closing:
            self.stop()

    def stop(self) -> None:
        """Tells every client that the server is stopping."""
        self._closing = True
        for job in self.jobs:
            job.send(ApiError("The server is stopping.", status=503))
        self._wake_up.put(None)

    def close(self) -> None:
        """Ends the thread, once the running requests' states have been saved."""
        self._closing = True
        self._wake_up.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while not self._closing:
            self._wake_up.get()
            if not self.jobs:
                continue
            self.is_busy = True
            self._gather()
            try:
                with awake(), Engine(self.model, self.tokenizer, self.max_batch, keeps_conversations=True) as engine:
                    self._run(engine)
            except BaseException as error:  # the thread must outlive any failure
                _log_failure("The engine", error)
                for job in [job for job in self.jobs if job.has_started] or self.jobs[:1]:
                    self._end(job, None, ApiError.from_exception(error.with_traceback(None)))
                self._wake_up.put(None)
            self.is_busy = False

    def _gather(self) -> None:
        """Lets requests that arrived together share their first pass, which reads most of the experts."""
        deadline = time.monotonic() + _GATHER_SECONDS
        while self.num_parsing and len(self.jobs) < self.max_batch and time.monotonic() < deadline:
            time.sleep(0.005)

    def _run(self, engine: Engine) -> None:
        """Generates until no job is left."""
        with self.model.observing(lambda *_: self._drop_abandoned(engine)):  # at each layer: a pass can take minutes
            while self.jobs or engine.has_unfinished:
                self._drop_abandoned(engine)
                while len(self._running) < self.max_batch and (choice := self._next_choice()):
                    self._start(choice, engine)
                for request_id, result in engine.step():
                    choice = self._running.get(request_id)
                    if isinstance(result, Exception):
                        self._fail(choice.job if choice else None, engine, result)
                    elif choice:
                        self._on_step(request_id, choice, result)

    def _next_choice(self) -> Choice | None:
        """Returns the reply to start now. A job with many replies takes turns with the other jobs."""
        running = list(self._running.values())
        in_prompt = [choice for choice in running if not choice.has_computed_prompt]

        def finds_it_cached_later(choice: Choice) -> bool:
            shared = max((choice.shared_length(other) for other in in_prompt), default=0)
            can_use_cache = choice.request.sampling.prompt_logprobs is None
            return can_use_cache and shared >= min(_MIN_SHARED_TOKENS, len(choice.cache_key))

        for job in sorted(self.jobs, key=lambda job: sum(choice.job is job for choice in running)):
            choice = next((choice for choice in job.choices if not choice.has_started), None)
            if choice and not (job.client_left or self._closing or finds_it_cached_later(choice)):
                return choice
        return None

    def _start(self, choice: Choice, engine: Engine) -> None:
        job = choice.job
        if not job.has_started:
            for each, generated in zip(job.choices, self._unfinished.pop(job.digest, ()), strict=False):
                each.generated = generated
        choice.has_started = True
        resumed_tokens = [token for token, _ in choice.generated]
        try:
            self._running[engine.add(replace(choice.request, resumed_tokens=resumed_tokens, store=self._states))] = (
                choice
            )
            if choice.index == 0:
                self._log_prompt(choice)
        except Exception as error:
            self._fail(job, engine, error)

    def _on_step(self, request_id: int, choice: Choice, step: Step) -> None:
        """Sends a token to its client, and after a job's last token the end of its replies."""
        job, num_top = choice.job, choice.job.api_request.top_logprobs
        if step.generation_tokens > len(choice.generated):  # a resumed token was recorded in the first attempt
            has_logprobs = step.logprobs is not None and num_top is not None
            logprobs = token_logprobs(np.array(step.logprobs), step.token, num_top or 0) if has_logprobs else None
            choice.generated.append((step.token, logprobs))
            # Tokens that a grammar forces can come before the prompt is computed.
            choice.has_computed_prompt = bool(step.prompt_tps) or step.cached_tokens == step.prompt_tokens
        if job.client_left:
            return
        job.send(Token(choice.index, replace(step, logprobs=None), choice.generated[step.generation_tokens - 1][1]))
        if step.finish_reason:
            message = "Request %d: generated %d tokens at %.2f tok/s. The prompt was computed at %.2f tok/s."
            log.info(message, job.number, step.generation_tokens, step.generation_tps, step.prompt_tps)
            choice.is_done = True
            del self._running[request_id]
            if all(each.is_done for each in job.choices):
                self._end(job, None, None)

    def _fail(self, job: Job | None, engine: Engine, error: Exception) -> None:
        """Ends a job with an error. There is no job if it had ended, and then its state could not be saved."""
        _log_failure(f"Request {job.number}" if job else "Saving a state", error)
        if job:
            self._end(job, engine, ApiError.from_exception(error.with_traceback(None)))

    def _end(self, job: Job, engine: Engine | None, message: ApiError | None) -> None:
        """Forgets a job, stops its replies, and sends its client this last message."""
        with self._lock:
            self.jobs = [other for other in self.jobs if other is not job]
        for request_id in [request_id for request_id, choice in self._running.items() if choice.job is job]:
            del self._running[request_id]
            if engine:
                engine.abort(request_id)
        if not (job.client_left or self._closing):
            with suppress(RuntimeError):  # the event loop has ended
                job.send(message)

    def _drop_abandoned(self, engine: Engine) -> None:
        """Ends the jobs that are no longer wanted. Their tokens are remembered, so that a client gains by retrying."""
        for job in self.jobs:
            if not (job.client_left or self._closing):
                job.last_wanted = time.monotonic()
            elif self._closing or not self._is_worth_finishing_prompt(job):
                self._end(job, engine, None)
                replies = [choice.generated for choice in job.choices]
                why = "the server is stopping" if self._closing else "its client left"
                log.info("Request %d: stopped because %s, after %d tokens.", job.number, why, sum(map(len, replies)))
                is_scored = job.choices[0].request.sampling.prompt_logprobs is not None
                if any(replies) and not (job.api_request.stream or is_scored):
                    self._unfinished = dict([*self._unfinished.items(), (job.digest, replies)][-_MAX_UNFINISHED_JOBS:])

    def _is_worth_finishing_prompt(self, job: Job) -> bool:
        """Whether a job whose client has left goes on, so that a retry finds its prompt in the prefix cache.

        It does until the prompt is computed, unless other requests that have no use for it are held up for too long.
        """
        running = [choice for choice in self._running.values() if choice.job is job]
        if not running or any(choice.has_computed_prompt for choice in running):
            return False
        others = [other for other in self.jobs if not other.client_left]
        if any(running[0].shared_length(other.choices[0]) for other in others):
            job.last_wanted = time.monotonic()
        return not others or time.monotonic() - job.last_wanted <= GRACE_SECONDS

    def _log_prompt(self, choice: Choice) -> None:
        """Logs how much of a prompt is cached, and where it first differs from the most similar earlier one."""
        key, number, ids = choice.cache_key, choice.job.number, choice.request.prompt.ids
        prefix_cache = self.model.prefix_cache
        earlier_keys = [entry.key for entry in prefix_cache.entries]
        if self._states:
            earlier_keys += self._states.cache_keys()
        matches = [(common_prefix_length(key, earlier), len(earlier)) for earlier in earlier_keys]
        common = max((length for length, _ in matches), default=0)
        message = f"Request {number}: {len(key):,} prompt tokens, {prefix_cache.match_length(key):,} cached."
        if 0 < common < len(key) and (common, common) not in matches:  # neither one simply continues the other
            message += f" It differs from the most similar earlier prompt at token {common:,}."
        log.info("%s", message)
        if self._log_prompts:
            seen, new = self.tokenizer.decode(ids[:common]), self.tokenizer.decode(ids[common:])
            log.info("Request %d: seen before: %r; new: %r", number, seen, new)


def _log_failure(subject: str, error: BaseException) -> None:
    log.error("%s failed: %s", subject, error, exc_info=None if isinstance(error, Error) else error)
