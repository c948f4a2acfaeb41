"""Our forecast for each setup that another engine has published a K3 speed for, as a Markdown table.

python scripts/check_forecasts.py
"""

from dataclasses import replace
from typing import Any

import mlx_kimi
from mlx_kimi.utils.units import GB

IQ2_XXS, Q2_K_XL, TURBOQUANT = 9.3e6, 11.0e6, 11.0e6  # bytes an expert, for encodings that we do not run

# Source, chip, RAM, drive, experts, trunk bits, cache in GB, published hits and tok/s, and what explains a gap.
ROWS: list[tuple[str, str, int, float | None, str | float, int, float | None, str, str, str]] = [
    ("WARP", "M5 Pro", 64, 12.8, "vq3r", 4, 3.54, "0%", "0.57", "its lookahead hides reads; we forecast none"),
    ("WARP", "M5 Pro", 64, 12.8, "vq3r", 4, 18.6, "17%", "0.63", "engine: bound by its CPU kernels"),
    ("WARP", "M5 Pro", 64, 12.8, "vq3r", 4, 25.0, "–", "0.08", "paging, which we warn of and do not forecast"),
    ("gmlx, UD-Q2_K_XL", "M5 Max", 128, 14, Q2_K_XL, 8, 31, "50%", "1.15", "its hits include prefetch"),
    ("gmlx, UD-IQ2_XXS", "M5 Max", 128, 14, IQ2_XXS, 8, None, "–", "1.34", ""),
    ("Argodrive, K3.1", "M5 Max", 128, 27.9, "mxfp4", 8, 40, "–", "1.03–1.45", "three drives, added up"),
    (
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
    ("deltafin fork", "M5 Max", 128, 20.7, "mxfp4", 8, None, "–", "0.63", "the same; 0.80"),
    ("deltafin fork", "M5 Max", 128, 33, "mxfp4", 8, None, "–", "0.91", "the same; 1.28"),
    ("turboquant-mlx", "M4 Max", 128, None, TURBOQUANT, 4, 84.7, "53%", "0.36", "engine; drive assumed"),
    ("turboquant-mlx", "M3 Ultra", 512, None, TURBOQUANT, 4, 506, "99.6%", "1.18", "engine: slow with no misses"),
    ("colibri fork, RTX 4090", "M5 Max", 192, 16.9, "mxfp4", 4, 158, "61.5%", "0.80", "engine: a PC, with PCIe copies"),
    ("Argodrive, K3.1, RTX PRO 6000", "M5 Max", 166, 32, "mxfp4", 8, 81, "49%", "1.95", "a PC, with a faster GPU"),
]


def table() -> str:
    lines = ["| Source | Planned as | GB/s | Cache, GB | Their hits | Ours | Their tok/s | Our forecast | Note |"]
    lines.append("|---" * 9 + "|")
    for source, chip, ram, disk, experts, bits, cache, hits, speed, note in ROWS:
        encoding = experts if isinstance(experts, str) else "vq3r"
        plan = mlx_kimi.plan(
            "kimi-k3", mac=chip, ram=f"{ram}GiB", disk_speed=disk, experts=encoding, trunk_bits=bits, context=4096
        )
        size = plan.footprint.expert_bytes if isinstance(experts, str) else int(experts)
        slots = int((cache * GB if cache else plan.expert_cache_bytes) // size)
        ours = replace(plan, footprint=replace(plan.footprint, expert_bytes=size), slots=slots).forecast
        forecast = "{:.2f} ({:.2f}–{:.2f})".format(ours.decode_tps, *ours.decode_tps_range)
        setup = [
            f"{chip}, {ram} GiB, {bits}-bit trunk",
            f"{ours.disk_bytes_per_second / GB:g}",
            f"{slots * size / GB:.0f}",
        ]
        lines.append(f"| {' | '.join([source, *setup, hits, f'{ours.hit_rate:.0%}', speed, forecast, note])} |")
    return "\n".join(lines)


def scaling_table() -> str:
    """K3 on several Macs and drives."""
    lines = ["| Each Mac | Macs | One drive | Two | Three |", "|---" * 5 + "|"]
    for mac, own in (("M5 Pro, 64 GiB", 12.8), ("M5 Max, 128 GiB", 13.7)):
        for machines in (1, 2, 4):
            options: Any = {"mac": mac, "experts": "vq3r", "context": 4096, "machines": machines}
            ours = [mlx_kimi.plan("kimi-k3", disk_speed=[own, *[7.1] * n], **options).forecast for n in range(3)]
            cells = ["{:.2f} ({:.2f}–{:.2f})".format(f.decode_tps, *f.decode_tps_range) for f in ours]
            lines.append(f"| {mac} | {machines} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(), scaling_table(), sep="\n\n")
