"""`Worker`: the one thread that drives the engine, and the queue of requests that wait for it."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from queue import SimpleQueue

from mlx_kimi.engine.engine import Engine
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Step
from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
from mlx_kimi.errors import Error
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.openai_format import Json, TokenEvent, format_logprobs
from mlx_kimi.server.parsing import ApiRequest
from mlx_kimi.text import Tokenizer
from mlx_kimi.text.prompt import Prompt, common_prefix_length
from mlx_kimi.utils.awake import awake

# A prompt whose client has left may keep other requests waiting this long, in case that client retries.
GRACE_SECONDS = 15.0
_MAX_UNFINISHED_REPLIES = 4  # that are kept for a retry

log = logging.getLogger("mlx_kimi.server")
Generated = tuple[int, Json | None]  # a token, and its log-probabilities
Event = TokenEvent | ApiError | None  # None ends a reply


@dataclass(eq=False)
class Job:
    """One HTTP request, from the time that it is queued until its reply ends."""

    api_request: ApiRequest
    digest: bytes  # a hash of the request's body, by which a retry is recognized
    send: Callable[[Event], object]  # called from the worker's thread
    client_left: bool = False
    number: int = field(default_factory=count(1).__next__)  # for the log
    generated: list[Generated] = field(default_factory=list)
    is_done: bool = False  # whether the client has been sent the end of the reply, or an error


class Worker:
    """Runs one request at a time, in the order of arrival."""

    def __init__(self, model: Model, tokenizer: Tokenizer, states: StateFolder | None, log_prompts: bool) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.waiting: list[Job] = []  # replaced and never changed in place, so that any thread can read it
        self.current: Job | None = None
        self._states = states
        self._log_prompts = log_prompts
        self._closing = False
        self._unfinished: dict[bytes, list[Generated]] = {}  # the tokens of replies whose clients gave up, by digest
        self._wake_up: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="mlx_kimi model", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            self.waiting = [*self.waiting, job]
        self._wake_up.put(None)
        if self._closing:
            self.stop()

    def withdraw(self, job: Job) -> None:
        """Notes that a job's client has gone. A waiting job is dropped, and a running one ends soon."""
        job.client_left = True
        with self._lock:
            self.waiting = [other for other in self.waiting if other is not job]

    def stop(self) -> None:
        """Tells every client that the server is stopping."""
        with self._lock:
            self._closing = True
            jobs = [self.current, *self.waiting]
        for job in filter(None, jobs):
            job.send(ApiError("The server is stopping.", status=503))
        self._wake_up.put(None)

    def close(self) -> None:
        """Ends the thread, once the running request's state has been saved."""
        self._closing = True
        self._wake_up.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while not self._closing:
            self._wake_up.get()
            with self._lock:
                self.current = job = self.waiting[0] if self.waiting else None
                self.waiting = self.waiting[1:]
            if job:
                try:
                    self._run(job)
                except BaseException as error:  # the thread must outlive any one request
                    self._send_error(job, error)
            self.current = None

    def _run(self, job: Job) -> None:
        job.generated = self._unfinished.pop(job.digest, [])
        resumed_tokens = [token for token, _ in job.generated]
        request = replace(job.api_request.request, resumed_tokens=resumed_tokens, store=self._states)
        with awake(), Engine(self.model, self.tokenizer) as engine:
            request_id = engine.add(request)
            self._log_prompt(job, request.prompt)
            is_abandoned = self._abandonment_check(job)

            def abort_if_abandoned(*_: object) -> None:
                if is_abandoned():
                    engine.abort(request_id)

            with self.model.observing(abort_if_abandoned):  # called at each layer, since a pass can take minutes
                while engine.has_unfinished:
                    for _, result in engine.step():
                        if isinstance(result, Exception):
                            raise result
                        if not job.is_done:
                            self._record(job, result)
                            if not is_abandoned():
                                self._send_step(job, result)
                    if job.is_done or is_abandoned():
                        engine.abort(request_id)
        if not job.is_done:
            self._keep_for_a_retry(job)

    def _abandonment_check(self, job: Job) -> Callable[[], bool]:
        """Returns a function that says whether to stop working on a job.

        Decoding stops as soon as the client has left. A prompt goes on, so that a retry finds it in the prefix cache,
        unless other requests that have no use for it have waited for too long.
        """
        key = job.api_request.request.prompt.cache_key()
        num_resumed = len(job.generated)
        last_wanted = time.monotonic()

        def shares_the_prompt(other: Job) -> bool:
            return 2 * common_prefix_length(key, other.api_request.request.prompt.cache_key()) > len(key)

        def is_abandoned() -> bool:
            nonlocal last_wanted
            if self._closing or (job.client_left and len(job.generated) > num_resumed):
                return True
            waiting = self.waiting
            if not job.client_left or any(map(shares_the_prompt, waiting)):
                last_wanted = time.monotonic()
                return False
            return bool(waiting) and time.monotonic() - last_wanted > GRACE_SECONDS

        return is_abandoned

    def _record(self, job: Job, step: Step) -> None:
        if step.generation_tokens > len(job.generated):  # a resumed token was recorded in the first attempt
            job.generated.append((step.token, format_logprobs(step, job.api_request.top_logprobs, self.tokenizer)))

    def _send_step(self, job: Job, step: Step) -> None:
        """Sends a token to the client, and after it the end of the reply if that is the last token it wants."""
        max_tool_calls = job.api_request.max_tool_calls
        starts_forbidden_call = max_tool_calls == 0 and bool(step.tool_call_parts)
        sent = replace(step, logprobs=None, tool_call_parts=() if starts_forbidden_call else step.tool_call_parts)
        job.send(TokenEvent(sent, job.generated[step.generation_tokens - 1][1]))
        if step.finish_reason or starts_forbidden_call or (max_tool_calls == 1 and step.tool_calls):
            message = "Request %d: generated %d tokens at %.2f tok/s. The prompt was computed at %.2f tok/s."
            log.info(message, job.number, step.generation_tokens, step.generation_tps, step.prompt_tps)
            job.is_done = True
            job.send(None)

    def _send_error(self, job: Job, error: BaseException) -> None:
        log.error("Request %d failed: %s", job.number, error, exc_info=not isinstance(error, Error))
        with suppress(RuntimeError):  # the event loop has ended
            job.send(ApiError.from_exception(error.with_traceback(None)))

    def _keep_for_a_retry(self, job: Job) -> None:
        """Remembers the tokens of an abandoned reply, so that a client with a short timeout gains by retrying."""
        why = "the server is stopping" if self._closing else "its client left"
        log.info("Request %d: stopped because %s, after %d tokens.", job.number, why, len(job.generated))
        if job.generated and not job.api_request.stream:
            replies = [*self._unfinished.items(), (job.digest, job.generated)]
            self._unfinished = dict(replies[-_MAX_UNFINISHED_REPLIES:])

    def _log_prompt(self, job: Job, prompt: Prompt) -> None:
        """Logs how much of a prompt is cached, and where it first differs from the most similar earlier one."""
        key = prompt.cache_key()
        prefix_cache = self.model.prefix_cache
        earlier_keys = [entry.key for entry in prefix_cache.entries]
        if self._states:
            earlier_keys += self._states.cache_keys()
        matches = [(common_prefix_length(key, earlier), len(earlier)) for earlier in earlier_keys]
        common = max((length for length, _ in matches), default=0)
        message = f"Request {job.number}: {len(key):,} prompt tokens, {prefix_cache.match_length(key):,} cached."
        if 0 < common < len(key) and (common, common) not in matches:  # neither one simply continues the other
            message += f" It differs from the most similar earlier prompt at token {common:,}."
        log.info("%s", message)
        if self._log_prompts:
            seen, new = self.tokenizer.decode(prompt.ids[:common]), self.tokenizer.decode(prompt.ids[common:])
            log.info("Request %d: seen before: %r; new: %r", job.number, seen, new)
