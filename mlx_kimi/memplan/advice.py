"""The one change that would help a plan most."""

from dataclasses import replace

from mlx_kimi.memplan.budget import divide, remedies
from mlx_kimi.memplan.encodings import EXPERT_QUALITY, TRUNK_QUALITY, converted
from mlx_kimi.memplan.forecast import Forecast, forecast
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.utils.units import GB, format_size

_FASTEST_DISK = 13.7 * GB  # in a Mac
_EXTERNAL_DISK = 7.1 * GB  # over Thunderbolt 5
_WORTH_SAYING = 1.05


def advice(sizes: Sizes, now: Forecast) -> str:
    if not sizes.fits:
        return remedies(sizes)
    footprint, machine = sizes.footprint, replace(sizes.machine, disk_speed=now.disk_bytes_per_second)
    same = replace(sizes.options, budget=sizes.budget_bytes, trunk_bits=sizes.trunk_bits or "stored", routes=None)
    larger = machine.safe_budget if machine.safe_budget > 1.2 * sizes.budget_bytes else 2 * sizes.budget_bytes
    memory = f"a budget of {format_size(larger)}" + (
        ", which takes more memory" if larger > machine.safe_budget else ""
    )
    faster = min(max(2 * now.disk_bytes_per_second, 7 * GB), _FASTEST_DISK)
    mirrored = replace(machine, mirror_speeds=(*machine.mirror_speeds, min(now.disk_bytes_per_second, _EXTERNAL_DISK)))
    changes = {
        memory: (footprint, machine, replace(same, budget=larger)),
        f"a drive that reads {faster / GB:.1f} GB/s": (footprint, replace(machine, disk_speed=faster), same),
        "no expert_cache option": (footprint, machine, replace(same, expert_cache=None)),
        "a context of 4096": (footprint, machine, replace(same, context=min(4096, sizes.context))),
    }
    if same.expert_cache is None:  # memory that is there already comes before a purchase
        changes[f"a mirror on one more drive, of {mirrored.mirror_speeds[-1] / GB:.2g} GB/s"] = (
            footprint,
            mirrored,
            same,
        )
    if sizes.run is None:  # these would measure other kernels, which the end of a reply should not wait for
        changes[f"trunk_bits 4 ({TRUNK_QUALITY[4]})"] = footprint, machine, replace(same, trunk_bits=4)
        vq3r = converted(footprint, "vq3r", same.trunk_bits)
        if vq3r.expert_bytes < 0.9 * footprint.expert_bytes and footprint.convertible:
            changes[f"a container with vq3r experts ({EXPERT_QUALITY['vq3r']})"] = vq3r, machine, same
    base = forecast(divide(footprint, machine, same)).decode_tps
    plans = {name: divide(*change) for name, change in changes.items()}
    gains = {name: forecast(plan).decode_tps / base for name, plan in plans.items() if plan.fits}
    best = max(gains, key=gains.__getitem__)
    if gains[best] < _WORTH_SAYING:
        return "No one change would help much."
    return f"What would help most: {best}, for {gains[best]:.1f} times the speed."
