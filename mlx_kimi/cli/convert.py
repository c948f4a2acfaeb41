"""The `mlx_kimi.convert` command, which converts a model to a container or saves its quantized trunk."""

import json
import re
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar, resolve_name, yes_option
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import format_size


def _parse_layers(context: click.Context, parameter: click.Parameter, value: str | None) -> set[int] | None:
    """The layer numbers in a list such as "1,5,10-20"."""
    if value is None:
        return None
    layers: set[int] = set()
    for part in value.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part, re.ASCII)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise click.BadParameter(f"{value!r} is not a list of layers. Write it like 1,5,10-20.")
        layers.update(span)
    return layers


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--model",
    callback=resolve_name,
    required=True,
    metavar="FOLDER|ID",
    help="The model to convert: a folder of safetensors files, or a Hugging Face id.",
)
@click.option(
    "--out",
    required=True,
    type=Path,
    metavar="FOLDER",
    help="The folder to write: a new one, or one with an unfinished conversion to resume.",
)
@click.option(
    "--experts",
    type=click.Choice(["vq3r", "vq2r", "mxfp4"], False),
    default="vq3r",
    help="How to quantize the experts: vq3r takes 3 bits per weight, vq2r takes 2, and mxfp4 about 4.",
)
@click.option(
    "--trunk-bits",
    type=click.Choice(["4", "5", "6", "8", "stored"], False),
    default="4",
    help="Bits per weight for the trunk (all weights but the routed experts). 'stored' keeps the source's precision. "
    "The WASTE engine can read only 4 and 8.",
)
@click.option(
    "--trunk-only",
    is_flag=True,
    help="Save only the quantized trunk, so that it is not quantized again at each load. The experts are still read "
    "from the original model.",
)
@click.option(
    "--effort",
    type=click.IntRange(0, 4),
    default=3,
    help="How hard to search for the best vq encoding. 0 is fastest; higher levels are slower and more accurate.",
)
@click.option(
    "--cb-sample",
    type=click.IntRange(min=1),
    default=12,
    help="Number of experts in each layer that are sampled to fit the vq codebooks.",
)
@click.option(
    "--calibrate",
    type=Path,
    metavar="FILE",
    help="A file of sample text. The weights that matter most on such text are quantized more accurately.",
)
@click.option(
    "--layers",
    callback=_parse_layers,
    metavar="1,5,10-20",
    help="Convert only these layers now. A later run without this option converts the rest.",
)
@click.option("--jobs", type=click.IntRange(1, 64), default=2, help="Number of experts to convert in parallel.")
@click.option(
    "--reclaim",
    type=click.Choice(["off", "dry", "on"], False),
    default="off",
    help="Free disk space during the conversion. 'on' DELETES each of the source's weight files once it is converted "
    "and checked; 'dry' only lists those files.",
)
@click.option("--dry-run", is_flag=True, help="Print the disk space that the conversion needs, and write nothing.")
@yes_option
@json_option
def convert(model: str, out: Path, calibrate: Path | None, yes: bool, as_json: bool, **options: Any) -> None:
    """Convert a model to a smaller format, with 3-bit experts by default.

    The result is a container: a model folder in the format of WASTE, another engine for Kimi models. If the conversion
    is interrupted, run the same command again to resume it.
    """
    from mlx_kimi.checkpoint.hub import ask_at_terminal
    from mlx_kimi.convert.conversion import RunOptions, convert
    from mlx_kimi.convert.settings import Settings

    expert_flags = {"layers": options["layers"], "reclaim": options["reclaim"] != "off"}
    given = [name for name, value in expert_flags.items() if value]
    if options["trunk_only"] and given:
        raise click.UsageError(f"--{given[0]} does not go with --trunk-only, which leaves the experts in the source.")
    if calibrate and options["trunk_bits"] != "4" and (options["trunk_only"] or options["experts"] == "mxfp4"):
        raise click.UsageError("--calibrate is for --experts vq3r or vq2r, and for --trunk-bits 4.")
    run_flags = {name: options.pop(name) for name in ("layers", "jobs", "reclaim", "dry_run")}
    confirm = (lambda question: True) if yes else ask_at_terminal
    run_options = RunOptions(**run_flags, confirm=confirm, log=note, progress_bar=progress_bar)
    text = None if calibrate is None else read_text(calibrate)
    if text is not None and not text.strip():
        raise click.UsageError(f"{calibrate} is empty. Give --calibrate a few pages of text.")
    report = convert(model, out, Settings(**options, calibrate=text), run_options)
    print(json.dumps(report) if as_json else _summary(report, run_options.dry_run))


def _summary(report: dict[str, Any], dry_run: bool) -> str:
    """The conversion's report, as a few sentences."""
    out = report["out"]
    size = format_size(report["bytes"])
    steps_left = report["steps"] - report["steps_done"]
    if dry_run:
        space = format_size(report["space_needed_bytes"])
        summary = f"{out} would take {size}. The {steps_left} remaining steps need {space} of free space."
        if report["reclaimable"]:
            summary += f" --reclaim on would delete {', '.join(report['reclaimable'])}."
        return summary
    if not report["finished"]:
        return f"{out} is unfinished, with {steps_left} steps left. Run the command without --layers to finish it."
    summary = f"{out} is finished, and takes {size}."
    if errors := report["layer_errors"].values():
        summary += f" The experts' weights differ from the source's by {sum(errors) / len(errors):.2%} on average."
    if report["waste_compatible"]:
        summary += " The WASTE engine can run it too."
    return summary
