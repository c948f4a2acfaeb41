"""`Plan`: how a model's memory is divided on a machine, and how fast the model is forecast to run there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlx_kimi.configs.vision import MERGE
from mlx_kimi.memplan import report
from mlx_kimi.memplan.budget import divide
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.forecast import Forecast, forecast, forecast_prompt
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import Options
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.memplan.speeds import machine_speeds


@dataclass(frozen=True, repr=False)
class Plan(Sizes):
    """How a model's memory is divided on a machine, with a forecast of its speed.

    `print(plan)` shows the full report. `fits` says whether the model fits in the budget, `lines` has the memory by
    part, and `forecast` has the speeds.
    """

    @classmethod
    def make(cls, footprint: ModelFootprint, machine: Machine, options: Options) -> "Plan":
        """Divides the budget for a model on a machine. A plan that does not fit is returned too: check `fits`."""
        return cls(**vars(divide(footprint, machine, options)))

    @property
    def demands(self) -> ModelFootprint:
        """Version 0.1's name for `footprint`."""
        return self.footprint

    @cached_property
    def forecast(self) -> Forecast:
        """The forecast speeds and times. If the plan is for this machine, the first use takes a moment to time it."""
        return forecast(self)

    @property
    def hit_rate(self) -> float:
        """The forecast share of a token's experts that are found in the cache, and so need not be read from disk."""
        return self.forecast.hit_rate

    @property
    def decode_tps(self) -> float:
        """The forecast speed of generating a reply, in tokens a second."""
        return self.forecast.decode_tps

    @property
    def prefill_tps(self) -> float:
        """The forecast speed of reading a prompt, in tokens a second."""
        return self.forecast.prefill_tps

    @property
    def prompt_bytes_read(self) -> int:
        """The forecast bytes of experts that are read for a prompt of `prompt_tokens`, which by default is short."""
        return self.forecast.prompt_bytes_read

    def prompt_seconds(self, tokens: int, image_tokens: Sequence[int] = ()) -> float:
        """Forecasts the time to read a prompt. `tokens` is its whole length, and `image_tokens` each image's part."""
        footprint = self.footprint
        speeds = machine_speeds(self)
        if image_tokens:
            footprint.require_vision()
        flops_per_image_token = 2 * MERGE**2 * footprint.vision_weights  # An image token is MERGE² patches.
        vision_flops = sum(
            count * flops_per_image_token + count**2 * footprint.tower.pair_flops for count in image_tokens
        )
        return forecast_prompt(self, speeds, max(1, tokens)).seconds + vision_flops / speeds.flops

    def as_dict(self) -> dict[str, Any]:
        """Returns the sizes, the forecast and the advice, as `mlx_kimi plan --json` prints them."""
        return report.as_dict(self, self.forecast)

    def __str__(self) -> str:
        return report.as_text(self, self.forecast)

    def _repr_html_(self) -> str:
        return report.as_html(self, self.forecast)

    def __repr__(self) -> str:
        return f"<Plan{'' if self.fits else ' that does not fit'}. {self.summary()}>"
