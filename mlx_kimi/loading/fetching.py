"""Opens a model by any of its names, after downloading it if it is not on this machine."""

import sys
from pathlib import Path

from mlx_kimi import checkpoint
from mlx_kimi.checkpoint import Checkpoint, hub
from mlx_kimi.checkpoint.hub.address import Address
from mlx_kimi.checkpoint.hub.download import Download
from mlx_kimi.errors import DoesNotFitError
from mlx_kimi.loading import catalogue
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.loading.planning import footprint_of, make_plan
from mlx_kimi.memplan.budget import refusal
from mlx_kimi.utils import durable
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress, format_seconds, format_size


def open_model(model: PathLike, options: LoadOptions, confirm: hub.Confirm) -> Checkpoint:
    """A plain Hub id of a safetensors model goes into the Hub's own cache, which mlx-lm shares."""
    name = catalogue.resolved(model)
    if source := checkpoint.open_local(name, options.mmproj):
        return source
    if name == model and hub.is_id(str(name)):
        try:
            return checkpoint.open_or_download(name, confirm, options.mmproj)
        except hub.HoldsBuildsError:
            pass
    address = Address.parse(name)
    assert address
    folder = address.folder()
    with durable.working_in(folder, "download there"):
        download = Download(address.repo, folder, address.revision, address.build)
        download.keep_only_what_runs()
        if size := sum(map(download.remaining, download.files)):
            _show_forecast(str(model), str(name), size, folder, options)
            hub.require_consent(str(model), size, folder, confirm)
        from huggingface_hub.utils import tqdm  # the bar that the Hub's own downloads show, in notebooks too

        with tqdm(total=size, desc="Downloading", unit="B", unit_scale=True, disable=None) as bar:
            _fetch(address, download, lambda done, _: bar.update(done - bar.n))
    return checkpoint.require_local(name, options.mmproj)


@awake()
def download_build(name: str, folder: Path, revision: str | None, progress: Progress) -> Download:
    """Downloads a build whose headers show that it can be run, and remembers where it is."""
    address = Address.parse(name)
    assert address
    with durable.working_in(folder, "download there"):
        download = Download(address.repo, folder, revision or address.revision, address.build)
        if revision is None and not download.has_begun:
            footprint_of(name, LoadOptions())
        download.keep_only_what_runs()
        _fetch(address, download, progress)
    return download


def _show_forecast(model: str, name: str, size: int, folder: Path, options: LoadOptions) -> None:
    """Plans from the real headers, which raises if the build cannot be run here."""
    plan = make_plan(name, options)
    if not plan.fits:
        raise DoesNotFitError(f"Nothing was downloaded. {refusal(plan)}")
    longest = plan.forecast.prompts[-1]
    print(
        f"{model} needs a download of {format_size(size)} into {folder}. `mlx_kimi download` can put it elsewhere.\n"
        f"Forecast for this machine: {plan.decode_tps:.3g} tokens a second, and a wait of "
        f"{format_seconds(longest.seconds)} after a prompt of {longest.tokens:,} tokens.",
        file=sys.stderr,
    )


def _fetch(address: Address, download: Download, progress: Progress) -> None:
    address.remember(download.folder, None)
    download.fetch(download.files, progress)
    address.remember(download.folder, download.entry)
