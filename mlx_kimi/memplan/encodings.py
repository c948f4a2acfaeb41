"""Predicts a model's footprint with its experts converted to another encoding, and lists what each costs in quality."""

from dataclasses import replace

import mlx.core as mx

from mlx_kimi.checkpoint import waste
from mlx_kimi.checkpoint.waste_bank import HEADER
from mlx_kimi.errors import InputError
from mlx_kimi.experts.store import slot_size
from mlx_kimi.memplan.footprint import ModelFootprint, TrunkWeight
from mlx_kimi.quants import GGML, VQ, Affine, Dense, Encoding, ExpertLayout, Mxfp4, Symmetric, symmetric
from mlx_kimi.utils.units import round_up

# The encodings that `plan(experts=...)` accepts, by name.
EXPERT_ENCODINGS: dict[str, Encoding] = {
    encoding.name: encoding
    for encoding in (Dense(mx.bfloat16), Affine(8, 64), Affine(4, 64), Mxfp4(), VQ(), VQ(4, 64, 6), VQ(2))
}
EXPERT_ENCODINGS |= {GGML[name].name: GGML[name] for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "Q2_K", "Q4_K")}

# What each encoding loses, as shown to users. "Weight error" is the relative error of the quantized weights.
# The figures for VQ4P and VQ2R are the WASTE engine's. The affine ones are for Gaussian weights.
EXPERT_QUALITY = {
    "bfloat16": "no loss",
    "affine8": "0.5% weight error",
    "affine4": "9% weight error",
    "mxfp4": "no loss for K3; 12% weight error from bfloat16",
    "vq3r": "16% weight error; 20% if WASTE converts",
    "vq4p": "2.7% more perplexity than vq3r",
    "vq2r": "30% weight error; 33% if WASTE converts",
}
TRUNK_QUALITY: dict[object, str] = {
    "stored": "as stored",
    8: "0.6% weight error",
    6: "2.4% weight error",
    5: "5% weight error",
    4: "10-12% weight error",
}


def converted(footprint: ModelFootprint, name: str, trunk_bits: int | str) -> ModelFootprint:
    """Returns the footprint that the model would have with its experts in the encoding called `name`.

    Vector-quantized (VQ) experts come in a container, the WASTE engine's model format, which quantizes the trunk too:
    to 8 bits if `trunk_bits` is 5, 6 or 8, and otherwise to 4.
    """
    key = str(name).lower()
    encoding = EXPERT_ENCODINGS.get("bfloat16" if key == "bf16" else key)
    if encoding is None:
        raise InputError(f"experts {name!r} is unknown. Choose from {', '.join(EXPERT_ENCODINGS)}.")
    if encoding.name == footprint.layout.name and not footprint.smaller_slots:
        return footprint
    layout = ExpertLayout.uniform(footprint.layout.width, footprint.layout.inner, encoding)
    expert_bytes = layout.nbytes
    weights = footprint.weights
    non_expert_bytes = footprint.disk_bytes - footprint.all_experts * footprint.expert_bytes
    if isinstance(encoding, VQ):
        expert_bytes = round_up(HEADER.size + expert_bytes, 4096)
        if not isinstance(footprint.layout.down, VQ):  # The model is not in a container yet.
            bits = 8 if trunk_bits in (5, 6, 8) else 4
            weights = tuple(_in_container(weight, bits) for weight in weights)
            embedding_and_vision_bytes = Symmetric(8).nbytes(1, footprint.table_weights + footprint.vision_weights)
            non_expert_bytes = sum(weight.nbytes() for weight in weights) + embedding_and_vision_bytes
    return replace(
        footprint,
        layout=layout,
        weights=weights,
        expert_bytes=expert_bytes,
        slot_bytes=slot_size(expert_bytes, 1),
        smaller_slots=(),
        disk_bytes=non_expert_bytes + footprint.all_experts * expert_bytes,
        source_bytes=footprint.source_bytes or footprint.disk_bytes,
    )


def _in_container(weight: TrunkWeight, bits: int) -> TrunkWeight:
    kept_bits = weight.bits_in_4_bit_trunk and 8
    return weight._replace(encoding=_encoding_in_container(weight, bits), bits_in_4_bit_trunk=kept_bits)


def _encoding_in_container(weight: TrunkWeight, bits: int) -> Encoding:
    """Returns the encoding that `weight` has once it is loaded from a container whose trunk has `bits` bits."""
    if weight.min_bits is None:
        return weight.encoding
    if weight.rows * weight.cols < waste.MIN_QUANTIZED_WEIGHTS or weight.cols % symmetric.GROUP:
        return Dense(mx.float32)
    return Symmetric(weight.bits_in_container(bits)).affine
