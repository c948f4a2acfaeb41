"""`Request`: everything that the engine needs to generate one reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_kimi.engine.constraint import Grammar
from mlx_kimi.engine.prefix_cache.cache import Store
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.utils.units import Progress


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
