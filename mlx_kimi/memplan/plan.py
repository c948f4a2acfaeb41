"""The plan as users see it: its sizes, and the speeds that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlx_kimi.configs.vision import MERGE
from mlx_kimi.memplan import report
from mlx_kimi.memplan.budget import divide
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.forecast import Forecast, forecast, prompt_seconds
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import Options
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.memplan.speeds import speeds


@dataclass(frozen=True, repr=False)
class Plan(Sizes):
    """`print` gives the report, and `as_dict` what `--json` prints."""

    @classmethod
    def make(cls, footprint: ModelFootprint, machine: Machine, options: Options) -> "Plan":
        return cls(**vars(divide(footprint, machine, options)))

    @property
    def demands(self) -> ModelFootprint:
        """Version 0.1's name for `footprint`."""
        return self.footprint

    @cached_property
    def forecast(self) -> Forecast:
        """For this machine, the first use takes a moment to measure it."""
        return forecast(self)

    @property
    def hit_rate(self) -> float:
        return self.forecast.hit_rate

    @property
    def decode_tps(self) -> float:
        return self.forecast.decode_tps

    @property
    def prefill_tps(self) -> float:
        return self.forecast.prefill_tps

    def prompt_seconds(self, tokens: int, image_tokens: Sequence[int] = ()) -> float:
        """A forecast, for a prompt that includes images of these sizes."""
        speed, footprint = speeds(self), self.footprint
        if image_tokens:
            footprint.require_vision()
        tower = sum(
            2 * MERGE**2 * n * footprint.vision_weights + n * n * footprint.tower.pair_flops for n in image_tokens
        )
        return prompt_seconds(self, speed, max(1, tokens)) + tower / speed.flops

    def as_dict(self) -> dict[str, Any]:
        return report.as_dict(self, self.forecast)

    def __str__(self) -> str:
        return report.as_text(self, self.forecast)

    def _repr_html_(self) -> str:
        return report.as_html(self, self.forecast)

    def __repr__(self) -> str:
        return f"<Plan{'' if self.fits else ' that does not fit'}. {self.summary()}>"
