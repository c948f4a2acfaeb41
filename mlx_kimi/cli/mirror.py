"""The `mlx_kimi.mirror` command, which copies a model's experts to another drive or for another Mac."""

import json
import re
from pathlib import Path

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar, resolve_name
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import MB, format_size, parse_size


def _parse_share(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    """The rank and the number of ranks in a value such as "0/2"."""
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,3})/(\d{1,3})", value, re.ASCII)
    rank, count = map(int, match.groups()) if match else (0, 0)
    if count < 2 or rank >= count:
        raise click.BadParameter(f"{value!r} is not a rank and a count. Ranks count from 0: write 0/2 or 1/2.")
    return rank, count


@click.command(cls=Command)
@click.option(
    "--model",
    callback=resolve_name,
    required=True,
    metavar="PATH|ID",
    help="The model to copy from: a folder, a GGUF file, or the Hugging Face id of a model that is downloaded already.",
)
@click.option(
    "--out",
    required=True,
    type=Path,
    metavar="FOLDER",
    help="The folder to copy into: a new one, or an existing mirror to add to.",
)
@click.option(
    "--size", metavar="SIZE", help="Total size of the experts to keep in the mirror, such as 400GB.  [default: all]"
)
@click.option(
    "--beside",
    type=Path,
    multiple=True,
    metavar="FOLDER",
    help="Another mirror of this model. The experts that it lacks are copied first. Repeat it for each mirror.",
)
@click.option(
    "--share",
    callback=_parse_share,
    metavar="RANK/COUNT",
    help="Instead of a mirror, write the part of the model that one Mac needs when several run it together. "
    "0/2 is the first of two Macs.",
)
@json_option
def mirror(
    model: str, out: Path, size: str | None, beside: tuple[Path, ...], share: tuple[int, int] | None, as_json: bool
) -> None:
    """Copy a model's experts to another drive, for faster reading.

    Pass the copy as --mirror to other commands, and they read from both drives at once. Run this command again to
    resume an interrupted copy, to repair a damaged one, or to grow it to a larger --size.
    """
    from mlx_kimi.checkpoint.ranges import Share
    from mlx_kimi.convert.mirror import fill

    if share and (size or beside):
        raise click.UsageError("--share decides which experts are copied. Leave out --size and --beside.")
    max_bytes = None if size is None else parse_size(size, "size")
    with progress_bar("Copying", sizes=True) as progress:
        other_mirrors = [expanded(folder) for folder in beside]
        report = fill(model, expanded(out).absolute(), max_bytes, other_mirrors, share and Share(*share), progress)
    disk_size = format_size(report["disk_bytes"])
    if max_bytes and report["disk_bytes"] > 1.1 * max_bytes + 10 * MB:
        note(
            f"Warning: the mirror takes {disk_size}, which is more than --size. "
            "Either it was larger before, or its drive does not support sparse files."
        )
    if as_json:
        print(json.dumps(report))
        return
    usage = f"Give it as --model to rank {share[0]}." if share else "Give it as --mirror."
    print(f"{report['out']} holds {report['experts']:,} of {report['all_experts']:,} experts, in {disk_size}. {usage}")
