"""The user's choices that bear on memory, parsed and checked."""

from dataclasses import dataclass
from typing import Literal

from mlx_kimi.errors import InputError
from mlx_kimi.units import parse_size, parse_tokens

TRUNK_BITS = (8, 6, 5, 4)
Size = str | int


@dataclass(frozen=True)
class Options:
    budget: int | None = None
    context: int | None = None
    expert_cache: int | Literal["min"] | None = None
    trunk_bits: int | Literal["auto", "stored"] = "auto"

    @classmethod
    def parse(cls, budget: Size | None, context: Size | None, expert_cache: Size | None, trunk_bits: Size) -> "Options":
        cache: int | Literal["min"] | None = None
        if expert_cache is not None:
            cache = "min" if expert_cache == "min" else parse_size(expert_cache, "expert_cache")
        return cls(
            None if budget is None else parse_size(budget, "budget"),
            None if context is None else parse_tokens(context, "context"),
            cache,
            _trunk_bits(trunk_bits),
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
