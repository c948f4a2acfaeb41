"""What a model would ask if its experts were converted to another encoding, and what that is known to cost."""

from dataclasses import replace

import mlx.core as mx

from mlx_kimi.checkpoint import waste
from mlx_kimi.checkpoint.waste_bank import HEADER
from mlx_kimi.errors import InputError
from mlx_kimi.experts.store import slot_size
from mlx_kimi.memplan.footprint import ModelFootprint, TrunkWeight
from mlx_kimi.quants import GGML, VQ, Affine, Dense, Encoding, ExpertLayout, Mxfp4, Symmetric, symmetric
from mlx_kimi.utils.units import round_up

_RUN = (Dense(mx.bfloat16), Affine(8, 64), Affine(4, 64), Mxfp4(), VQ(), VQ(4, 64, 6), VQ(2))
EXPERT_ENCODINGS: dict[str, Encoding] = {encoding.name: encoding for encoding in _RUN}
EXPERT_ENCODINGS |= {GGML[name].name: GGML[name] for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "Q2_K", "Q4_K")}

# Relative errors of the weights. Those of VQ4P and VQ2R are WASTE's; the affine ones are of Gaussian weights.
EXPERT_QUALITY = {
    "bfloat16": "no loss",
    "affine8": "0.5% weight error",
    "affine4": "9% weight error",
    "mxfp4": "K3's own; 12% weight error from bfloat16",
    "vq3r": "16% weight error; WASTE's has 20%",
    "vq4p": "2.7% more perplexity than vq3r",
    "vq2r": "33% weight error",
}
TRUNK_QUALITY: dict[object, str] = {
    "stored": "as stored",
    8: "0.6% weight error",
    6: "2.4% weight error",
    5: "5% weight error",
}
TRUNK_QUALITY |= {4: "10-12% weight error"}


def converted(footprint: ModelFootprint, name: str, trunk_bits: int | str) -> ModelFootprint:
    """VQ experts come in a WASTE container, whose trunk has 4 bits unless it is converted with 8."""
    encoding = EXPERT_ENCODINGS.get({"bf16": "bfloat16"}.get(str(name).lower(), str(name).lower()))
    if encoding is None:
        raise InputError(f"experts {name!r} is unknown. Choose from {', '.join(EXPERT_ENCODINGS)}.")
    if encoding.name == footprint.layout.name and not footprint.smaller_slots:
        return footprint
    layout = ExpertLayout.uniform(footprint.layout.width, footprint.layout.inner, encoding)
    size, weights = layout.nbytes, footprint.weights
    rest = footprint.disk_bytes - footprint.all_experts * footprint.expert_bytes
    if isinstance(encoding, VQ):
        size = round_up(HEADER.size + size, 4096)
        if not isinstance(footprint.layout.down, VQ):
            bits = 8 if trunk_bits in (5, 6, 8) else 4
            weights = tuple(w._replace(encoding=_in_container(w, bits)) for w in weights)
            at_8_bits = Symmetric(8).nbytes(1, footprint.table_weights + footprint.vision_weights)
            rest = sum(weight.nbytes() for weight in weights) + at_8_bits
    return replace(
        footprint,
        layout=layout,
        weights=weights,
        expert_bytes=size,
        slot_bytes=slot_size(size, 1),
        smaller_slots=(),
        disk_bytes=rest + footprint.all_experts * size,
        source_bytes=footprint.source_bytes or footprint.disk_bytes,
    )


def _in_container(weight: TrunkWeight, bits: int) -> Encoding:
    if weight.min_bits is None:
        return weight.encoding
    if weight.rows * weight.cols < waste.MIN_QUANTIZED_WEIGHTS or weight.cols % symmetric.GROUP:
        return Dense(mx.float32)
    return Symmetric(max(bits, weight.min_bits)).affine
