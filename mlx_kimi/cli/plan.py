"""mlx_kimi.plan"""

import json
import re
from typing import Any

import click

from mlx_kimi.cli.common import Command, json_option, memory_options, note, print_table
from mlx_kimi.utils.units import format_size


@click.command(cls=Command)
@click.option(
    "--model",
    default="kimi-k3",
    show_default=True,
    help="kimi-k3, kimi-k3.1, kimi-linear, glm-5.2, deepseek-v4, a path or a Hub id.",
)
@click.option("--ram", metavar="SIZE", help="Plan for an idle Mac with this much memory, not for this machine.")
@click.option("--mac", metavar="CHIP", help='Plan for an idle Mac with this chip, such as "M4 Max".  [default: M5 Pro]')
@click.option(
    "--disk-speed",
    metavar="GB/S",
    multiple=True,
    help="Of the model's drive; repeated, of its mirrors'.  [default: measured, or the Mac's usual]",
)
@click.option("--machines", type=int, default=1, help="How many such machines divide the experts.")
@click.option("--batch", type=int, default=1, help="How many replies are decoded together.")
@click.option(
    "--experts",
    metavar="ENCODING",
    help="As if converted to mxfp4, vq3r, vq4p, vq2r, iq2_xxs, q2_k, q4_k, affine4 or bfloat16.",
)
@memory_options
@click.option("--trace", metavar="FILE", help="Forecast hits from routes that generate --trace recorded.")
@click.option("--compare", is_flag=True, help="Also put expert encodings and trunk widths side by side.")
@json_option
def plan(compare: bool, as_json: bool, **options: Any) -> None:
    """What a machine will do with a model: whether it fits, and how fast it would be. Needs no weights."""
    from mlx_kimi.loading import planning
    from mlx_kimi.memplan.compare import compare as side_by_side

    result = planning.plan(**options)
    if re.search(r"[gt]b\s*$", options["ram"] or "", re.IGNORECASE):
        note(f"Reading --ram {options['ram']} as Apple means it: {result.machine.ram / 2**30:g} GiB.")
    options["experts"], converted = None, options["experts"]
    rows = side_by_side(planning.plan(**options) if converted else result) if compare else []
    if as_json:
        print(json.dumps(result.as_dict() | ({"compare": rows} if compare else {})))
        return
    print(result)
    if compare:
        print("\nSide by side (speeds are forecasts):")
        print_table(
            ["experts", "trunk", "disk", "cache", "hits", "decode", "prefill", "experts' quality", "trunk's"],
            map(_row, rows),
        )


def _row(r: dict[str, Any]) -> list[str]:
    running = [
        format_size(r["expert_cache_bytes"]),
        f"{r['hit_rate']:.0%}",
        f"{r['decode_tps']:.2f}",
        f"{r['prefill_tps']:.1f}",
    ]
    running = running if r["fits"] else ["no fit", "", "", ""]
    return [
        r["experts"],
        r["trunk_bits"],
        format_size(r["disk_bytes"]),
        *running,
        r["expert_quality"],
        r["trunk_quality"],
    ]
