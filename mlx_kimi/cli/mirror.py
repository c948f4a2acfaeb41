"""mlx_kimi.mirror"""

import json
import re
from pathlib import Path

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import MB, format_size, parse_size


def _share(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,3})/(\d{1,3})", value, re.ASCII)
    rank, count = map(int, match.groups()) if match else (0, 0)
    if count < 2 or rank >= count:
        raise click.BadParameter(f"{value!r} is not a rank and a count. Ranks count from 0: write 0/2 or 1/2.")
    return rank, count


@click.command(cls=Command)
@click.option("--model", required=True, metavar="PATH|ID", help="Any model that is on this machine.")
@click.option("--out", required=True, type=Path, metavar="FOLDER", help="A new folder, or a mirror to add to.")
@click.option("--size", metavar="SIZE", help="Of the experts that it is to hold, such as 400GB.  [default: all]")
@click.option("--beside", type=Path, multiple=True, metavar="FOLDER", help="Another mirror: prefer what that lacks.")
@click.option("--share", callback=_share, metavar="RANK/COUNT", help="Instead, all that one of several Macs needs.")
@json_option
def mirror(
    model: str, out: Path, size: str | None, beside: tuple[Path, ...], share: tuple[int, int] | None, as_json: bool
) -> None:
    """Copy experts to another drive, for --mirror. Run it again to continue, to repair it, or with a larger size."""
    from mlx_kimi.checkpoint.ranges import Share
    from mlx_kimi.convert.mirror import fill

    if share and (size or beside):
        raise click.UsageError("--share decides which experts are copied. Leave out --size and --beside.")
    most = None if size is None else parse_size(size, "size")
    with progress_bar("Copying", sizes=True) as progress:
        r = fill(model, expanded(out).absolute(), most, list(map(expanded, beside)), share and Share(*share), progress)
    if most and r["disk_bytes"] > 1.1 * most + 10 * MB:
        note(f"Warning: it takes {format_size(r['disk_bytes'])}: it was larger before, or its drive keeps no holes.")
    use = f"Give it as --model to rank {share[0]}." if share else "Give it as --mirror."
    held = f"{r['out']} holds {r['experts']:,} of {r['all_experts']:,} experts, in {format_size(r['disk_bytes'])}."
    print(json.dumps(r) if as_json else f"{held} {use}")
