"""The `mlx_kimi.download` command, which copies a model from the Hugging Face Hub into a folder."""

import json
import shlex
from pathlib import Path

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar
from mlx_kimi.utils.launcher import command_line
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import format_size


@click.command(cls=Command)
@click.option(
    "--model",
    required=True,
    metavar="NAME|ID",
    help="A name from `mlx_kimi models`, or a Hugging Face repository: owner/name, or owner/name:BUILD.",
)
@click.option(
    "--out",
    type=Path,
    metavar="FOLDER",
    help="The folder to download the model into.  "
    "[default: the repository's name; for a NAME or :BUILD, where generate looks]",
)
@click.option(
    "--revision",
    help="The branch, tag or commit to download.  "
    "[default: the commit of an earlier download into this folder, or else the newest]",
)
@click.option(
    "--build",
    metavar="NAME",
    help="The quantization to download from a GGUF repository that offers several, such as UD-Q2_K_XL.",
)
@json_option
def download(model: str, out: Path | None, revision: str | None, build: str | None, as_json: bool) -> None:
    """Download a model from Hugging Face and check its files. Run it again to resume an interrupted download."""
    from mlx_kimi.checkpoint.hub.address import Address
    from mlx_kimi.checkpoint.hub.download import download
    from mlx_kimi.loading import catalogue
    from mlx_kimi.loading.fetching import download_build

    named = catalogue.find(model)
    name = named.address if named else model
    address = Address.parse(name)
    with progress_bar("Downloading", sizes=True) as progress:
        if address and (named or address.build):
            if build:
                raise click.UsageError(f"{model} is one build already. Leave out --build.")
            folder = expanded(out).absolute() if out else address.folder()
            downloaded = download_build(name, folder, revision, progress)
            to_run = model
        else:
            folder = expanded(out or model.rpartition("/")[2]).absolute()
            downloaded = download(model, folder, revision, build, progress)
            to_run = str(folder)
    files = downloaded.files
    size = sum(file.size for file in files.values())
    unhashed = [name for name, file in files.items() if not file.hash]
    if unhashed:
        note(f"Warning: the Hub gave no hash for {', '.join(unhashed)}, so only the size was checked.")
    if as_json:
        result = {"out": str(folder), "commit": downloaded.commit, "files": sorted(files), "bytes": size}
        print(json.dumps({"format_version": 1, **result}))
    else:
        print(f"{folder} holds {model} at {downloaded.commit}: {len(files)} files, {format_size(size)}.")
        note(f"To run it: {command_line(f'chat --model {shlex.quote(to_run)}')}")
