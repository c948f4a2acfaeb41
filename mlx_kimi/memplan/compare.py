"""The table of `plan --compare`: the same model, planned with other expert encodings and other `trunk_bits`."""

from dataclasses import replace
from typing import Any

from mlx_kimi.memplan.encodings import EXPERT_QUALITY, TRUNK_QUALITY, converted
from mlx_kimi.memplan.options import TRUNK_BITS
from mlx_kimi.memplan.plan import Plan

_PLAN_COLUMNS = ("fits", "disk_bytes", "trunk_bytes", "expert_cache_bytes", "hit_rate", "decode_tps", "prefill_tps")


def compare(plan: Plan) -> list[dict[str, Any]]:
    """Returns a row of sizes and speeds for each combination of expert encoding and `trunk_bits`.

    `plan` must be for the model as it is stored. Encodings that are larger than the stored one are left out, and so is
    a `trunk_bits` that gives the same trunk size as an earlier one.
    """
    stored = plan.footprint
    rows = []
    for encoding in dict.fromkeys([stored.layout.name, "mxfp4", "vq3r", "vq4p", "vq2r"]):
        is_stored = encoding == stored.layout.name
        bit_choices: tuple[Any, ...] = ("stored", *TRUNK_BITS) if is_stored else TRUNK_BITS
        seen_trunk_sizes = set()
        for bits in bit_choices:
            footprint = stored if is_stored else converted(stored, encoding, bits)
            variant = Plan.make(footprint, plan.machine, replace(plan.options, trunk_bits=bits))
            if footprint.layout.nbytes > stored.layout.nbytes * 1.01 or variant.trunk_bytes in seen_trunk_sizes:
                continue
            seen_trunk_sizes.add(variant.trunk_bytes)
            rows.append(
                {
                    "experts": encoding,
                    "trunk_bits": bits,
                    **{column: getattr(variant, column) for column in _PLAN_COLUMNS},
                    "expert_quality": EXPERT_QUALITY.get(encoding, "as stored"),
                    "trunk_quality": TRUNK_QUALITY[bits],
                }
            )
    return rows
