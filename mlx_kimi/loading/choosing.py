"""`models`: the catalogue's builds, each planned for one machine, with a recommendation."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from mlx_kimi.checkpoint.hub.address import Address, downloads_folder
from mlx_kimi.loading import catalogue
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.loading.planning import make_plan
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.launcher import command_line
from mlx_kimi.utils.units import format_seconds, format_size, parse_size

FORMAT_VERSION = 1
READING_SPEED = 5  # tokens a second: about as fast as people read
LONG_PROMPT = 8000  # tokens: a coding agent's first prompt, or a dozen pages
HEADINGS = ("name", "disk", "fits", "tokens a second", "long prompt", "quality")


@dataclass(frozen=True)
class ModelOption:
    """A published build, and what it would do on one machine. The speeds are forecasts, and None if memory is short."""

    name: str  # to give as the model, in any command or function
    repository: str
    build: str | None
    disk_bytes: int
    fits: bool  # in both the memory and the disk
    fits_memory: bool
    fits_disk: bool
    is_downloaded: bool
    decode_tps: float | None
    long_prompt_seconds: float | None
    trunk_bits: int | str
    takes_images: bool
    quality: str


@dataclass(frozen=True, repr=False)
class ModelList:
    """What `models` returns. Print it for a table, or iterate over it for each `ModelOption`."""

    machine: str
    free_disk_bytes: int | None  # None if it is not known
    models: list[ModelOption]  # the largest model first

    def __iter__(self) -> Iterator[ModelOption]:
        return iter(self.models)

    @property
    def recommended(self) -> ModelOption | None:
        """The largest model that is forecast to write as fast as people read, or else the fastest that fits."""
        fitting = [option for option in self if option.fits]
        return max(fitting, key=lambda option: min(option.decode_tps or 0, READING_SPEED), default=None)

    @property
    def command(self) -> str | None:
        """The command that downloads the recommended model and has it reply."""
        best = self.recommended
        return command_line(f'generate --model {best.name} --prompt "What is a river?"') if best else None

    def as_dict(self) -> dict[str, Any]:
        """Returns what `mlx_kimi models --json` prints."""
        name = self.recommended.name if self.recommended else None
        return {"format_version": FORMAT_VERSION, **asdict(self), "recommended": name, "command": self.command}

    def __repr__(self) -> str:
        rows = [HEADINGS, *map(_row, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self._heading(), "", *lines, "", *self._remarks(), f"\n  {self.command or ''}"]).rstrip()

    def _repr_html_(self) -> str:
        html = table(self._heading(), [HEADINGS, *map(_row, self)]) + f"<p>{escape(' '.join(self._remarks()))}</p>"
        if self.recommended:
            html += f'<pre>model, tokenizer = mlx_kimi.load("{self.recommended.name}")</pre>'
        return html

    def _heading(self) -> str:
        return f"Models for {self.machine}"

    def _remarks(self) -> list[str]:
        disk = "Disk space was not checked. Give the free space as --disk-size."
        if self.free_disk_bytes is not None:
            disk = f"This allows for {format_size(self.free_disk_bytes)} of disk. For another drive, give --disk-size."
        advice = "None of these fits. The demo, which is the default model, runs anywhere."
        if best := self.recommended:
            is_fast = (best.decode_tps or 0) >= READING_SPEED
            reason = "the largest that writes as fast as people read" if is_fast else "the fastest that fits"
            advice = f"Recommended: {best.name}, {reason}. This {'runs' if best.is_downloaded else 'downloads'} it:"
        return [
            "Speeds are forecasts: no Mac has run this yet. A token is about three quarters of a word.",
            f"A long prompt is {LONG_PROMPT:,} tokens, and its column has the wait for the first word.",
            "Fewer bits lose more quality. KL measures that loss: it is 0 for the release.",
            disk,
            advice,
        ]


def models(
    *,
    ram: str | int | None = None,
    mac: str | None = None,
    disk_size: str | int | None = None,
    disk_speed: str | float | Sequence[str | float] | None = None,
) -> ModelList:
    """Lists the published builds with what each would do on this machine, or on a Mac, and recommends one.

    `ram`, `mac` and `disk_speed` are as in `plan`. `disk_size` is the space for a model, such as "1TB". For this
    machine it defaults to what is free where downloads go.
    """
    is_this_machine = ram is None and mac is None
    free_bytes = None if disk_size is None else parse_size(disk_size, "disk_size")
    if free_bytes is None and is_this_machine:
        free_bytes = shutil.disk_usage(next(folder for folder in downloads_folder().parents if folder.exists())).free
    options = []
    for build in catalogue.builds():
        plan = make_plan(build.name, LoadOptions(), ram=ram, mac=mac, disk_speed=disk_speed)
        is_downloaded = is_this_machine and Address(build.repository, build.build).is_downloaded
        options.append(_option(build, plan, free_bytes, is_downloaded))
    return ModelList(plan.machine.name, free_bytes, options)


def _option(build: catalogue.PublishedBuild, plan: Plan, free_bytes: int | None, is_downloaded: bool) -> ModelOption:
    fits_disk = is_downloaded or free_bytes is None or plan.disk_bytes <= free_bytes
    return ModelOption(
        name=build.name,
        repository=build.repository,
        build=build.build,
        disk_bytes=plan.disk_bytes,
        fits=plan.fits and fits_disk,
        fits_memory=plan.fits,
        fits_disk=fits_disk,
        is_downloaded=is_downloaded,
        decode_tps=plan.decode_tps if plan.fits else None,
        long_prompt_seconds=plan.prompt_seconds(LONG_PROMPT) if plan.fits else None,
        trunk_bits=plan.trunk_bits or "stored",
        takes_images=build.projector is not None,
        quality=build.quality,
    )


def _row(option: ModelOption) -> tuple[str, ...]:
    disk = format_size(option.disk_bytes)
    if option.decode_tps is None or option.long_prompt_seconds is None:
        return option.name, disk, "no: memory", "", "", option.quality
    fits = "downloaded" if option.is_downloaded else "yes" if option.fits else "no: disk"
    quality = option.quality
    if option.trunk_bits != "stored":
        quality += f"; the rest cut to {option.trunk_bits} bits"
    return option.name, disk, fits, f"{option.decode_tps:.3g}", format_seconds(option.long_prompt_seconds), quality
