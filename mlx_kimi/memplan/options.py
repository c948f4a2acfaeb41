"""The options that decide how memory is divided. This module stays light, since `--help` imports it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from mlx_kimi.errors import InputError
from mlx_kimi.utils.options import Flag, number, one_of, option
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import parse_size, parse_tokens

if TYPE_CHECKING:
    import numpy as np

TRUNK_BITS = (8, 6, 5, 4)
MIN_CONTEXT, MAX_CONTEXT = 4096, 262144  # the range of the context, in tokens, when the user does not set it
MAX_BATCH = 256
MAX_DRAFT_TOKENS = 15


def _expert_cache(value: Any, name: str) -> int | str:
    return "min" if str(value).lower() == "min" else parse_size(value, name)


def _trunk_bits(value: Any, name: str) -> object:
    if str(value) in ("1", "2", "3"):
        raise InputError(f"{name} {value!r} ruins K3's output. Choose from auto, stored, 8, 6, 5 and 4.")
    return one_of("auto", "stored", *TRUNK_BITS)(value, name)


def _batch(value: Any, name: str) -> object:
    if str(value).lower() == "auto":
        return "auto"
    return number(1, MAX_BATCH, whole=True)(int(value) if isinstance(value, str) and value.isdecimal() else value, name)


def uses_drafts(draft: object, draft_model: object) -> bool:
    """Validates the two options that choose a drafter. Returns whether they turn speculative decoding on."""
    if draft not in (None, "off", "ngram"):
        raise InputError(f"draft {draft!r} is unknown. Choose ngram or off, or give a draft_model.")
    if draft is not None and draft_model is not None:
        raise InputError("Give draft or draft_model, not both.")
    return draft == "ngram" or draft_model is not None


@dataclass(frozen=True)
class MemoryOptions(Routing):
    """The part of `LoadOptions` that the planner reads."""

    budget: int | None = option(
        None,
        parse_size,
        Flag("The most memory that the whole process may use, such as 46GiB.  [default: what is safe]", metavar="SIZE"),
    )
    context: int | None = option(
        None,
        parse_tokens,
        Flag(
            "The most tokens of prompt and reply together, such as 64k.  [default: 32k or more, if memory allows]",
            metavar="TOKENS",
        ),
    )
    expert_cache: int | Literal["min"] | None = option(
        None,
        _expert_cache,
        Flag(
            "Memory for keeping experts that were read from disk. min holds one token's experts for one layer.  "
            "[default: what the budget leaves]",
            metavar="SIZE|min",
        ),
    )
    trunk_bits: int | Literal["auto", "stored"] = option(
        "auto",
        _trunk_bits,
        Flag(
            "Quantize the trunk (all weights but the routed experts) to this many bits as it loads. "
            "auto does so only if it does not fit well as stored.  [default: auto]",
            metavar="auto|stored|8|6|5|4",
        ),
    )
    kv_bits: int | None = option(
        None,
        one_of(8, 16, 32),
        Flag("Bits for each value in a Kimi model's KV cache.  [default: as many as --dtype has]", metavar="8|16|32"),
    )
    vision: bool = option(
        False,
        flag=Flag("Reserve memory for images from the start, so that the first one does not shrink a cache.", bool),
    )
    batch: int | Literal["auto"] = option(
        1,
        _batch,
        Flag(
            "Reserve memory for generating this many replies at once. auto, as in the server, reserves what costs the "
            "expert cache little.  [default: 1]",
            metavar="N|auto",
        ),
    )


@dataclass(frozen=True)
class Options(MemoryOptions):
    """Everything that a plan is asked to make room for: the user's memory options, and what follows from the rest."""

    drafts: bool = False  # whether speculative decoding is on
    draft_model_bytes: int = 0
    mirrors: int = 0  # the number of mirror drives, each of which needs read buffers
    is_server: bool = False  # whether requests arrive at any time, and need memory until they end
    prompt_tokens: int | None = None  # the length of the prompt to forecast the wait for
    routes: "np.ndarray | None" = field(default=None, compare=False)  # recorded routing, to forecast the hit rate from

    @classmethod
    def parse(
        cls,
        budget: Any,
        context: Any,
        expert_cache: Any,
        trunk_bits: Any,
        kv_bits: Any,
        vision: bool = False,
        draft: object = None,
        draft_model: object = None,
        batch: int = 1,
    ) -> "Options":
        """Makes options from `load`'s arguments of these names. Kept for programs written against version 0.1."""
        return cls(budget, context, expert_cache, trunk_bits, kv_bits, vision, batch, uses_drafts(draft, draft_model))
