"""mlx_kimi.doctor"""

import json
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import Command, json_option, note, print_table
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import GB, GiB


@click.command(cls=Command)
@click.option("--drive", type=Path, default=".", help="A folder or a large file on the drive to measure.  [default: .]")
@json_option
def doctor(drive: Path, as_json: bool) -> None:
    """Check and time every kernel on this device, and measure a drive. Paste the report into a bug report."""
    from mlx_kimi.measure.doctor import examine

    note("Checking. This takes a minute or two.")
    report = examine(expanded(drive))
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    if not report["ok"]:
        raise click.ClickException("Some kernels are faulty here. Models will use their plain forms, which are slower.")


def _show(r: dict[str, Any]) -> None:
    memory = r["memory_bytes_per_second"]
    print(", ".join(f"{name} {number}" for name, number in {**r["versions"], "Python": r["python"]}.items()))
    print(f"{r['system']}, {r['processor']}, {r['ram_bytes'] / GiB:.0f} GiB, backend {r['backend']}")
    print(", ".join(f"{key} {value}" for key, value in r["device"].items()))
    print(f"Memory {memory / GB:.1f} GB/s, float32 products {r['product_flops'] / GB:.0f} GFLOP/s")
    print(f"Drive {r['disk_bytes_per_second'] / GB:.2f} GB/s, uncached\n")
    for result in r["checks"]:
        print(f"{result['kernels']}: {result['cases'] - len(result['faults'])} of {result['cases']} checks passed")
        for fault in result["faults"]:
            print(f"  FAULT: {fault['operation']} {fault['case']} {fault['fault']}")
    print()
    headings = ["K3's sizes", "tokens", "kernels", "ms", "GB/s", "of memory's", "GFLOP/s", "MLX's ms", "MLX runs"]
    columns = len(headings) if r["backend"] == "metal" else -2
    print_table(headings[:columns], [_speed_row(speed, memory)[:columns] for speed in r["speeds"]])
    idle = r["after_idling"]
    print(
        f"\nA token through 1 GiB of trunk takes {1e3 * idle['busy_token_seconds']:.1f} ms, "
        f"and {1e3 * idle['idle_token_seconds']:.1f} ms after {idle['idle_seconds']} idle seconds."
    )


def _speed_row(speed: dict[str, Any], memory_speed: float) -> list[object]:
    return [
        f"{speed['operation']} {speed['case']}",
        speed["tokens"],
        speed["kernels"],
        f"{1e3 * speed['seconds']:.3f}",
        f"{speed['bytes_per_second'] / GB:.1f}",
        f"{speed['bytes_per_second'] / memory_speed:.0%}",
        f"{speed['flops'] / GB:.0f}" if speed["flops"] else "",
        f"{1e3 * speed['mlx_seconds']:.3f}" if speed["mlx_seconds"] else "",
        speed["mlx_equivalent"],
    ]
