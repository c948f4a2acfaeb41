"""`Routing`: the two options that trade accuracy for speed by reading fewer experts. `--help` imports this module."""

from dataclasses import dataclass

from mlx_kimi.errors import InputError
from mlx_kimi.utils.options import Flag, OptionSet, number, option


@dataclass(frozen=True, kw_only=True)
class Routing(OptionSet):
    """Options of both a load and a request. None means exact routing for a load, and the load's value for a request."""

    experts_per_token: int | None = option(
        None,
        number(1, whole=True),
        Flag(
            "Use only each token's best K experts in a layer. This is faster and less accurate.  [default: all]",
            int,
            "K",
        ),
    )
    prefer_cached: float | None = option(
        None,
        number(0, 1),
        Flag(
            "While writing a reply, use a cached expert in place of one on disk if its score is within this share of "
            "that one's, from 0 to 1. This is faster and less accurate.  [default: 0]",
            float,
            "R",
        ),
    )

    @property
    def is_lossy(self) -> bool:
        return bool(self.experts_per_token or self.prefer_cached)

    def resolved(self, top_k: int, defaults: "Routing | None" = None) -> "Routing":
        """Returns the routing for a model that chooses `top_k` experts, with None for whatever changes nothing."""
        defaults = defaults or Routing()
        count = self.experts_per_token or defaults.experts_per_token or top_k
        share = defaults.prefer_cached if self.prefer_cached is None else self.prefer_cached
        fewest = top_k // 4 + 1  # With 4 of its 16 experts, K3 stops following the prompt.
        if not fewest <= count <= top_k:
            problem = "is more than the model uses" if count > top_k else "ruins the output"
            raise InputError(
                f"experts_per_token {count} {problem}. Choose from {fewest} to {top_k}.", option="experts_per_token"
            )
        return Routing(experts_per_token=count if count < top_k else None, prefer_cached=share or None)

    def as_flags(self) -> str:
        """Returns the flags that ask for this routing, which are none if it is exact."""
        given = ((name.replace("_", "-"), getattr(self, name)) for name in Routing.names())
        return " ".join(f"--{name} {value:g}" for name, value in given if value)


EXACT = Routing()
