"""The `models` command."""

import json
from typing import Any

import click

from mlx_kimi.cli.common import Command, json_option
from mlx_kimi.cli.plan import machine_flags


@click.command(cls=Command)
@machine_flags
@click.option(
    "--disk-size",
    metavar="SIZE",
    help="The disk space that a model may take, such as 1TB.  [default: what is free here; any for a described Mac]",
)
@json_option
def models(as_json: bool, **machine: Any) -> None:
    """List the published models with what each would do on a Mac, and recommend one. Nothing is downloaded."""
    from mlx_kimi.loading.choosing import models

    listed = models(**machine)
    print(json.dumps(listed.as_dict()) if as_json else listed)
