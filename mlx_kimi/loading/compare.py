"""The table of `plan --compare`: a model as it is, as `convert` can make it, and in its other published builds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mlx_kimi.loading import catalogue
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.memplan.encodings import EXPERT_QUALITY, TRUNK_QUALITY, converted
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.options import TRUNK_BITS
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.memplan.speeds import machine_speeds

_PLAN_COLUMNS = ("fits", "disk_bytes", "trunk_bytes", "expert_cache_bytes", "hit_rate", "decode_tps", "prefill_tps")
# The operations for each weight. VQ3R's search compares it with 256 vectors, and twice more for each of 16 beams.
_CONVERSION_FLOPS = {"mxfp4": 32, "vq3r": 2 * 256 * (1 + 2 * 16), "vq2r": 2 * 256 * (1 + 16)}


def compare(model: str, plan: Plan, options: LoadOptions) -> list[dict[str, Any]]:
    """Returns a row of sizes and speeds for each thing that the user could run. `plan` is for the model as stored."""
    stored = plan.footprint
    named = catalogue.find(model)
    rows = []
    for row in _by_trunk_bits(plan, stored, ("stored", *TRUNK_BITS)):
        rows.append(row | {"model": model, "expert_quality": named.quality if named else "as stored"})

    for encoding in _CONVERSION_FLOPS if stored.convertible else ():
        for bits in TRUNK_BITS:
            footprint = converted(stored, encoding, bits)
            if footprint.expert_bytes < 0.99 * stored.expert_bytes:
                (row,) = _by_trunk_bits(plan, footprint, (bits,))
                row["convert_seconds"] = _conversion_seconds(plan, footprint)
                row["converting_disk_bytes"] = stored.disk_bytes + footprint.disk_bytes
                rows.append(row | {"model": model, "expert_quality": EXPERT_QUALITY[encoding]})

    for build in catalogue.builds():
        if named and build is not named and build.preset == named.preset:
            (row,) = _by_trunk_bits(plan, build.footprint(options).among(stored.machines), ("auto",))
            rows.append(row | {"model": build.name, "expert_quality": build.quality})
    return rows


def _by_trunk_bits(plan: Plan, footprint: ModelFootprint, choices: tuple[Any, ...]) -> Iterator[dict[str, Any]]:
    """Yields a row for each choice that gives another size of trunk."""
    seen_sizes = set()
    for bits in choices:
        variant = Plan.make(footprint, plan.machine, replace(plan.options, trunk_bits=bits))
        if variant.trunk_bytes not in seen_sizes:
            seen_sizes.add(variant.trunk_bytes)
            chosen = variant.trunk_bits or "stored" if bits == "auto" else bits
            yield {
                "experts": footprint.layout.name,
                "trunk_bits": chosen,
                **{column: getattr(variant, column) for column in _PLAN_COLUMNS},
                "trunk_quality": TRUNK_QUALITY[chosen],
                "convert_seconds": None,
                "converting_disk_bytes": None,
            }


def _conversion_seconds(plan: Plan, target: ModelFootprint) -> float:
    """Forecasts the time to read the source, encode its experts at the default effort, and write the result."""
    speeds = machine_speeds(plan)
    weights = target.all_experts * 3 * target.layout.width * target.layout.inner
    moving = (plan.footprint.disk_bytes + target.disk_bytes) / speeds.disk
    return moving + weights * _CONVERSION_FLOPS[target.layout.name] / speeds.flops
