"""The `plan` command."""

import json
import re
import shlex
from typing import Any

import click

from mlx_kimi.cli.common import Command, flags_for, json_option, note, print_table, take_given, together
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.utils.launcher import command_line
from mlx_kimi.utils.units import GiB, format_seconds, format_size

machine_flags = together(
    click.option("--ram", metavar="SIZE", help="Plan for an idle Mac with this much memory, not for this machine."),
    click.option(
        "--mac", metavar="MAC", help='Plan for an idle Mac, such as "MacBook Pro M4 Max 64 GB".  [default: M5 Pro]'
    ),
    click.option(
        "--disk-speed",
        metavar="GB/S|PORT",
        multiple=True,
        help="Read speed of the model's drive, such as 6GB/s, or its port, such as USB4. Repeat it for each mirror.  "
        "[default: measured, or what is usual for that Mac]",
    ),
)


@click.command(cls=Command)
@click.option(
    "--model",
    default="kimi-k3",
    show_default=True,
    help="A name from `mlx_kimi models`, a model's folder or file, or a Hugging Face id.",
)
@machine_flags
@click.option("--machines", type=int, default=1, help="Plan for this many such Macs, which share the experts.")
@click.option(
    "--experts",
    metavar="ENCODING",
    help="Plan as if the experts were stored as mxfp4, vq3r, vq4p, vq2r, iq2_xxs, q2_k, q4_k, affine4, affine8 or "
    "bfloat16.",
)
@flags_for(LoadOptions, leave_out=["backend", "io", "mirror", "verify"])  # those need the model and its machine
@click.option(
    "--trace", metavar="FILE", help="Forecast the cache's hit rate from a file that `generate --trace` recorded."
)
@click.option("--prompt-tokens", metavar="TOKENS", help="Forecast the wait for a prompt of this length, such as 20k.")
@click.option("--compare", is_flag=True, help="Also show the other builds that can be downloaded or made.")
@json_option
def plan(model: str, experts: str | None, compare: bool, as_json: bool, **flags: Any) -> None:
    """Show whether a model fits on a machine, and forecast its speed. The model need not be downloaded."""
    from mlx_kimi.loading.compare import compare as compare_builds
    from mlx_kimi.loading.planning import make_plan

    options = LoadOptions(**take_given(flags, LoadOptions.names()))
    result = make_plan(model, options, experts=experts, **flags)
    if re.search(r"[gt]b\s*$", flags["ram"] or "", re.IGNORECASE):
        note(f"Reading --ram {flags['ram']} as Apple means it: {result.machine.ram / GiB:g} GiB.")
    rows = []
    if compare:  # the comparison starts from the model as it is stored
        rows = compare_builds(model, make_plan(model, options, **flags) if experts else result, options)
    if as_json:
        print(json.dumps(result.as_dict() | ({"compare": rows} if compare else {})))
        return
    print(result)
    if compare:
        _print_comparison(rows)


def _print_comparison(rows: list[dict[str, Any]]) -> None:
    print("\nSide by side. Speeds are forecasts in tokens a second, and trunk is the --trunk-bits to give.")
    headings = ["model", "experts", "converting", "trunk", "disk", "cache", "hit rate", "writing", "reading"]
    print_table([*headings, "quality of the experts", "quality of the trunk"], map(_comparison_row, rows))
    if conversions := [row for row in rows if row["convert_seconds"] and row["fits"]]:
        best = max(conversions, key=lambda row: row["decode_tps"])
        flags = f"--experts {best['experts']} --trunk-bits {best['trunk_bits']} --out FOLDER"
        print(
            f"\nA row with a time for converting has to be made, which takes "
            f"{format_size(best['converting_disk_bytes'])} of disk for both copies. With --reclaim on, each source "
            "file is deleted once it is converted, so little more than the result has to fit:\n\n  "
            + command_line(f"convert --model {shlex.quote(best['model'])} {flags} --reclaim on")
        )


def _comparison_row(row: dict[str, Any]) -> list[str]:
    running = ["no fit", "", "", ""]
    if row["fits"]:
        cache = format_size(row["expert_cache_bytes"])
        running = [cache, f"{row['hit_rate']:.0%}", f"{row['decode_tps']:.2f}", f"{row['prefill_tps']:.1f}"]
    converting = format_seconds(row["convert_seconds"]) if row["convert_seconds"] else ""
    build = [row["model"], row["experts"], converting, row["trunk_bits"], format_size(row["disk_bytes"])]
    return [*build, *running, row["expert_quality"], row["trunk_quality"]]
