"""The expert cache's counters."""

from dataclasses import astuple, dataclass

from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.units import format_size


@dataclass
class Stats:
    """The expert cache's hits and misses since the model was loaded.

    Each expert that a forward pass needs is counted once, as reused, prefetched or missed.
    """

    reused: int = 0  # experts that were already in the cache
    prefetched: int = 0  # experts whose read had been started early, because they were predicted
    missed: int = 0  # experts that were read only once they were needed
    bytes_read: int = 0  # all bytes of experts read from disk, including those of wrong predictions

    @property
    def hit_rate(self) -> float:
        """The fraction of needed experts that were reused. A prefetched expert does not count as a hit."""
        return self.reused / max(1, self.reused + self.prefetched + self.missed)

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, earlier: "Stats") -> "Stats":
        return Stats(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))

    def _repr_html_(self) -> str:
        counts = [(name, f"{getattr(self, name):,}") for name in ("reused", "prefetched", "missed")]
        return table("Experts", [*counts, ("hit rate", f"{self.hit_rate:.0%}"), ("read", format_size(self.bytes_read))])
