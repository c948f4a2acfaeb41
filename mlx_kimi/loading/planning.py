"""Planning for a model without loading or downloading it: what `plan` and `generate --dry-run` do."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi import checkpoint, kernels
from mlx_kimi.checkpoint import Checkpoint, copies
from mlx_kimi.checkpoint.hub import outline
from mlx_kimi.engine.speculative.draft_models import draft_model_bytes
from mlx_kimi.errors import CheckpointError, ContextError
from mlx_kimi.loading import catalogue, registry
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.memplan import probes, traces
from mlx_kimi.memplan.budget import MIN_CONTEXT, reduced_cache_notice
from mlx_kimi.memplan.encodings import converted
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.forecast import ANSWER_TOKENS
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.memplan.sizes import TOKENIZER_BYTES_PER_TOKEN
from mlx_kimi.utils.units import parse_speed, parse_tokens, round_up


def make_plan(
    model: PathLike,
    options: LoadOptions,
    *,
    ram: str | int | None = None,
    mac: str | None = None,
    disk_speed: str | float | Sequence[str | float] | None = None,
    machines: int = 1,
    experts: str | None = None,
    trace: PathLike | None = None,
    prompt_tokens: str | int | None = None,
) -> Plan:
    """Does the work of `plan`, whose docstring describes the keyword arguments."""
    prompt = None if prompt_tokens is None else parse_tokens(prompt_tokens, "prompt_tokens")
    if prompt and options.context and prompt > options.context:
        raise ContextError(
            f"prompt_tokens is {prompt:,}, but the context is {options.context:,}. Give a larger context, or none."
        )
    routes = None if trace is None else traces.read(Path(trace))
    given: Any = () if disk_speed is None else disk_speed
    speeds = [parse_speed(speed) for speed in (given if isinstance(given, list | tuple) else [given])]
    model_drive_speed = speeds[0] if speeds else None
    described_mac = None if ram is None and mac is None else Machine.mac(mac, ram, model_drive_speed)

    footprint = footprint_of(model, options)
    if options.vision:
        footprint.require_vision()
    footprint.among(machines).require_routing(options)
    if routes is not None:
        traces.check_model(routes, footprint, options.experts_per_token or footprint.top_k, Path(trace or ""))
    if experts is not None:
        footprint = converted(footprint, experts, options.trunk_bits)

    mirror_speeds = (*speeds[1:], *_measure_mirrors(model, options))
    machine = described_mac or Machine.probe(kernels.select(options.backend).backend, model_drive_speed)
    machine = replace(
        machine,
        held=machine.held + TOKENIZER_BYTES_PER_TOKEN * footprint.vocab_size,
        mirror_speeds=tuple(filter(None, mirror_speeds)),
    )
    wanted = replace(
        options.for_planner(),
        mirrors=len(mirror_speeds),
        draft_model_bytes=0 if options.draft_model is None else draft_model_bytes(options.draft_model),
        prompt_tokens=prompt,
        routes=routes,
    )
    footprint = footprint.among(machines)
    plan = Plan.make(footprint, machine, wanted)
    if prompt and prompt > plan.context:  # The default context is too short, so plan for one with room for a reply.
        plan = Plan.make(footprint, machine, replace(wanted, context=round_up(prompt + ANSWER_TOKENS, MIN_CONTEXT)))
    if notice := reduced_cache_notice(plan):
        warnings.warn(notice, stacklevel=3)
    return plan


def footprint_of(model: PathLike, options: LoadOptions) -> ModelFootprint:
    """Returns the footprint of a catalogue's build, of a model on this machine, or of one on the Hub by its headers."""

    def from_headers(source: Checkpoint) -> ModelFootprint:
        dtype = getattr(mx, options.activation_dtype)
        return registry.blueprint(source, kernels.reference_kernels(), dtype, options.kv_bits).footprint()

    build = catalogue.find(model)
    if build and (model == build.name or not Path(model).exists()):
        return build.footprint(options)
    if checkpoint.is_remote(model):
        with outline.fetched(str(model)) as path:
            return replace(from_headers(checkpoint.open_path(path)), expert_files={})
    try:
        source = checkpoint.require_local(model, options.mmproj)
    except CheckpointError as error:
        if str(model).replace("-", "").isalnum() and not Path(model).exists():
            names = ", ".join(build.name for build in catalogue.builds())
            raise CheckpointError(f"{error} The presets are {names}.") from error
        raise
    return from_headers(source)


def _measure_mirrors(model: PathLike, options: LoadOptions) -> list[float]:
    """Checks each mirror as a load would, and returns the read speed that it adds to the model's drive."""
    if not options.mirror:
        return []
    source = checkpoint.require_local(catalogue.resolved(model), options.mmproj)
    return [probes.mirror_speed(source.banks, copies.open_mirror(source, folder)) for folder in options.mirror]
