"""`plan`: what a machine will do with a model, without loading or downloading it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_kimi import checkpoint, kernels
from mlx_kimi.checkpoint import Checkpoint
from mlx_kimi.checkpoint.hub import outline
from mlx_kimi.engine.speculative import draft_models as drafting
from mlx_kimi.errors import CheckpointError
from mlx_kimi.loading import registry
from mlx_kimi.loading.presets import PRESETS, preset, preset_name
from mlx_kimi.memplan import Machine, ModelFootprint, Options, Plan, traces
from mlx_kimi.memplan.encodings import converted
from mlx_kimi.memplan.options import parse_dtype
from mlx_kimi.memplan.sizes import TOKENIZER
from mlx_kimi.utils.units import parse_speed


def plan(
    model: str | os.PathLike[str],
    *,
    ram: str | int | None = None,
    mac: str | None = None,
    disk_speed: str | float | Sequence[str | float] | None = None,
    machines: int = 1,
    experts: str | None = None,
    trunk_bits: str | int = "auto",
    context: str | int | None = None,
    kv_bits: str | int | None = None,
    budget: str | int | None = None,
    expert_cache: str | int | None = None,
    vision: bool = False,
    mmproj: str | os.PathLike[str] | None = None,
    dtype: str = "auto",
    draft: str | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    batch: int = 1,
    trace: str | os.PathLike[str] | None = None,
) -> Plan:
    """Sizes and forecast speeds, for this machine or for a Mac. The options that `load` has mean the same here.

    Args:
        model: "kimi-k3", "kimi-k3.1", "kimi-linear", "glm-5.2", "deepseek-v4", a path, or a Hub id,
            of which only the headers are fetched.
        ram: Plans for an idle Mac with this much memory. "64GB" is read as Apple means it: 64 GiB.
        mac: Plans for an idle Mac with this chip, such as "M4 Max". With `ram` alone it is an M5 Pro.
        disk_speed: In GB/s, or with a unit. None: measured here, or what is usual for that Mac.
            In a list, those after the first are of drives with full mirrors.
        machines: How many such machines divide the experts. The sizes are those of the first.
        experts: As if they were converted to "mxfp4", "vq3r", "vq4p", "vq2r", "q2_k", "affine4" and so on.
        vision: Leaves room for the vision tower.
        trace: Routes recorded by `generate --trace`, to forecast the hit rate from.
    """
    routes = None if trace is None else traces.read(Path(trace))
    given: Any = disk_speed if isinstance(disk_speed, list | tuple) else [] if disk_speed is None else [disk_speed]
    speed, mirrors = parse_speed(given[0]) if given else None, tuple(map(parse_speed, given[1:]))
    options = Options.parse(budget, context, expert_cache, trunk_bits, kv_bits, vision, draft, draft_model, batch)
    small = 0 if draft_model is None else drafting.size(draft_model)
    options = replace(options, mirrors=len(mirrors), draft_model_bytes=small, routes=routes)
    machine = None if ram is None and mac is None else Machine.mac(mac, ram, speed)
    footprint = _demands(model, mmproj, dtype, options)
    if vision:
        footprint.require_tower()
    if routes is not None:
        traces.check_model(routes, footprint, Path(trace or ""))
    if experts is not None:
        footprint = converted(footprint, experts, options.trunk_bits)
    machine = machine or Machine.probe(kernels.select("auto").backend, speed)
    machine = replace(machine, held=machine.held + TOKENIZER * footprint.vocab_size, mirror_speeds=mirrors)
    return Plan.make(footprint.among(machines), machine, options)


def _demands(
    model: str | os.PathLike[str], mmproj: str | os.PathLike[str] | None, dtype: str, options: Options
) -> ModelFootprint:
    def of(source: Checkpoint) -> ModelFootprint:
        return registry.blueprint(source, kernels.plain_kernels(), parse_dtype(dtype), options.kv_bits).footprint()

    if (name := preset_name(model)) and (model == name or not Path(model).exists()):
        return of(preset(name))
    if outline.is_remote(model) and not checkpoint.is_cached(str(model)):
        with outline.fetched(str(model)) as path:
            return replace(of(checkpoint.open_path(path)), expert_files={})
    try:
        source = checkpoint.require_local(model, mmproj)
    except CheckpointError as error:
        if str(model).replace("-", "").isalnum() and not Path(model).exists():
            raise CheckpointError(f"{error} The presets are {', '.join(PRESETS)}.") from error
        raise
    return of(source)
