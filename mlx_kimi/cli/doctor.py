"""The `mlx_kimi.doctor` command, which checks and times the kernels on this machine and prints a report."""

import json
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import Command, json_option, note, print_table
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import GB, GiB


@click.command(cls=Command)
@click.option(
    "--drive",
    type=Path,
    default=".",
    help="A writable folder or a large file on the drive whose read speed is measured.  [default: .]",
)
@json_option
def doctor(drive: Path, as_json: bool) -> None:
    """Check that the compute kernels give correct results on this machine, time them, and measure a drive's speed.

    No model is needed. The output names no user and no path, so you can paste it into a bug report.
    """
    from mlx_kimi.measure.doctor import examine

    note("Checking and timing the kernels. This takes a minute or two.")
    report = examine(expanded(drive))
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)
    if not report["ok"]:
        raise click.ClickException(
            "Some kernels are faulty on this machine. Models will use slower reference implementations in their place."
        )


def _show(report: dict[str, Any]) -> None:
    memory = report["memory_bytes_per_second"]
    print(", ".join(f"{name} {number}" for name, number in {**report["versions"], "Python": report["python"]}.items()))
    print(
        f"{report['system']}, {report['processor']}, {report['ram_bytes'] / GiB:.0f} GiB, backend {report['backend']}"
    )
    print(", ".join(f"{key} {value}" for key, value in report["device"].items()))
    print(f"Memory bandwidth: {memory / GB:.1f} GB/s")
    print(f"Float32 matrix products: {report['product_flops'] / GB:.0f} GFLOP/s")
    print(f"Drive read speed, uncached: {report['disk_bytes_per_second'] / GB:.2f} GB/s\n")
    for result in report["checks"]:
        print(f"{result['kernels']}: {result['cases'] - len(result['faults'])} of {result['cases']} checks passed")
        for fault in result["faults"]:
            print(f"  FAULT: {fault['operation']} {fault['case']} {fault['fault']}")
    print()
    headings = ["operation at K3's sizes", "tokens", "kernels", "ms", "GB/s", "% of bandwidth", "GFLOP/s"]
    if report["backend"] == "metal":
        headings += ["MLX's ms", "MLX's equivalent"]
    print_table(headings, [_speed_row(speed, memory)[: len(headings)] for speed in report["speeds"]])
    idle = report["after_idling"]
    print(
        f"\nMultiplying one token by 1 GiB of weights takes {1e3 * idle['busy_token_seconds']:.1f} ms, "
        f"and {1e3 * idle['idle_token_seconds']:.1f} ms after a pause of {idle['idle_seconds']} seconds."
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
