"""The conversion steps that write trunk.bin, which holds all the weights but the routed experts.

Its tensors are stored in the order of their source shards, so the file grows only as fast as shards can be deleted.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import Tensor, files, waste
from mlx_kimi.checkpoint.release import DRAFTING_BLOCK
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.convert import rounding
from mlx_kimi.convert.journal import Piece, write_piece
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.source import Source
from mlx_kimi.convert.steps import Step, StepContext
from mlx_kimi.convert.weights import relative_error, row_blocks, sum_of_squares
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.memplan.footprint import TrunkWeight
from mlx_kimi.quants import Affine, Dense, Encoding, Matrix, Symmetric
from mlx_kimi.utils import memory


class TrunkItem(NamedTuple):
    """One tensor to write into trunk.bin."""

    name: str  # the tensor's name in the source checkpoint
    source: Tensor
    target: Tensor  # the shape and encoding to write, with no extents
    offset: int  # the tensor's byte offset in trunk.bin

    @property
    def size(self) -> int:
        return self.target.encoding.nbytes(self.target.rows, self.target.cols)


@dataclass
class TrunkStep(Step):
    """Encodes the trunk tensors that come from one shard, or that span the same set of shards."""

    items: list[TrunkItem]
    searches: bool  # for the scales of 4-bit matrices

    def run(self, context: StepContext) -> tuple[list[Piece], float]:
        sums = np.zeros(2)  # the sum of squared errors, and the sum of squared weights

        def chunks(item: TrunkItem) -> Iterator[np.ndarray]:
            """Yield a tensor's codes a block of rows at a time, and then its scales, which are few enough to buffer."""
            encoding = item.target.encoding
            buffered = []
            reshaped = Tensor(item.target.shape, item.source.encoding, item.source.extents)
            for rows, weights in row_blocks(item.name, reshaped, context.kernels):
                weights = context.calibration.scale_trunk(item.name, rows, weights)
                encoded = _encode(weights, encoding, self.searches, context.calibration.importance(item.name))
                parts = [np.ascontiguousarray(part).ravel().view(np.uint8) for part in encoded]
                error = sum_of_squares(_decode(parts, encoding, weights.shape, context) - weights)
                sums[:] += error, sum_of_squares(weights)
                if not np.isfinite(sums).all():
                    raise CheckpointError(
                        f"{item.source.extents[0].path}: {item.name} has impossibly large weights. {files.REDOWNLOAD}"
                    )
                buffered.append(parts[1:])
                yield parts[0]
                context.advance(weights.size)
            yield from map(np.concatenate, zip(*buffered, strict=True))

        pieces = [write_piece(context.out / waste.TRUNK, item.offset, chunks(item)) for item in self.items]
        return pieces, relative_error(sums)


def _encode(weights: np.ndarray, encoding: Encoding, searches: bool, importance: np.ndarray | None) -> list[np.ndarray]:
    """Without calibration, an affine matrix gets the very bytes that loading would give it."""
    if isinstance(encoding, Symmetric):
        return rounding.to_symmetric(weights, encoding.bits, searches and encoding.bits == 4, importance)
    if isinstance(encoding, Affine) and encoding.bits == 4 and importance is not None:
        return rounding.to_affine(weights, encoding, importance)
    assert isinstance(encoding, Dense | Affine)
    return [memory.raw(part) for part in encoding.encode(mx.array(weights)).parts]


def _decode(parts: list[np.ndarray], encoding: Encoding, shape: tuple[int, ...], context: StepContext) -> np.ndarray:
    """Dequantize freshly encoded bytes, in order to measure their error."""
    rows, cols = shape
    arrays = (memory.from_bytes(data, *part) for data, part in zip(parts, encoding.parts(rows, cols), strict=True))
    matrix = Matrix(encoding, rows, cols, tuple(arrays))
    matrix = encoding.to_affine(matrix) if isinstance(encoding, Symmetric) else matrix
    return np.asarray(context.kernels.unpack(matrix))[:, :cols]


def _container_tensors(
    blueprint: Blueprint, matrices: dict[str, TrunkWeight], bits: int | None
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, the source tensor and the target tensor for everything in a container's trunk.bin."""
    source = blueprint.checkpoint
    for name, tensor in source.trunk.items():
        small = math.prod(tensor.shape) < waste.MIN_QUANTIZED_WEIGHTS
        if DRAFTING_BLOCK.fullmatch(name) and not small:
            continue  # Its norms stay, since mlx-lm's `sanitize` tells a release by them.
        encoding = tensor.encoding
        if bits and name in matrices and not small:
            encoding = Symmetric(matrices[name].bits_in_container(bits))
        elif not bits and not small and not isinstance(encoding, Dense):
            raise InputError(f"A container cannot hold {name} as it is stored, in {encoding.name}. Use --trunk-bits 8.")
        elif not isinstance(encoding, Dense) or (bits and is_kimi(source.config)):
            encoding = Dense(mx.float32)
        yield name, tensor, Tensor(tensor.shape, encoding, ())
    for name, tensor in source.vision.items():
        shape = tensor.shape
        if len(shape) > 2:  # WASTE's engine expects the patch kernel and the position grid as matrices.
            shape = (shape[0], math.prod(shape[1:])) if len(shape) == 4 else (tensor.rows, tensor.cols)
        keep_float = len(tensor.shape) <= 2 and (len(shape) == 1 or math.prod(shape) < waste.MIN_QUANTIZED_WEIGHTS)
        yield name, tensor, Tensor(shape, Dense(mx.float32) if keep_float else Symmetric(8), ())


def plan(source: Source, blueprint: Blueprint, settings: Settings) -> list[TrunkStep]:
    """Give every tensor its offset in trunk.bin, and group the tensors into steps by the shards that they come from."""
    matrices = blueprint.matrices()
    if settings.trunk_method == 1:
        matrices = {name: weight._replace(bits_in_4_bit_trunk=None) for name, weight in matrices.items()}
    tensors = list(_container_tensors(blueprint, matrices, settings.bits))
    if settings.trunk_only:
        trunk = source.checkpoint.trunk
        linears = set(blueprint.linear_paths().values())
        encodings = {name: weight.encoding_at(settings.bits) for name, weight in matrices.items() if name in linears}
        quantized = {name: encoding for name, encoding in encodings.items() if encoding != matrices[name].encoding}
        tensors = [(name, trunk[name], Tensor(trunk[name].shape, encoding, ())) for name, encoding in quantized.items()]
        if not tensors:
            raise InputError(
                f"--trunk-bits {settings.trunk_bits} quantizes nothing in {source.folder}. Run it as it is."
            )
    shards_of = {
        name: sorted({source.name_of(extent.path) for extent in tensor.extents}) for name, tensor, _ in tensors
    }
    tensors.sort(key=lambda entry: (shards_of[entry[0]][::-1], entry[0]))  # Sort by last shard, and then by name.
    steps: dict[tuple[str, ...], TrunkStep] = {}
    offset = 0
    for name, tensor, target in tensors:
        shards = shards_of[name]
        new_step = TrunkStep(f"trunk of {', '.join(shards)}", shards, 0, 0, [], settings.trunk_method > 1)
        step = steps.setdefault(tuple(shards), new_step)
        item = TrunkItem(name, tensor, target, offset)
        step.items.append(item)
        step.size += item.size
        step.weight_count += math.prod(tensor.shape)
        offset += item.size
    return list(steps.values())
