"""Measures the accuracy lost to the rounding that `dtype="auto"` allows on Metal, as a KL divergence from float32.

    python scripts/granite_rounding.py TEXT [--model FOLDER]

The model is Granite, a small trained MoE, and TEXT is a text file. Two kinds of rounding are applied. Every expert is
dequantized to 16 bits by the real Metal kernels on the emulator, however few tokens it gets. And an M5's float32 matrix
products are imitated by cutting the inputs of attention and of the other linear layers to 11 significant bits. All the
rest runs on the C kernels.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import click
import mlx.core as mx
import numpy as np
from granite_table import GRANITE, WINDOW

from mlx_kimi import load
from mlx_kimi.kernels import Kernels, experts
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.measure.predictions import divergence, predictions
from mlx_kimi.quants import Matrix
from mlx_kimi.utils.text_files import read_text

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import emulator


def to_11_bits(array: mx.array) -> mx.array:
    """Truncates float32 values to 11 significant bits. A chip might round instead, which would lose less."""
    return (array.view(mx.uint32) & 0xFFFFE000).view(mx.float32)


def unpack_experts(kernels: Kernels) -> None:
    """Makes the experts use the Metal kernels that dequantize their weights to 16 bits before multiplying."""
    kernels.experts = Designs(prefill="unpack").implementation


def cut_other_products(kernels: Kernels, expert_count: int) -> None:
    """Makes attention and the linear layers cut their inputs to 11 bits.

    Granite's bfloat16 weights already have fewer bits. The routers keep full precision, as they do on a Mac.
    """
    linear, attention = kernels.linear, kernels.attention

    def cut_linear(x: mx.array, matrix: Matrix) -> mx.array:
        return linear(x if matrix.rows == expert_count else to_11_bits(x), matrix)

    def cut_attention(q: mx.array, k: mx.array, v: mx.array, *others: Any) -> mx.array:
        return attention(*map(to_11_bits, (q, k, v)), *others)

    kernels.linear, kernels.attention = cut_linear, cut_attention


def divergences(model_name: str, text: str, tokens: int) -> np.ndarray:
    """Returns each token's KL divergence between the predictions in float32 and those with both kinds of rounding."""
    model, tokenizer = load(model_name, context=WINDOW, trunk_bits="stored", dtype="float32", backend="cpu")
    ids = tokenizer.encode(text)[: tokens + 1]

    def predict() -> Iterator[Any]:
        return predictions(model, ids, WINDOW, lambda done, total: None)

    with model:
        reference = list(predict())
        unpack_experts(model.kernels)
        cut_other_products(model.kernels, model.plan.footprint.experts)
        with emulator.emulated(), mock.patch.object(experts, "MIN_UNPACKED_ROWS", 1):
            return np.array(list(map(divergence, reference, predict())))


@click.command(help=__doc__)
@click.argument("text", type=Path)
@click.option("--model", default=GRANITE, help="Granite's Hub id or folder, or a folder converted from it.")
@click.option("--tokens", default=2048, help="How many tokens of the text to score.")
def main(text: Path, model: str, tokens: int) -> None:
    kl = divergences(model, read_text(text), tokens)
    print(f"KL from float32 over {len(kl):,} tokens: {kl.mean():.5f} ± {kl.std() / len(kl) ** 0.5:.5f}")


if __name__ == "__main__":
    main()
