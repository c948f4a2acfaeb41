"""The machine that a plan is for: either this one, which is probed, or a Mac described by its chip and memory."""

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

# The share of RAM that a default budget may take. On a Mac with 64 GiB, the WASTE engine measured full speed with a
# budget of 46 GiB, and an eighth of that speed with 52 GiB.
SAFE_SHARE = 0.72
DEFAULT_CHIP = "M5 Pro"
CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS_FILE = Path("/proc/self/cgroup")  # lists the control groups that this process belongs to
# What else a Mac's description may have: the product, its screen, year and cores, and punctuation.
_OTHER_WORDS = re.compile(
    r"""\b(\d+(\.\d)?[ -]?(inch|in\b|"|”|cores?)|\d+ ?[gt]b (ssd|storage)|1[3-6](?= +(?!g))|20\d\d)"""
    r"|\b(apple|i?mac(book)?|air|pro|mini|studio|chip|with|and|of|[cg]pu|ram|unified|memory|ssd)\b|[-,;/()]",
    re.IGNORECASE,
)
_MAC_PROCESS_BYTES = 150 * MiB  # an estimate of what Python, NumPy and MLX take on a Mac
_MLX_LM_BYTES = 48 * MiB  # what importing mlx-lm takes, which happens at the first use of a sampling filter


class Chip(NamedTuple):
    """Round figures for an Apple chip with its largest GPU, and for the Macs that it usually comes in."""

    memory: float  # memory bandwidth, in GB/s
    arithmetic: float  # the GPU's float32 speed, in TFLOP/s
    disk: float  # the internal drive's read speed, in GB/s
    ram: int  # the memory to assume if none is given, in GiB
    port: float = 3.1  # the most that an external drive can read, in GB/s: this over Thunderbolt 4, and 7.1 over 5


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
    "M3 Ultra": Chip(819, 28, 6.6, 512, 7.1),
    "M4": Chip(120, 4, 2.8, 32),
    "M4 Pro": Chip(273, 8, 5.5, 64, 7.1),
    "M4 Max": Chip(546, 16, 6.6, 128, 7.1),
    "M5": Chip(153, 4, 6, 32),
    "M5 Pro": Chip(307, 8, 12.8, 64, 7.1),
    "M5 Max": Chip(614, 16, 13.7, 128, 7.1),
    "M5 Ultra": Chip(1228, 32, 13.7, 256, 7.1),
}
# Binned chips have fewer GPU cores and memory channels. They are recognised by a memory size that only they are sold
# with. This maps (chip, GiB of memory) to (GB/s of memory bandwidth, TFLOP/s).
BINNED = {
    ("M3 Max", 36): (300, 10.5),
    ("M3 Max", 96): (300, 10.5),
    ("M4 Max", 36): (410, 13),
    ("M5 Max", 36): (460, 13),
}


@dataclass(frozen=True)
class Machine:
    """The memory and hardware that a plan can count on. Make one with `probe` or `mac`. Sizes are in bytes."""

    name: str  # a description for reports, such as "an idle Mac with 64 GiB and an M4 Max"
    ram: int
    safe_budget: int  # the most that the whole process can use without the risk of paging
    held: int  # the memory that the process takes apart from the model
    backend: str  # the kernels' back end: "metal", "cpu" or "ops"
    chip: Chip | None = None  # the figures of a described Mac. None for this machine, whose speeds are measured.
    disk_speed: float | None = None  # the read speed of the model's drive, in bytes a second. None to measure it.
    others: tuple[claims.Claim, ...] = ()  # the memory claims of the models that are loaded here already
    mirror_speeds: tuple[float, ...] = ()  # the read speed of each further drive that has a copy of the experts

    @classmethod
    def probe(cls, backend: str, disk_speed: float | None = None) -> "Machine":
        """Describes this machine as it is now, allowing for other programs, other models and cgroup limits."""
        system = psutil.virtual_memory()
        held = memory.held()
        others = claims.current()
        mac_statistics = macos.vm_statistics()
        ram = system.total
        free = mac_statistics.available_bytes if mac_statistics else system.available
        for cgroup_limit, cgroup_free in cgroup_limits():
            ram = min(ram, cgroup_limit)
            free = min(free, cgroup_free)

        # The budget must stay under a fixed ceiling, of which other models have taken their part...
        ceiling = min(SAFE_SHARE * ram, int(mx.device_info().get("max_recommended_working_set_size", ram)))
        pid = psutil.Process().pid
        in_other_processes = sum(claim.size for claim in others if claim.pid != pid)
        unfilled_in_this_process = claims.unfilled_bytes([claim for claim in others if claim.pid == pid])
        under_ceiling = ceiling - in_other_processes - unfilled_in_this_process
        # ...and within the memory that is free now, less what other models have yet to fill.
        within_free = held + 0.9 * free - claims.unfilled_bytes(others)
        safe_budget = max(0, int(min(under_ceiling, within_free)))

        if "mlx_lm" not in sys.modules:
            held += _MLX_LM_BYTES
        return cls(f"this machine, {processor_name()}", ram, safe_budget, held, backend, None, disk_speed, others)

    @classmethod
    def mac(cls, name: str | None, ram: str | int | None, disk_speed: float | None) -> "Machine":
        """Describes an idle Mac. `name` has its chip, and perhaps its memory: "M4 Max" or "MacBook Pro M4 Max 64 GB".

        `ram` overrides the memory in `name`. Whatever is not given is taken from what is usual for the chip.
        """
        chip_name, stated_ram = _parse_mac(str(name or DEFAULT_CHIP))
        chip = CHIPS[chip_name]
        ram = stated_ram if ram is None else ram
        ram_bytes = chip.ram * GiB if ram is None else parse_ram(ram)
        if binned := BINNED.get((chip_name, ram_bytes // GiB)):
            chip = chip._replace(memory=binned[0], arithmetic=binned[1])
        metal_working_set = ram_bytes * 2 // 3 if ram_bytes <= 36 * GiB else ram_bytes * 3 // 4
        return cls(
            name=f"an idle Mac with {ram_bytes / GiB:g} GiB and an {chip_name}{'' if name else ' (the default chip)'}",
            ram=ram_bytes,
            safe_budget=min(int(SAFE_SHARE * ram_bytes), metal_working_set),
            held=_MAC_PROCESS_BYTES + _MLX_LM_BYTES,
            backend="metal",
            chip=chip,
            disk_speed=disk_speed or chip.disk * GB,
        )

    def holders(self) -> str:
        """Returns sentences that name the processes holding memory for other models, or "" if there are none.

        Each sentence starts with a space, so that the result can be appended to a message.
        """
        text = "".join(
            f" Process {claim.pid} holds {format_size(claim.size)} for {claim.model}." for claim in self.others
        )
        if any(claim.pid == os.getpid() for claim in self.others):
            text += " That is this process: call close() on that model first."
        return text


def _parse_mac(name: str) -> tuple[str, str | None]:
    """Returns the chip in a Mac's description, and the text of its memory size if it states one."""
    chip = re.search(r"(?<![a-z\d])(m\d)[\s_-]*(pro|max|ultra)?", name, re.IGNORECASE)
    chip_name = f"{chip[1]} {chip[2] or ''}".strip().title() if chip else ""
    if not chip or chip_name not in CHIPS:
        raise InputError(f"The Mac {name!r} is unknown. Name its chip: {', '.join(CHIPS)}.")
    rest = _OTHER_WORDS.sub(" ", name.replace(chip[0], " ", 1).replace("_", " ")).strip()
    sizes = re.findall(r"\d+\s*[a-z]*", rest, re.IGNORECASE)
    if re.sub(r"\d+\s*[a-z]*", "", rest, flags=re.IGNORECASE).strip():
        raise InputError(f'The Mac {name!r} is not understood. Give its chip and its memory, such as "M4 Max 64GB".')
    return chip_name, min(sizes, key=parse_ram, default=None)  # A larger size is its drive's.


def processor_name() -> str:
    """Returns the name of this machine's GPU. For a CPU, it adds the cores and the C kernels' instruction set."""
    name = str(mx.device_info().get("device_name", "unknown"))
    if mx.metal.is_available():
        return name
    details = [f"{psutil.cpu_count()} cores", *native.variants()[:1]]
    return f"{name} ({', '.join(details)})"


def cgroup_limits() -> list[tuple[int, int]]:
    """Returns (limit, free), in bytes, for each Linux control group that limits this process's memory, as Docker's do.

    Both versions of cgroups are read, and a group's parents count too. Cached files count as free.
    """
    lines = []
    with suppress(OSError):
        lines = PROCESS_CGROUPS_FILE.read_text().splitlines()
    limits = []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            limit_file, usage_file, stat_prefix = "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):  # version 1
            limit_file, usage_file, stat_prefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            folder = CGROUP_ROOT / controllers / level.relative_to("/")
            with suppress(OSError, ValueError):  # This level is not visible from here, or its limit is "max".
                limit = int((folder / limit_file).read_text())
                used = int((folder / usage_file).read_text())
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stat.get(f"{stat_prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                limits.append((limit, limit - used + cached))
    return limits
