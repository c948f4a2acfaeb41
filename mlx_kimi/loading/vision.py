"""Sizes the vision tower and its projector for the planner, and loads them from a checkpoint."""

import math
import warnings
from contextlib import suppress
from itertools import chain

import mlx.core as mx

from mlx_kimi.checkpoint import Checkpoint, Tensor, files, trunk
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.vision import MERGE, VisionConfig
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError
from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.cases import KernelUse, attention_cases, matrix_cases
from mlx_kimi.kernels.check import self_check
from mlx_kimi.loading.parameters import parameters
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, TrunkWeight, VisionFootprint
from mlx_kimi.model.vision.encoder import PATCH_CHUNK, Vision
from mlx_kimi.quants import Dense

MIN_BITS = 8  # Quantizing the tower to fewer bits than this harms what the model sees.


def _weight(name: str, tensor: Tensor) -> TrunkWeight:
    """Describes a tensor for the planner. The patch embedding, and whatever is not a matrix, is held as float32."""
    if len(tensor.shape) != 2 or "patch_embed" in name:
        return TrunkWeight(tensor.rows, tensor.cols, Dense(mx.float32), None)
    return TrunkWeight(tensor.rows, tensor.cols, trunk.lossless_encoding(tensor), MIN_BITS)


def vision_footprint(source: Checkpoint) -> VisionFootprint:
    """Returns the memory and arithmetic that the vision tower needs. Without a tower, `weights` is empty."""
    config = VisionConfig()
    with suppress(Error):  # Text does not need a valid vision config, so the error is left for the first image.
        config = VisionConfig.from_dict(source.config)
    patches_per_token = MERGE**2
    # The floats that each patch of the image holds while the tower runs.
    pixels = 3 * config.patch_size**2
    hidden_states = 2 * config.vt_hidden_size
    queries_keys_values = 5 * config.qkv_hidden_size  # The keys and values are copied when their chunks are joined.
    rope_angles = config.qkv_hidden_size // config.vt_num_attention_heads
    # The further floats that each patch holds while its chunk goes through a block.
    block_temporaries = 6 * config.vt_intermediate_size + 6 * config.qkv_hidden_size
    return VisionFootprint(
        weights=tuple(_weight(name, tensor) for name, tensor in source.vision.items()),
        per_token=FLOAT32_BYTES * patches_per_token * (pixels + hidden_states + queries_keys_values + rope_angles),
        row=FLOAT32_BYTES * config.text_hidden_size,
        workspace=FLOAT32_BYTES * PATCH_CHUNK * block_temporaries,
        # Each pair of patches takes two products, for the score and for the value, of two operations a channel.
        pair_flops=4 * patches_per_token**2 * config.qkv_hidden_size * config.vt_num_hidden_layers,
    )


def load_vision_encoder(source: Checkpoint, kernels: Kernels, trunk_bits: int | None) -> Vision:
    """Reads the vision tower and its projector. They follow `trunk_bits`, but are never quantized below MIN_BITS."""
    config = VisionConfig.from_dict(source.config)
    matches_text_model = config.text_hidden_size == text_config(source.config)["hidden_size"]
    # The two-dimensional RoPE needs a head width that is a multiple of 4.
    if not matches_text_model or config.qkv_hidden_size % (4 * config.vt_num_attention_heads):
        raise CheckpointError(f"The vision_config of {source.folder} does not suit its text model. Restore the config.")
    tower = Vision(config, kernels)
    wanted = list(parameters(tower))
    if unused := sorted(source.vision.keys() - {parameter.name for parameter in wanted}):
        raise UnsupportedError(
            f"{source.folder} has vision tensors that its config does not call for, such as {unused[0]}."
        )
    head_width = config.qkv_hidden_size // config.vt_num_attention_heads
    use = KernelUse(
        trunk=list(dict.fromkeys(weight.encoding_at(trunk_bits) for weight in vision_footprint(source).weights)),
        unpacked=[tensor.encoding for tensor in source.vision.values()],
        head_widths=(head_width, head_width),
    )
    self_check(kernels, chain(matrix_cases(use), attention_cases(use)))
    for name, module, attribute, shape in wanted:
        tensor = source.vision.get(name)
        if tensor is None or not _has_shape(tensor, shape, may_reshape=bool(attribute)):
            raise CheckpointError(f"{source.folder} has no {name} of the shape {list(shape)}. {files.MISMATCH}")
        if attribute:
            module[attribute] = mx.contiguous(trunk.read_array(tensor).reshape(shape))
            mx.eval(module[attribute])
        else:
            module.set_matrix(trunk.read_matrix(tensor, _weight(name, tensor).encoding_at(trunk_bits), kernels.unpack))
    bits = min(getattr(tensor.encoding, "bits", MIN_BITS) for tensor in source.vision.values())
    if bits < MIN_BITS:
        warnings.warn(
            f"{source.folder} stores its vision tower at {bits} bits, which harms what the model sees. "
            "`mlx_kimi convert` keeps it at 8.",
            stacklevel=2,
        )
    return tower


def _has_shape(tensor: Tensor, shape: tuple[int, ...], may_reshape: bool) -> bool:
    return math.prod(tensor.shape) == math.prod(shape) if may_reshape else tensor.shape == shape
