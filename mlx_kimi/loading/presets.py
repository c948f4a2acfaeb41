"""Presets: published models that can be planned for without any of their files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.checkpoint import Bank, Checkpoint, Extent, Record, Tensor
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.loading.parameters import parameters
from mlx_kimi.quants import GGML, Dense, Encoding, ExpertLayout

BFLOAT16 = Dense(mx.bfloat16)
TWO_BIT_EXPERTS = GGML["IQ2_XXS"], GGML["IQ2_XXS"], GGML["Q2_K"]  # gate, up and down in the usual 2-bit GGUF builds
_NO_FILE = Path()


@dataclass
class _AbsentBank(Bank):
    """A layer's experts that have sizes, but no bytes to read."""

    def record(self, expert: int) -> Record:
        return Record((Extent(_NO_FILE, 0, self.layout.nbytes),), ())

    def max_bytes_and_reads(self) -> tuple[int, int]:
        return self.layout.nbytes, 1

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        """There is nothing to check."""


class Preset(NamedTuple):
    """A published model's config and encodings."""

    config: dict[str, Any]
    make_network: Callable[[dict[str, Any]], nn.Module]  # builds the config's network, whose parameters give the shapes
    trunk: Encoding
    experts: tuple[Encoding, ...]  # of gate, up and down
    vision_weights: int = 0  # the number of weights in the vision encoder and its projector

    def as_checkpoint(self) -> Checkpoint:
        """Returns a checkpoint with this model's tensor shapes and sizes, and no files behind it."""
        network = self.make_network(self.config)
        banks: dict[int, Bank] = {
            module.layer: _AbsentBank(
                module.layer, module.count, ExpertLayout(module.width, module.inner, *self.experts)
            )
            for module in network.modules()
            if isinstance(module, StreamedExperts)
        }
        trunk = {parameter.name: self._tensor(parameter.shape) for parameter in parameters(network)}
        vision = {"vision_tower": self._tensor((self.vision_weights // 1024, 1024))} if self.vision_weights else {}
        return Checkpoint(_NO_FILE, self.config, trunk, vision, banks)

    def _tensor(self, shape: tuple[int, ...]) -> Tensor:
        is_quantizable = len(shape) > 1 and shape[-1] % 32 == 0
        tensor = Tensor(shape, self.trunk if is_quantizable else BFLOAT16, ())
        return replace(tensor, extents=(Extent(_NO_FILE, 0, tensor.encoding.nbytes(tensor.rows, tensor.cols)),))
