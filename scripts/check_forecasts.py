"""Prints two Markdown tables of K3 speed forecasts, for the docs.

python scripts/check_forecasts.py

The first puts our forecast beside each speed that another engine has published, for the same setup. The second shows
how the forecast grows with more Macs and more drives.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import mlx_kimi
from mlx_kimi.memplan.forecast import Forecast
from mlx_kimi.utils.units import GB

# Estimated bytes per expert, for encodings that mlx_kimi does not run.
IQ2_XXS = 9.3e6
Q2_K_XL = 11.0e6
TURBOQUANT = 11.0e6


class Published(NamedTuple):
    """A setup on which another engine ran K3, and the results that were published for it."""

    source: str
    chip: str
    ram_gib: int
    drive_gb_per_second: float | None  # None if it was not stated
    experts: str | float  # an encoding's name, or the bytes per expert
    trunk_bits: int
    cache_gb: float | None  # None if it was not stated
    hit_rate: str
    tokens_per_second: str
    note: str  # what explains a gap between the published speed and our forecast


ROWS = [
    Published("WARP", "M5 Pro", 64, 12.8, "vq3r", 4, 3.54, "0%", "0.57", "its lookahead hides reads; we forecast none"),
    Published("WARP", "M5 Pro", 64, 12.8, "vq3r", 4, 18.6, "17%", "0.63", "engine: bound by its CPU kernels"),
    Published("WARP", "M5 Pro", 64, 12.8, "vq3r", 4, 25.0, "–", "0.08", "paging, which we warn of and do not forecast"),
    Published("gmlx, UD-Q2_K_XL", "M5 Max", 128, 14, Q2_K_XL, 8, 31, "50%", "1.15", "its hits include prefetch"),
    Published("gmlx, UD-IQ2_XXS", "M5 Max", 128, 14, IQ2_XXS, 8, None, "–", "1.34", ""),
    Published("Argodrive, K3.1", "M5 Max", 128, 27.9, "mxfp4", 8, 40, "–", "1.03–1.45", "three drives, added up"),
    Published(
        "deltafin fork",
        "M5 Max",
        128,
        13.6,
        "mxfp4",
        8,
        None,
        "–",
        "0.41",
        "cache not stated; with none the drive allows 0.53",
    ),
    Published("deltafin fork", "M5 Max", 128, 20.7, "mxfp4", 8, None, "–", "0.63", "the same; 0.80"),
    Published("deltafin fork", "M5 Max", 128, 33, "mxfp4", 8, None, "–", "0.91", "the same; 1.28"),
    Published("turboquant-mlx", "M4 Max", 128, None, TURBOQUANT, 4, 84.7, "53%", "0.36", "engine; drive assumed"),
    Published(
        "turboquant-mlx", "M3 Ultra", 512, None, TURBOQUANT, 4, 506, "99.6%", "1.18", "engine: slow with no misses"
    ),
    Published(
        "colibri fork, RTX 4090",
        "M5 Max",
        192,
        16.9,
        "mxfp4",
        4,
        158,
        "61.5%",
        "0.80",
        "engine: a PC, with PCIe copies",
    ),
    Published(
        "Argodrive, K3.1, RTX PRO 6000", "M5 Max", 166, 32, "mxfp4", 8, 81, "49%", "1.95", "a PC, with a faster GPU"
    ),
]


def format_speed(forecast: Forecast) -> str:
    low, high = forecast.decode_tps_range
    return f"{forecast.decode_tps:.2f} ({low:.2f}–{high:.2f})"


def table() -> str:
    """Returns a table of other engines' published K3 speeds, each beside our forecast for the same setup."""
    lines = ["| Source | Planned as | GB/s | Cache, GB | Their hits | Ours | Their tok/s | Our forecast | Note |"]
    lines.append("|---" * 9 + "|")
    for row in ROWS:
        plan = mlx_kimi.plan(
            "kimi-k3",
            mac=row.chip,
            ram=f"{row.ram_gib}GiB",
            disk_speed=row.drive_gb_per_second,
            experts=row.experts if isinstance(row.experts, str) else "vq3r",
            trunk_bits=row.trunk_bits,
            context=4096,
        )
        expert_bytes = plan.footprint.expert_bytes if isinstance(row.experts, str) else int(row.experts)
        cache_bytes = row.cache_gb * GB if row.cache_gb else plan.expert_cache_bytes
        slots = int(cache_bytes // expert_bytes)
        forecast = replace(plan, footprint=replace(plan.footprint, expert_bytes=expert_bytes), slots=slots).forecast
        cells = [
            row.source,
            f"{row.chip}, {row.ram_gib} GiB, {row.trunk_bits}-bit trunk",
            f"{forecast.disk_bytes_per_second / GB:g}",
            f"{slots * expert_bytes / GB:.0f}",
            row.hit_rate,
            f"{forecast.hit_rate:.0%}",
            row.tokens_per_second,
            format_speed(forecast),
            row.note,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def scaling_table() -> str:
    """Returns a table of K3's forecast speed on one, two and four Macs, each with one to three drives."""
    lines = ["| Each Mac | Macs | One drive | Two | Three |", "|---" * 5 + "|"]
    external_speed = 7.1  # Drive speeds are in GB/s.
    for mac, internal_speed in (("M5 Pro, 64 GiB", 12.8), ("M5 Max, 128 GiB", 13.7)):
        for machines in (1, 2, 4):
            options: Any = {"mac": mac, "experts": "vq3r", "context": 4096, "machines": machines}
            cells = []
            for external_drives in range(3):
                speeds = [internal_speed] + [external_speed] * external_drives
                cells.append(format_speed(mlx_kimi.plan("kimi-k3", disk_speed=speeds, **options).forecast))
            lines.append(f"| {mac} | {machines} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(), scaling_table(), sep="\n\n")
