"""The `mlx_kimi.download` command, which copies a model from the Hugging Face Hub into a folder."""

import json
from pathlib import Path

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import format_size


@click.command(cls=Command)
@click.option(
    "--model", required=True, metavar="ID", help="The Hugging Face repository to download, such as moonshotai/Kimi-K3."
)
@click.option(
    "--out",
    type=Path,
    metavar="FOLDER",
    help="The folder to download the model into.  [default: the repository's name]",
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
    from mlx_kimi.checkpoint.hub.download import download

    folder = expanded(out or model.rpartition("/")[2]).absolute()
    with progress_bar("Downloading", sizes=True) as progress:
        downloaded = download(model, folder, revision, build, progress)
    size = sum(file.size for file in downloaded.files.values())
    unhashed = [name for name, file in downloaded.files.items() if not file.hash]
    if unhashed:
        note(f"Warning: the Hub gave no hash for {', '.join(unhashed)}, so only the size was checked.")
    if as_json:
        result = {"out": str(folder), "commit": downloaded.commit, "files": sorted(downloaded.files), "bytes": size}
        print(json.dumps({"format_version": 1, **result}))
    else:
        print(f"{folder} holds {model} at {downloaded.commit}: {len(downloaded.files)} files, {format_size(size)}.")
