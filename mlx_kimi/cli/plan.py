"""The `plan` command."""

import json
import re
from typing import Any

import click

from mlx_kimi.cli.common import Command, flags_for, json_option, note, print_table, take_given
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.utils.units import GiB, format_size


@click.command(cls=Command)
@click.option(
    "--model",
    default="kimi-k3",
    show_default=True,
    help="A published model by name (such as kimi-k3, kimi-k3.1, kimi-linear, kimi-k2, glm-5.2 or deepseek-v4), "
    "a model's folder or file, or a Hugging Face id.",
)
@click.option("--ram", metavar="SIZE", help="Plan for an idle Mac with this much memory, not for this machine.")
@click.option("--mac", metavar="CHIP", help='Plan for an idle Mac with this chip, such as "M4 Max".  [default: M5 Pro]')
@click.option(
    "--disk-speed",
    metavar="GB/S",
    multiple=True,
    help="Read speed of the model's drive, such as 6GB/s. Repeat it for each mirror.  "
    "[default: measured, or what is usual for that Mac]",
)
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
@click.option("--compare", is_flag=True, help="Also show a table of other expert encodings and --trunk-bits.")
@json_option
def plan(model: str, experts: str | None, compare: bool, as_json: bool, **flags: Any) -> None:
    """Show whether a model fits on a machine, and forecast its speed. The model need not be downloaded."""
    from mlx_kimi.loading.planning import make_plan
    from mlx_kimi.memplan.compare import compare as compare_encodings

    options = LoadOptions(**take_given(flags, LoadOptions.names()))
    result = make_plan(model, options, experts=experts, **flags)
    if re.search(r"[gt]b\s*$", flags["ram"] or "", re.IGNORECASE):
        note(f"Reading --ram {flags['ram']} as Apple means it: {result.machine.ram / GiB:g} GiB.")
    rows = []
    if compare:  # the comparison starts from the model as it is stored
        rows = compare_encodings(make_plan(model, options, **flags) if experts else result)
    if as_json:
        print(json.dumps(result.as_dict() | ({"compare": rows} if compare else {})))
        return
    print(result)
    if compare:
        print("\nSide by side (speeds are forecasts, in tokens a second):")
        headings = ["experts", "trunk", "disk", "cache", "hit rate", "decode", "prefill"]
        print_table([*headings, "quality of the experts", "quality of the trunk"], map(_comparison_row, rows))


def _comparison_row(row: dict[str, Any]) -> list[str]:
    running = ["no fit", "", "", ""]
    if row["fits"]:
        cache = format_size(row["expert_cache_bytes"])
        running = [cache, f"{row['hit_rate']:.0%}", f"{row['decode_tps']:.2f}", f"{row['prefill_tps']:.1f}"]
    disk = format_size(row["disk_bytes"])
    return [row["experts"], row["trunk_bits"], disk, *running, row["expert_quality"], row["trunk_quality"]]
