"""Parses and formats sizes, speeds, durations and token counts, such as "46GiB" or "128k"."""

import numbers
import re
import warnings
from collections.abc import Callable

from mlx_kimi.errors import InputError

KiB, MiB, GiB = 2**10, 2**20, 2**30
MB, GB = 10**6, 10**9
Progress = Callable[[int, int], None]  # a progress callback, called with (done, total)

_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z/]*)\s*", re.IGNORECASE | re.ASCII)
_THOUSANDS_SEPARATOR = re.compile(r"(?<=[1-9])[,_ ](?=\d{3}(?!\d))|(?<=\d\d)[,_ ](?=\d{3}(?!\d))")
# What a fast drive reads through each kind of port, in GB/s.
_PORT_SPEEDS = {"usb3": 0.94, "usb3.1": 0.94, "usb3.2": 0.94, "usb4": 3.1, "tb3": 2.8, "tb4": 2.8, "tb5": 6.0}
_MAX_DRIVE_SPEED = 15 * GB
_BINARY = {prefix + tail: 1024 ** (i + 1) for i, prefix in enumerate("kmgt") for tail in ("", "i", "ib")}
_DECIMAL = {prefix + "b": 1000 ** (i + 1) for i, prefix in enumerate("kmgt")}
_BYTES = {"b": 1, **_BINARY, **_DECIMAL}


def _scaled(value: object, units: dict[str, int]) -> float | None:
    """Returns the number in `value` times the factor of its unit, or None if `value` cannot be parsed."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value) * units[""] if abs(value) < 2**64 else None  # type: ignore[operator]
    match = _QUANTITY.fullmatch(_THOUSANDS_SEPARATOR.sub("", value)) if isinstance(value, str) else None
    if not match or match[2].lower() not in units:
        return None
    return float(match[1]) * units[match[2].lower()]


def parse_size(value: str | float, name: str) -> int:
    """Parses a size into bytes. `name` is the option's name, for the error message.

    GB is 10⁹ bytes, GiB and a bare G are 2³⁰, and a bare number is bytes.
    """
    size = _scaled(value, {"": 1, **_BYTES})
    if size is None or not 4 * KiB <= size <= 2**50:  # A tiny size such as "46" means a forgotten unit.
        raise InputError(f"{name} {value!r} is not a usable size. Give it with a unit, such as 46GiB or 500MB.")
    return int(size)


def parse_ram(value: str | float) -> int:
    """Parses a Mac's memory size into bytes. GB means GiB here, because a Mac sold as "64 GB" has 64 GiB.

    A small bare number is GiB too.
    """
    size = _scaled(value, {"": 1, **_BYTES, "gb": GiB, "tb": 1024 * GiB})
    if size is not None and size <= 4096:
        size = _scaled(value, {"": GiB})
    if size is None or not GiB <= size <= 2**44:
        raise InputError(f"ram {value!r} is not a Mac's memory. Give it with a unit, such as 64GB.")
    return int(size)


def parse_speed(value: str | float) -> float:
    """Parses a drive's read speed into bytes per second. A bare number is GB/s, and a port's name is what is usual."""
    text = str(value)
    if port_speed := _PORT_SPEEDS.get(re.sub(r"[\s_-]", "", text.lower()).replace("thunderbolt", "tb")):
        return port_speed * GB
    units = {unit + tail: scale for unit, scale in _BYTES.items() for tail in ("", "/s")}
    speed = _scaled(value, {**units, "": GB})
    way_out = "Give what the drive reads in bytes, such as 0.94 or 940MB/s, or its port, such as USB4."
    if re.search(r"[GM]b/s|(?i:[gm](bps|bit))", text):
        raise InputError(f"disk_speed {value!r} is in bits. {way_out}")
    if speed and re.search(r"[gm]b/s", text):
        if speed > _MAX_DRIVE_SPEED:
            raise InputError(f"disk_speed {value!r} is ambiguous: it may be bits, as ports are rated. {way_out}")
        warnings.warn(f"disk_speed {value!r} is read as bytes a second, not bits.", stacklevel=2)
    if speed is None or not MB <= speed <= 200 * GB:
        raise InputError(
            f"disk_speed {value!r} is not a drive's speed. Give GB/s, such as 12.8; a unit, as in 940MB/s; or a port: "
            "USB3, USB4, or Thunderbolt 3, 4 or 5."
        )
    return speed


def parse_tokens(value: str | int, name: str) -> int:
    """Parses a token count, where 128k is 131,072 and 1M is 1,048,576. `name` is for the error message."""
    count = _scaled(value, {"": 1, "k": KiB, "m": MiB})
    if count is None or not 1 <= count <= GiB or count != int(count):
        raise InputError(f"{name} {value!r} is not a usable number of tokens. Write it like 4096, 128k or 1M.")
    return int(count)


def format_size(size: float) -> str:
    """Formats a number of bytes in decimal units, such as "1.56 TB"."""
    for unit, scale in (("TB", 1000 * GB), ("GB", GB), ("MB", MB)):
        if size >= scale:
            return f"{size / scale:.{2 if size < 10 * scale else 1}f} {unit}"
    return f"{size / 1000:.1f} kB"


def format_seconds(seconds: float) -> str:
    """Formats a duration in seconds, minutes or hours, whichever suits its length."""
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def round_up(value: int, step: int) -> int:
    """Rounds `value` up to a multiple of `step`."""
    return ceil_div(value, step) * step


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor
