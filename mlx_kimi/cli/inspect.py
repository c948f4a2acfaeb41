"""The `mlx_kimi.inspect` command, which lists the tensors in a model's files."""

import json
from typing import Any

import click

from mlx_kimi.cli.common import DEMO, Command, json_option, print_table, resolve_name
from mlx_kimi.cli.replies import harmless
from mlx_kimi.utils.units import format_size


@click.command(cls=Command)
@click.option(
    "--model",
    callback=resolve_name,
    default=DEMO,
    metavar="PATH|ID",
    help="The model to inspect: a folder, a file, or a Hugging Face repository such as owner/name. "
    "Write owner/name:BUILD or owner/name/FILE to pick one of a repository's GGUF quantizations.",
)
@json_option
def inspect(model: str, as_json: bool) -> None:
    """List the types and sizes of the weights in a model's files.

    Only the files' headers are read, so no weights are downloaded. For a GGUF in several parts, the first part is
    enough.
    """
    from mlx_kimi.checkpoint.inventory import inspect

    report = inspect(model)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)


def _show(report: dict[str, Any]) -> None:
    """Prints the report as a table of tensor groups, followed by the totals."""
    summary = f"{report['architecture']}, {report['layers']} layers, {report['format']} in {report['files']} files"
    print(harmless(f"{report['name']}: {summary}\n".lstrip(": ")))
    rows = [
        [
            group["group"],
            group["type"],
            _abbreviate(group["layers"]),
            f"{group['tensors']:,}",
            format_size(group["bytes"]),
            f"{group['bits_per_weight']:.2f}",
        ]
        for group in report["groups"]
    ]
    print_table(["group", "type", "layers", "tensors", "size", "bits per weight"], rows)
    tensors = f"{report['tensors']:,} of {report['tensors_in_all_parts']} tensors"
    print(f"\n{tensors}, at {report['bits_per_weight']:.2f} bits per weight")
    for label, key in (("Trunk (the text model without its routed experts)", "trunk"), ("Experts", "expert")):
        print(f"{label}: {format_size(report[f'{key}_bytes'])} at {report[f'{key}_bits_per_weight']:.2f} bits")
    imatrix = ", ".join(f"{key} {value}" for key, value in report["imatrix"].items())
    print(harmless(f"Importance matrix: {imatrix or 'none recorded'}"))
    print(f"Vision projector: {report['projector'] or 'none'}")
    if report["adds_up"]:
        print(f"The headers account for all {report['file_bytes']:,} bytes of the files.")
    else:
        sizes = f"The headers describe {report['listed_bytes']:,} bytes, but the files have {report['file_bytes']:,}."
        print(f"{sizes} {report['problem'] or ''}")


def _abbreviate(layers: str) -> str:
    """Shortens a long list of layer numbers by replacing its middle with an ellipsis."""
    return layers if len(layers) < 32 else f"{layers[:20].rpartition(',')[0]}, … {layers.rpartition(' ')[2]}"
