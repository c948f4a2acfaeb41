"""mlx_kimi.download"""

import json
from pathlib import Path

import click

from mlx_kimi.cli.common import Command, json_option, note, progress_bar
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import format_size


@click.command(cls=Command)
@click.option("--model", required=True, metavar="ID", help="A repository on the Hub, such as moonshotai/Kimi-K3.")
@click.option("--out", type=Path, metavar="FOLDER", help="Where to put it.  [default: the repository's name]")
@click.option("--revision", help="A branch, a tag or a commit.  [default: the recorded commit, or else the newest]")
@click.option("--build", metavar="NAME", help="Which build of a GGUF repository, such as UD-Q2_K_XL.")
@json_option
def download(model: str, out: Path | None, revision: str | None, build: str | None, as_json: bool) -> None:
    """Download a model into a folder and check its hashes. Run it again to continue."""
    from mlx_kimi.checkpoint.hub.download import download

    folder = expanded(out or model.rpartition("/")[2]).absolute()
    with progress_bar("Downloading", sizes=True) as progress:
        copy = download(model, folder, revision, build, progress)
    size, unhashed = sum(file.size for file in copy.files.values()), [n for n, f in copy.files.items() if not f.hash]
    if unhashed:
        note(f"Warning: the Hub gave no hash for {', '.join(unhashed)}, so only the size was checked.")
    if as_json:
        result = {"out": str(folder), "commit": copy.commit, "files": sorted(copy.files), "bytes": size}
        print(json.dumps({"format_version": 1, **result}))
    else:
        print(f"{folder} holds {model} at {copy.commit}: {len(copy.files)} files, {format_size(size)}.")
