"""The machine that a plan is for: this one, probed, or a Mac that is only described."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import psutil

from mlx_kimi.errors import InputError
from mlx_kimi.kernels import native
from mlx_kimi.memplan import claims
from mlx_kimi.utils import macos, memory
from mlx_kimi.utils.units import GB, GiB, MiB, format_size, parse_ram

# Of RAM. WASTE measured full speed with 46 of 64 GiB, and an eighth of it with 52.
SAFE_SHARE = 0.72
DEFAULT_CHIP = "M5 Pro"
_MAC_PROCESS = 150 * MiB  # Python, NumPy and MLX, by estimate
_SAMPLERS = 48 * MiB  # mlx-lm, which is imported at the first use of a sampling filter
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Chip(NamedTuple):
    """Round figures for its largest GPU, and for the Macs that it usually comes in."""

    memory: float  # GB/s
    arithmetic: float  # TFLOP/s in float32
    disk: float  # GB/s
    ram: int  # GiB


CHIPS = {
    "M1": Chip(68, 2.6, 2.8, 16),
    "M1 Pro": Chip(200, 5, 5.5, 32),
    "M1 Max": Chip(400, 10, 6.6, 64),
    "M1 Ultra": Chip(800, 21, 6.6, 128),
    "M2": Chip(100, 3.6, 2.8, 24),
    "M2 Pro": Chip(200, 7, 5.5, 32),
    "M2 Max": Chip(400, 14, 6.6, 96),
    "M2 Ultra": Chip(800, 27, 6.6, 192),
    "M3": Chip(100, 3.6, 2.8, 24),
    "M3 Pro": Chip(150, 6, 5.5, 36),
    "M3 Max": Chip(400, 14, 6.6, 128),
    "M3 Ultra": Chip(819, 28, 6.6, 512),
    "M4": Chip(120, 4, 2.8, 32),
    "M4 Pro": Chip(273, 8, 5.5, 64),
    "M4 Max": Chip(546, 16, 6.6, 128),
    "M5": Chip(153, 4, 6, 32),
    "M5 Pro": Chip(307, 8, 12.8, 64),
    "M5 Max": Chip(614, 16, 13.7, 128),
    "M5 Ultra": Chip(1228, 32, 13.7, 256),
}
# Chips with fewer GPU cores and memory channels, by the GiB that only they are sold with: GB/s and TFLOP/s.
BINNED = {
    ("M3 Max", 36): (300, 10.5),
    ("M3 Max", 96): (300, 10.5),
    ("M4 Max", 36): (410, 13),
    ("M5 Max", 36): (460, 13),
}


@dataclass(frozen=True)
class Machine:
    name: str
    ram: int
    safe_budget: int  # for the whole process
    held: int  # by the process, beside the model
    backend: str
    chip: Chip | None = None  # None for this machine, whose speeds are measured
    disk_speed: float | None = None  # bytes a second; None to measure it
    others: tuple[claims.Claim, ...] = ()  # models that are loaded here already
    mirror_speeds: tuple[float, ...] = ()

    @classmethod
    def probe(cls, backend: str, disk_speed: float | None = None) -> "Machine":
        system, held, others = psutil.virtual_memory(), memory.held(), claims.current()
        statistics = macos.vm_statistics()
        available = statistics.available_bytes if statistics else system.available
        limits = [(system.total, available), *_container_limits()]
        ram, free = (min(sizes) for sizes in zip(*limits, strict=True))
        ceiling = min(SAFE_SHARE * ram, int(mx.device_info().get("max_recommended_working_set_size", ram)))
        elsewhere = sum(claim.size for claim in others if claim.pid != psutil.Process().pid)
        untouched = claims.untouched(others)
        own_untouched = claims.untouched([claim for claim in others if claim.pid == psutil.Process().pid])
        safe = min(ceiling - elsewhere - own_untouched, held + 0.9 * free - untouched)
        held += 0 if "mlx_lm" in sys.modules else _SAMPLERS
        return cls(f"this machine, {processor_name()}", ram, max(0, int(safe)), held, backend, None, disk_speed, others)

    @classmethod
    def mac(cls, name: str | None, ram: str | int | None, disk_speed: float | None) -> "Machine":
        """An idle Mac. `name` is its chip, which its memory may follow: "M4 Max", "m4-max 64GB"."""
        match = re.fullmatch(
            r"\s*(?:apple)?[\s_-]*(m\d)[\s_-]*(pro|max|ultra)?[\s,_-]*(.*)", str(name or DEFAULT_CHIP), re.I
        )
        title = f"{match[1]} {match[2] or ''}".strip().title() if match else ""
        if not match or title not in CHIPS:
            raise InputError(f"The Mac {name!r} is unknown. Name its chip: {', '.join(CHIPS)}.")
        chip, given = CHIPS[title], match[3] or None if ram is None else ram
        size = chip.ram * GiB if given is None else parse_ram(given)
        if binned := BINNED.get((title, size // GiB)):
            chip = chip._replace(memory=binned[0], arithmetic=binned[1])
        working_set = size * 2 // 3 if size <= 36 * GiB else size * 3 // 4  # Metal's
        label = f"an idle Mac with {size / GiB:g} GiB and an {title}{'' if name else ' (the default chip)'}"
        safe = min(int(SAFE_SHARE * size), working_set)
        return cls(label, size, safe, _MAC_PROCESS + _SAMPLERS, "metal", chip, disk_speed or chip.disk * GB)

    def holders(self) -> str:
        """A sentence about the other models here, if there are any."""
        own = " That is this process: call close() on that model first." * any(
            c.pid == os.getpid() for c in self.others
        )
        return "".join(f" Process {c.pid} holds {format_size(c.size)} for {c.model}." for c in self.others) + own


def processor_name() -> str:
    name = str(mx.device_info().get("device_name", "unknown"))
    if mx.metal.is_available():
        return name
    return f"{name} ({psutil.cpu_count()} cores{''.join(f', {variant}' for variant in native.variants()[:1])})"


def _container_limits() -> list[tuple[int, int]]:
    """(limit, free) for each control group that this process is in or under, in version 2 or 1."""
    limits, lines = [], []
    with suppress(OSError):
        lines = _OWN_CGROUPS.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if controllers else ("memory.max", "memory.current")
        for level in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controllers / level.relative_to("/")
            with suppress(OSError, ValueError):  # no such level here, or the limit is "max"
                limit, used = (int((folder / name).read_text()) for name in names)
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                prefix = "total_" if controllers else ""
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                limits.append((limit, limit - used + cached))
    return limits
