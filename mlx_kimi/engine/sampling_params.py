"""`SamplingParams`: how a request's tokens are chosen, and when its reply ends.

To add an option, declare it here, use it in `sampler.py` or `generation.py`, and add it to `stream_generate`'s
signature. If it has a flag, the commands, batch files and the server then accept it under its name. This module stays
light, since `--help` imports it.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mlx_kimi.errors import InputError
from mlx_kimi.utils.options import Flag, number, option
from mlx_kimi.utils.routing_options import Routing

if TYPE_CHECKING:
    import mlx.core as mx

# These are mlx-lm's conventions. A custom sampler gets log-probabilities [1, vocabulary] and returns a token.
CustomSampler = Callable[["mx.array"], "mx.array"]
# A logits processor gets all the tokens so far and logits [1, vocabulary], and returns new logits.
LogitsProcessor = Callable[["mx.array", "mx.array"], "mx.array"]

_count = number(0, whole=True)
_bias = number(-math.inf, 1e30)


def _max_tokens(value: Any, name: str) -> int | None:
    return None if value == -1 else _count(value, name)  # -1 is mlx-lm's "no limit"


def _stop_strings(value: Any, name: str) -> tuple[str, ...]:
    if value is None:
        return ()
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"{name} must be a non-empty string or a list of them, not {value!r}.")
    return stops


def _logit_bias(value: Any, name: str) -> dict[int, float] | None:
    """Takes a mapping or its JSON text. JSON's keys are strings, so a token id may be one."""
    try:
        pairs = (json.loads(value) if isinstance(value, str) else value).items()
        return {_count(int(str(token)), name): float(_bias(bias, name)) for token, bias in pairs} or None
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f'{name} must map token ids to numbers, such as {{"42": -100}}.', option=name) from error


def _penalty(low: float, description: str) -> Any:
    return option(None, number(low, 100), Flag(description, float))


def _context_size(penalty: str) -> Any:
    description = f"How many of the last tokens the {penalty} penalty looks at. 0 means all.  [default: 20]"
    return option(20, _count, Flag(description, int))


def _logits_processors(value: Any, name: str) -> tuple[LogitsProcessor, ...]:
    if not isinstance(value, list | tuple | None) or not all(map(callable, value or ())):
        raise InputError(f"{name} must be a list of functions of (tokens, logits).")
    return tuple(value or ())


@dataclass(frozen=True)
class SamplingParams(Routing):
    """One request's sampling options. The docstring of `stream_generate` describes each for Python users."""

    max_tokens: int | None = option(
        None, _max_tokens, Flag("The most tokens to generate.  [default: until the reply ends]", int, short="-m")
    )
    max_thinking_tokens: int | None = option(
        None, _count, Flag("End the model's reasoning after this many tokens, and have it answer.", int)
    )
    temp: float = option(
        0.0, number(0), Flag("Sampling temperature. 0 always takes the likeliest token.  [default: 0]", float)
    )
    top_p: float = option(
        1.0, number(0, 1), Flag("Sample only from the likeliest tokens whose probabilities add up to this.", float)
    )
    top_k: int = option(0, _count, Flag("Sample only from this many of the likeliest tokens.", int))
    min_p: float = option(
        0.0, number(0, 1), Flag("Never sample a token that is less than this share as likely as the best.", float)
    )
    seed: int | None = option(
        None, number(0, 2**63, whole=True), Flag("The random seed, which makes a sampled reply repeatable.", int)
    )
    stop: Sequence[str] = option(
        (), _stop_strings, Flag("End the answer before this text. Repeat it for several.", multiple=True)
    )
    repetition_penalty: float | None = _penalty(0, "Make recent tokens less likely by this factor, such as 1.1.")
    repetition_context_size: int = _context_size("repetition")
    presence_penalty: float | None = _penalty(-100, "Subtract this from the logit of each recent token.")
    presence_context_size: int = _context_size("presence")
    frequency_penalty: float | None = _penalty(-100, "Subtract this from a token's logit for each recent use of it.")
    frequency_context_size: int = _context_size("frequency")
    logit_bias: Mapping[int, float] | None = option(
        None, _logit_bias, Flag('Add to the logits of these token ids, such as {"42": -100}.', metavar="JSON")
    )
    logprobs: bool = False  # whether each step carries the log-probabilities of the whole vocabulary
    prompt_logprobs: int | None = option(None, _count)  # the alternatives to give for each of the prompt's tokens
    top_logprobs: int | None = option(None, _count)  # the same for each generated token
    sampler: CustomSampler | None = None
    logits_processors: Sequence[LogitsProcessor] = option((), _logits_processors)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler is not None and (self.temp or self.needs_temperature or not callable(self.sampler)):
            raise InputError(
                "sampler must be a function, and replaces temp, top_p, top_k, min_p and seed. Leave those out."
            )

    @property
    def needs_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs is not None

    @property
    def needs_temperature(self) -> bool:
        """Whether a seed or a filter is set, neither of which means anything to a greedy reply."""
        return (self.top_p, self.top_k, self.min_p, self.seed) != (1, 0, 0, None)
