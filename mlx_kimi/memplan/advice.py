"""Finds the one change, to the options or to the machine, that would speed a plan up most."""

from dataclasses import replace

from mlx_kimi.memplan.budget import divide, ways_to_fit
from mlx_kimi.memplan.encodings import EXPERT_QUALITY, TRUNK_QUALITY, converted
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.forecast import Forecast, forecast
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import Options
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.utils.units import GB, format_size

_MAX_PORT_SPEED = 7.1 * GB  # bytes a second, over Thunderbolt 5
_MIN_SPEEDUP = 1.05  # A change that gains less than this is not worth suggesting.

_PlanInputs = tuple[ModelFootprint, Machine, Options]


def advice(sizes: Sizes, current: Forecast) -> str:
    """Returns a sentence that names the change that would speed up decoding most, or that would make the model fit."""
    if not sizes.fits:
        return ways_to_fit(sizes)
    machine = replace(sizes.machine, disk_speed=current.disk_bytes_per_second)
    # The automatic choices are fixed as the plan made them, so that each candidate changes one thing only.
    options = replace(sizes.options, budget=sizes.budget_bytes, trunk_bits=sizes.trunk_bits or "stored", routes=None)
    candidates = _candidate_changes(sizes, machine, options, current.disk_bytes_per_second)
    baseline_tps = forecast(divide(sizes.footprint, machine, options)).decode_tps
    plans = {change: divide(*inputs) for change, inputs in candidates.items()}
    speedups = {change: forecast(plan).decode_tps / baseline_tps for change, plan in plans.items() if plan.fits}
    best = max(speedups, key=speedups.__getitem__)
    if speedups[best] < _MIN_SPEEDUP:
        return "No single change would make the model much faster."
    return f"What would help most: {best}. Replies would be written {speedups[best]:.1f} times as fast."


def _candidate_changes(sizes: Sizes, machine: Machine, options: Options, disk_speed: float) -> dict[str, _PlanInputs]:
    """Returns the changes that are worth trying. Each maps its description to the inputs of the changed plan."""
    footprint = sizes.footprint
    changes: dict[str, _PlanInputs] = {}

    if machine.safe_budget > sizes.budget_bytes:
        with_more = replace(options, budget=machine.safe_budget)
        changes[f"a memory budget of {format_size(machine.safe_budget)}"] = footprint, machine, with_more

    port_speed = machine.chip.port * GB if machine.chip else _MAX_PORT_SPEED
    with_faster_drive = replace(machine, disk_speed=port_speed)
    changes[f"an external drive that reads {port_speed / GB:.1f} GB/s"] = footprint, with_faster_drive, options

    changes["leaving out the expert_cache option"] = footprint, machine, replace(options, expert_cache=None)
    changes["a context of 4096 tokens"] = footprint, machine, replace(options, context=min(4096, sizes.context))

    if options.expert_cache is None:  # Do not suggest buying a drive while that option leaves memory unused.
        mirror_speed = min(disk_speed, port_speed)
        with_mirror = replace(machine, mirror_speeds=(*machine.mirror_speeds, mirror_speed))
        description = f"a copy of the experts (a mirror) on one more drive, which reads {mirror_speed / GB:.2g} GB/s"
        changes[description] = footprint, with_mirror, options

    # Forecasting these two would time other kernels. The report at the end of a reply should not wait for that.
    if sizes.run is None:
        description = f"quantizing the trunk with trunk_bits 4 ({TRUNK_QUALITY[4]})"
        changes[description] = footprint, machine, replace(options, trunk_bits=4)
        as_vq3r = converted(footprint, "vq3r", options.trunk_bits)
        if as_vq3r.expert_bytes < 0.9 * footprint.expert_bytes and footprint.convertible:
            description = f"`mlx_kimi convert`, to store the experts in 3 bits ({EXPERT_QUALITY['vq3r']})"
            changes[description] = as_vq3r, machine, options
    return changes
