"""mlx_kimi.convert"""

import json
import re
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar, yes_option
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import format_size


def _layers(context: click.Context, parameter: click.Parameter, value: str | None) -> set[int] | None:
    if value is None:
        return None
    spans = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part, re.ASCII) for part in value.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise click.BadParameter(f"{value!r} is not a list of layers. Write it like 1,5,10-20.")
    return set().union(*ranges)


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", required=True, metavar="FOLDER|ID", help="The source: a safetensors checkpoint or a Hub id.")
@click.option("--out", required=True, type=Path, metavar="FOLDER", help="A new folder, or a conversion to continue.")
@click.option("--experts", type=click.Choice(["vq3r", "mxfp4"], False), default="vq3r", help="Their encoding.")
@click.option(
    "--trunk-bits", type=click.Choice(["4", "5", "6", "8", "stored"]), default="4", help="WASTE reads 4 and 8."
)
@click.option("--trunk-only", is_flag=True, help="Save only the narrowed trunk of a model that runs in place.")
@click.option("--effort", type=click.IntRange(0, 4), default=3, help="0 is greedy; each step is slower and closer.")
@click.option(
    "--cb-sample", type=click.IntRange(min=1), default=12, help="Experts a layer that codebooks are fitted on."
)
@click.option("--calibrate", type=Path, metavar="FILE", help="Favour the weights that matter on text like this.")
@click.option("--layers", callback=_layers, metavar="1,5,10-20", help="Convert only these now, and the rest later.")
@click.option("--jobs", type=click.IntRange(1, 64), default=2, help="Experts in hand at a time.")
@click.option(
    "--reclaim",
    type=click.Choice(["off", "dry", "on"]),
    default="off",
    help="on DELETES each source shard once it is converted and checked; dry names them.",
)
@click.option("--dry-run", is_flag=True, help="Say what it would take, and write nothing.")
@yes_option
@json_option
def convert(model: str, out: Path, calibrate: Path | None, yes: bool, as_json: bool, **options: Any) -> None:
    """Convert a model to a container with 3-bit experts. Run it again to continue."""
    from mlx_kimi.checkpoint.hub import ask_at_terminal
    from mlx_kimi.convert.conversion import Run, convert
    from mlx_kimi.convert.settings import Settings

    given = {"calibrate": calibrate, "layers": options["layers"], "reclaim": options["reclaim"] != "off"}
    if options["trunk_only"] and (needless := [name for name, value in given.items() if value]):
        raise click.UsageError(
            f"--{needless[0]} does not go with --trunk-only, which leaves the experts in the source."
        )
    if calibrate and options["experts"] != "vq3r":
        raise click.UsageError("--calibrate is for --experts vq3r.")
    how = {name: options.pop(name) for name in ("layers", "jobs", "reclaim", "dry_run")}
    run = Run(**how, confirm=(lambda question: True) if yes else ask_at_terminal, say=note, bar=progress_bar)
    text = None if calibrate is None else read_text(calibrate)
    if text is not None and not text.strip():
        raise click.UsageError(f"{calibrate} is empty. Give --calibrate a few pages of text.")
    result = convert(model, out, Settings(**options, calibrate=text), run)
    print(json.dumps(result) if as_json else _summary(result, run.dry_run))


def _summary(r: dict[str, Any], dry_run: bool) -> str:
    size, left, errors = format_size(r["bytes"]), r["steps"] - r["steps_done"], r["layer_errors"].values()
    if dry_run:
        deleted = f" --reclaim on would delete {', '.join(r['reclaimable'])}." if r["reclaimable"] else ""
        space = format_size(r["space_needed_bytes"])
        return f"{r['out']} would take {size}. The {left} steps to do need {space} of free space.{deleted}"
    if not r["finished"]:
        return f"{r['out']} is unfinished, with {left} steps to do. Run the command without --layers to finish it."
    error = f" The experts' error is {sum(errors) / len(errors):.2%} on average." if errors else ""
    return f"{r['out']} is finished: {size}.{error}{' WASTE can run it too.' * r['waste_compatible']}"
