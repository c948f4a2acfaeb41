"""mlx_kimi.inspect"""

import json
from typing import Any

import click

from mlx_kimi.cli.common import DEMO, Command, json_option, print_table
from mlx_kimi.cli.replies import harmless
from mlx_kimi.utils.units import format_size


@click.command(cls=Command)
@click.option(
    "--model", default=DEMO, metavar="PATH|ID", help="A folder, a file, or owner/name[:BUILD | /FILE] on the Hub."
)
@json_option
def inspect(model: str, as_json: bool) -> None:
    """What a model's files hold, from their headers alone. A first part is enough, and nothing is downloaded."""
    from mlx_kimi.checkpoint.inventory import inspect

    report = inspect(model)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report)


def _show(r: dict[str, Any]) -> None:
    print(
        harmless(
            f"{r['name']}: {r['architecture']}, {r['layers']} layers, {r['format']} in {r['files']} files\n".lstrip(
                ": "
            )
        )
    )
    rows = [
        [
            g["group"],
            g["type"],
            _short(g["layers"]),
            f"{g['tensors']:,}",
            format_size(g["bytes"]),
            f"{g['bits_per_weight']:.2f}",
        ]
        for g in r["groups"]
    ]
    print_table(["group", "type", "layers", "tensors", "size", "bits a weight"], rows)
    print(f"\n{r['tensors']:,} of {r['tensors_in_all_parts']} tensors, at {r['bits_per_weight']:.2f} bits a weight")
    for label, key in (("Trunk", "trunk"), ("Experts", "expert")):
        print(f"{label}: {format_size(r[f'{key}_bytes'])} at {r[f'{key}_bits_per_weight']:.2f} bits")
    print(harmless(f"Importance matrix: {', '.join(f'{k} {v}' for k, v in r['imatrix'].items()) or 'none recorded'}"))
    print(f"Projector: {r['projector'] or 'none'}")
    if r["adds_up"]:
        print(f"The inventory adds up to the files' {r['file_bytes']:,} bytes.")
    else:
        print(f"The inventory has {r['listed_bytes']:,} bytes, and the files {r['file_bytes']:,}. {r['problem'] or ''}")


def _short(layers: str) -> str:
    return layers if len(layers) < 32 else f"{layers[:20].rpartition(',')[0]}, … {layers.rpartition(' ')[2]}"
