"""Estimating how much free disk space a conversion needs."""

from collections.abc import Sequence
from pathlib import Path

from mlx_kimi.convert import reclaim
from mlx_kimi.convert.source import Source
from mlx_kimi.convert.steps import Step


def space_needed(source: Source, shards: Sequence[str], steps: Sequence[Step], out: Path, reclaiming: bool) -> int:
    """The peak number of bytes that running `steps` in order adds to the drive of `out`.

    It counts the output and the shards still to be downloaded. With `reclaiming`, each of `shards` is deleted after
    its last step, which helps only if the shard is on the same drive as `out`.
    """
    existing_folder = next(folder for folder in (out, *out.parents) if folder.exists())
    same_drive = bool(source.download) or source.folder.stat().st_dev == existing_folder.stat().st_dev
    last_step = {name: step for step in steps for name in step.shards}

    def freed_by_deleting(name: str) -> int:
        if reclaiming and same_drive and reclaim.frees_space(source.folder / name):
            return source.headers[name][1]
        return 0

    # An interrupted run's partial files are overwritten, and shards that no step needs any more are deleted first.
    used = -sum(partial.stat().st_size for partial in out.glob("experts-*.part"))
    used -= sum(freed_by_deleting(name) for name in shards if name not in last_step and source.has(name))
    peak = 0
    fetched: set[str] = set()
    for step in steps:
        used += step.size + sum(source.bytes_to_fetch(name) for name in set(step.shards) - fetched)
        fetched.update(step.shards)
        peak = max(peak, used)
        used -= sum(freed_by_deleting(name) for name in step.shards if last_step[name] is step)
    return peak
