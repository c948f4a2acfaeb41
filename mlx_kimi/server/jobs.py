"""An HTTP request as the model's thread sees it: a `Job`, with a `Choice` for each of its replies."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from mlx_kimi.engine.outputs import TokenLogprobs
from mlx_kimi.engine.request import Request
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.events import Token
from mlx_kimi.server.requests import ApiRequest
from mlx_kimi.text.prompt import common_prefix_length

Generated = list[tuple[int, TokenLogprobs | None]]  # a reply's tokens, with their log-probabilities
Message = Token | ApiError | None  # from the model's thread to a client's task. None ends the replies


@dataclass(eq=False)
class Job:
    """One HTTP request, from the time that it is queued until its replies end."""

    api_request: ApiRequest
    digest: bytes  # a hash of the request's path and body, by which a retry is recognized
    send: Callable[[Message], object]  # called from the model's thread
    client_left: bool = False
    number: int = field(default_factory=count(1).__next__)  # for the log
    last_wanted: float = field(default_factory=time.monotonic)  # by its client, or by a request with the same prompt

    def __post_init__(self) -> None:
        self.choices = [Choice(self, i, request) for i, request in enumerate(self.api_request.choices)]

    @property
    def has_started(self) -> bool:
        return self.choices[0].has_started


@dataclass(eq=False)
class Choice:
    """One reply of a job."""

    job: Job
    index: int
    request: Request
    generated: Generated = field(default_factory=list)
    has_started: bool = False
    has_computed_prompt: bool = False
    is_done: bool = False

    @cached_property
    def cache_key(self) -> list[int]:
        return self.request.cache_key()

    def shared_length(self, other: "Choice") -> int:
        """Returns how many of this prompt's first tokens the other has too, or 0 if that is no more than half."""
        length = common_prefix_length(self.cache_key, other.cache_key)
        return length if 2 * length > len(self.cache_key) else 0
