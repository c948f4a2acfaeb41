"""Writing trunk.bin. Its tensors lie in the order of their shards, so that it grows as those are consumed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import Tensor, files, waste
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.convert import rounding
from mlx_kimi.convert.journal import Piece, write_piece
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.source import Source
from mlx_kimi.convert.steps import Step, Workshop
from mlx_kimi.convert.weights import relative_error, row_blocks, squared
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.quants import Affine, Dense, Encoding, Matrix, Symmetric
from mlx_kimi.utils import memory


class Item(NamedTuple):
    name: str  # as the checkpoint has it
    source: Tensor
    target: Tensor  # its shape and encoding, with no extents
    offset: int

    @property
    def size(self) -> int:
        return self.target.encoding.nbytes(self.target.rows, self.target.cols)


@dataclass
class TrunkStep(Step):
    items: list[Item]

    def run(self, shop: Workshop) -> tuple[list[Piece], float]:
        sums = np.zeros(2)

        def chunks(item: Item) -> Iterator[np.ndarray]:
            """The codes as they are made, and then the scales, which are small enough to hold."""
            encoding, held = item.target.encoding, []
            reshaped = Tensor(item.target.shape, item.source.encoding, item.source.extents)
            for rows, weights in row_blocks(item.name, reshaped, shop.kernels):
                weights = shop.calibration.trunk(item.name, rows, weights)
                parts = [np.ascontiguousarray(part).ravel().view(np.uint8) for part in _encode(weights, encoding)]
                sums[:] += squared(_decoded(parts, encoding, weights.shape, shop) - weights), squared(weights)
                if not np.isfinite(sums).all():
                    raise CheckpointError(
                        f"{item.source.extents[0].path}: {item.name} has impossibly large weights. {files.AGAIN}"
                    )
                held.append(parts[1:])
                yield parts[0]
                shop.advance(weights.size)
            yield from map(np.concatenate, zip(*held, strict=True))

        pieces = [write_piece(shop.out / waste.TRUNK, item.offset, chunks(item)) for item in self.items]
        return pieces, relative_error(sums)


def _encode(weights: np.ndarray, encoding: Encoding) -> list[np.ndarray]:
    if isinstance(encoding, Symmetric):
        return rounding.to_symmetric(weights, encoding.bits)
    assert isinstance(encoding, Dense | Affine)
    return [memory.raw(part) for part in encoding.encode(mx.array(weights)).parts]


def _decoded(parts: list[np.ndarray], encoding: Encoding, shape: tuple[int, ...], shop: Workshop) -> np.ndarray:
    rows, cols = shape
    arrays = (memory.from_bytes(data, *part) for data, part in zip(parts, encoding.parts(rows, cols), strict=True))
    matrix = Matrix(encoding, rows, cols, tuple(arrays))
    matrix = encoding.to_affine(matrix) if isinstance(encoding, Symmetric) else matrix
    return np.asarray(shop.kernels.unpack(matrix))[:, :cols]


def _for_container(blueprint: Blueprint, bits: int | None) -> Iterator[tuple[str, Tensor, Tensor]]:
    source, least = blueprint.checkpoint, blueprint.min_bits()
    for name, tensor in source.trunk.items():
        small, encoding = math.prod(tensor.shape) < waste.SMALL, tensor.encoding
        if bits and name in least and not small:
            encoding = Symmetric(max(bits, least[name]))
        elif not bits and not small and not isinstance(encoding, Dense):
            raise InputError(f"A container cannot hold {name} as it is stored, in {encoding.name}. Use --trunk-bits 8.")
        elif not isinstance(encoding, Dense) or (bits and is_kimi(source.config)):
            encoding = Dense(mx.float32)
        yield name, tensor, Tensor(tensor.shape, encoding, ())
    for name, tensor in source.vision.items():
        shape = tensor.shape
        if len(shape) > 2:  # the patch kernel and the position grid, as the matrices that WASTE's engine expects
            shape = (shape[0], math.prod(shape[1:])) if len(shape) == 4 else (tensor.rows, tensor.cols)
        wide = len(tensor.shape) <= 2 and (len(shape) == 1 or math.prod(shape) < waste.SMALL)
        yield name, tensor, Tensor(shape, Dense(mx.float32) if wide else Symmetric(8), ())


def plan(source: Source, blueprint: Blueprint, settings: Settings) -> list[TrunkStep]:
    tensors = list(_for_container(blueprint, settings.bits))
    if settings.trunk_only:
        trunk, narrowed = source.checkpoint.trunk, blueprint.requantized(settings.bits)
        tensors = [(name, trunk[name], Tensor(trunk[name].shape, encoding, ())) for name, encoding in narrowed.items()]
        if not tensors:
            raise InputError(f"--trunk-bits {settings.trunk_bits} narrows nothing in {source.folder}. Run it as it is.")
    steps: dict[tuple[str, ...], TrunkStep] = {}
    placed, offset = [({source.name_of(x.path) for x in own.extents}, name, own, new) for name, own, new in tensors], 0
    for names, name, own, new in sorted(placed, key=lambda entry: (sorted(entry[0], reverse=True), entry[1])):
        shards, item = sorted(names), Item(name, own, new, offset)
        step = steps.setdefault(tuple(shards), TrunkStep(f"trunk of {', '.join(shards)}", shards, 0, 0, []))
        step.items.append(item)
        step.size, step.weights, offset = step.size + item.size, step.weights + math.prod(own.shape), offset + item.size
    return list(steps.values())
