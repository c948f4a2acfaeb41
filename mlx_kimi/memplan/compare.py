"""Expert encodings and trunk widths, side by side."""

from dataclasses import replace
from typing import Any

from mlx_kimi.memplan.encodings import EXPERT_QUALITY, TRUNK_QUALITY, converted
from mlx_kimi.memplan.options import TRUNK_BITS
from mlx_kimi.memplan.plan import Plan

_KEYS = ("fits", "disk_bytes", "trunk_bytes", "expert_cache_bytes", "hit_rate", "decode_tps", "prefill_tps")


def compare(plan: Plan) -> list[dict[str, Any]]:
    """`plan` is of the model as it is stored. Encodings larger than its own are left out."""
    rows, own = [], plan.footprint
    for name in dict.fromkeys([own.layout.name, "mxfp4", "vq3r", "vq4p", "vq2r"]):
        seen = set()
        for bits in ("stored", *TRUNK_BITS) if name == own.layout.name else TRUNK_BITS:
            footprint = own if name == own.layout.name else converted(own, name, bits)
            other = Plan.make(footprint, plan.machine, replace(plan.options, trunk_bits=bits))
            if footprint.layout.nbytes <= own.layout.nbytes * 1.01 and other.trunk_bytes not in seen:
                seen.add(other.trunk_bytes)
                row = {"experts": name, "trunk_bits": bits} | {key: getattr(other, key) for key in _KEYS}
                rows.append(
                    row
                    | {"expert_quality": EXPERT_QUALITY.get(name, "as stored"), "trunk_quality": TRUNK_QUALITY[bits]}
                )
    return rows
