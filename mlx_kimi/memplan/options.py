"""The user's choices that bear on memory, parsed and checked."""

import numbers
from dataclasses import dataclass, field
from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_kimi.errors import InputError
from mlx_kimi.utils.units import parse_size, parse_tokens

TRUNK_BITS = (8, 6, 5, 4)
DTYPES = {"auto": mx.float32, "float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
MAX_BATCH = 256
Size = str | int


@dataclass(frozen=True)
class Options:
    budget: int | None = None
    context: int | None = None
    expert_cache: int | Literal["min"] | None = None
    trunk_bits: int | Literal["auto", "stored"] = "auto"
    kv_bits: int | None = None
    vision: bool = False
    drafts: bool = False
    draft_model_bytes: int = 0
    batch: int = 1  # replies that are decoded together
    mirrors: int = 0
    routes: np.ndarray | None = field(default=None, compare=False)  # recorded ones, to forecast hits from

    @classmethod
    def parse(
        cls,
        budget: Size | None,
        context: Size | None,
        expert_cache: Size | None,
        trunk_bits: Size,
        kv_bits: Size | None,
        vision: bool = False,
        draft: object = None,
        draft_model: object = None,
        batch: int = 1,
    ) -> "Options":
        if kv_bits is not None and str(kv_bits) not in ("8", "16", "32"):
            raise InputError(f"kv_bits {kv_bits!r} is unknown. Choose 8, 16 or 32.")
        cache: int | Literal["min"] | None = None
        if expert_cache is not None:
            cache = "min" if expert_cache == "min" else parse_size(expert_cache, "expert_cache")
        return cls(
            None if budget is None else parse_size(budget, "budget"),
            None if context is None else parse_tokens(context, "context"),
            cache,
            _trunk_bits(trunk_bits),
            None if kv_bits is None else int(kv_bits),
            vision,
            drafts=parse_draft(draft, draft_model),
            batch=parse_count(batch, "batch", MAX_BATCH),
        )


def _trunk_bits(value: Size) -> int | Literal["auto", "stored"]:
    if value == "auto":
        return "auto"
    if value == "stored":
        return "stored"
    if str(value) in map(str, TRUNK_BITS):
        return int(value)
    why = "ruins K3's output" if str(value) in ("1", "2", "3") else "is unknown"
    raise InputError(f"trunk_bits {value!r} {why}. Choose from auto, stored, 8, 6, 5 and 4.")


def parse_count(value: object, name: str, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most}, not {value!r}.")
    return int(value)


def parse_draft(draft: object, draft_model: object) -> bool:
    """Whether there is to be drafting."""
    if draft not in (None, "off", "ngram"):
        raise InputError(f"draft {draft!r} is unknown. Choose ngram or off, or give a draft_model.")
    if draft is not None and draft_model is not None:
        raise InputError("Give draft or draft_model, not both.")
    return draft == "ngram" or draft_model is not None


def parse_dtype(dtype: object) -> mx.Dtype:
    name = str(dtype).removeprefix("mlx.core.")
    if name not in DTYPES:
        raise InputError(f"dtype {dtype!r} is unknown. Choose from {', '.join(DTYPES)}.")
    return DTYPES[name]
