"""K3's vision tower, matched with a checkpoint."""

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
from mlx_kimi.memplan.footprint import TrunkWeight, VisionFootprint
from mlx_kimi.model.vision.encoder import PATCH_CHUNK, Vision
from mlx_kimi.quants import Dense

MIN_BITS = 8


def _weight(name: str, tensor: Tensor) -> TrunkWeight:
    if len(tensor.shape) != 2 or "patch_embed" in name:
        return TrunkWeight(tensor.rows, tensor.cols, Dense(mx.float32), None)
    return TrunkWeight(tensor.rows, tensor.cols, trunk.lossless_encoding(tensor), MIN_BITS)


def vision_footprint(source: Checkpoint) -> VisionFootprint:
    c = VisionConfig()
    with suppress(Error):  # which the first image will raise, since text needs none of this
        c = VisionConfig.from_dict(source.config)
    patch = (
        3 * c.patch_size**2
        + 2 * c.vt_hidden_size
        + 5 * c.qkv_hidden_size
        + c.qkv_hidden_size // c.vt_num_attention_heads
    )
    return VisionFootprint(
        weights=tuple(_weight(name, tensor) for name, tensor in source.vision.items()),
        per_token=4 * MERGE**2 * patch,
        row=4 * c.text_hidden_size,
        workspace=4 * PATCH_CHUNK * (6 * c.vt_intermediate_size + 6 * c.qkv_hidden_size),
        pair_flops=4 * MERGE**4 * c.qkv_hidden_size * c.vt_num_hidden_layers,
    )


def load_vision_encoder(source: Checkpoint, kernels: Kernels, trunk_bits: int | None) -> Vision:
    config = VisionConfig.from_dict(source.config)
    if config.text_hidden_size != text_config(source.config)["hidden_size"] or config.qkv_hidden_size % (
        4 * config.vt_num_attention_heads
    ):
        raise CheckpointError(f"The vision_config of {source.folder} does not suit its text model. Restore the config.")
    tower = Vision(config, kernels)
    wanted = list(parameters(tower))
    if unused := sorted(source.vision.keys() - {parameter.name for parameter in wanted}):
        raise UnsupportedError(
            f"{source.folder} has vision tensors that its config does not call for, such as {unused[0]}."
        )
    use = KernelUse(
        trunk=list(dict.fromkeys(weight.encoding_at(trunk_bits) for weight in vision_footprint(source).weights)),
        unpacked=[tensor.encoding for tensor in source.vision.values()],
        head_widths=(head_width := config.qkv_hidden_size // config.vt_num_attention_heads, head_width),
    )
    self_check(kernels, chain(matrix_cases(use), attention_cases(use)))
    for name, module, attribute, shape in wanted:
        tensor = source.vision.get(name)
        if tensor is None or (math.prod(tensor.shape) != math.prod(shape) if attribute else tensor.shape != shape):
            raise CheckpointError(f"{source.folder} has no {name} of the shape {list(shape)}. {files.REDOWNLOAD}")
        if attribute:
            module[attribute] = mx.contiguous(trunk.read_array(tensor).reshape(shape))
            mx.eval(module[attribute])
        else:
            module.hold(trunk.read_matrix(tensor, _weight(name, tensor).encoding_at(trunk_bits), kernels.unpack))
    if (bits := min(getattr(tensor.encoding, "bits", MIN_BITS) for tensor in source.vision.values())) < MIN_BITS:
        warnings.warn(
            f"{source.folder} stores its vision tower at {bits} bits, which harms what the model sees. "
            "`mlx_kimi convert` keeps it at 8.",
            stacklevel=2,
        )
    return tower
