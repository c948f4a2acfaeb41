"""`Request`: everything that the engine needs to generate one reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_kimi.engine.constraint import Grammar
from mlx_kimi.engine.prefix_cache.cache import Store
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.utils.routing_options import EXACT, Routing
from mlx_kimi.utils.units import Progress

_ABOVE_TOKEN_IDS = 32  # the first bit of a cache key's item that no token id has


@dataclass(frozen=True)
class Request:
    """A tokenized prompt with its options. `api/requests.py` makes one from what a user gives."""

    prompt: Prompt
    sampling: SamplingParams = field(default_factory=SamplingParams)
    drafts: DraftParams = field(default_factory=DraftParams)
    # The chat template's options, which decide how the reply is parsed. None means that the prompt is raw text.
    chat_options: Mapping[str, Any] | None = None
    grammar: Grammar | None = None  # which the reply must follow
    max_tool_calls: int | None = None  # 1 ends the reply with its first tool call, and 0 ends it before that call
    # The first tokens of a reply that was cut short. They become the first steps, without being sampled again.
    resumed_tokens: Sequence[int] = ()
    # Whether it shares no forward pass. Sharing changes rounding, and so could change a reply that must be repeatable.
    runs_alone: bool = False
    store: Store | None = None  # where on disk the sequence's state is restored from, and saved to
    on_progress: Progress | None = None  # called with the prompt tokens computed so far, and the number to compute
    routing: Routing = EXACT  # the request's own, or else the load's

    def cache_key(self) -> list[int]:
        """The prompt's key in the prefix cache. Its first item has any `experts_per_token`, so no other matches it."""
        first, *rest = self.prompt.cache_key()
        return [first ^ (self.routing.experts_per_token or 0) << _ABOVE_TOKEN_IDS, *rest]

    def cache_key_of(self, token: int) -> int:
        """A sampled token's item in that key. If it is decoded with cached experts preferred, no prompt matches it."""
        return token | bool(self.routing.prefer_cached) << _ABOVE_TOKEN_IDS
