"""What the rounding that `dtype="auto"` allows on Metal costs Granite, a real trained MoE, as its KL from float32.

    python scripts/granite_rounding.py TEXT [--model FOLDER]

Every expert takes the real 16-bit unpacking path on emulated Metal, however few rows it has. An M5's float32
products are imitated by cutting the operands of the trunk and of attention to 11 bits. All else runs on the C kernels.
"""

import sys
from collections.abc import Callable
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
from mlx_kimi.measure.evaluate import divergence, predictions
from mlx_kimi.quants import Matrix
from mlx_kimi.utils.text_files import read_text

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import emulator


def to_11_bits(array: mx.array) -> mx.array:
    """By truncation, which is the worse of the two ways that a chip might take."""
    return (array.view(mx.uint32) & 0xFFFFE000).view(mx.float32)


def unpack_experts(kernels: Kernels) -> None:
    kernels.experts = Designs(prefill="unpack").implementation


def cut_other_products(kernels: Kernels, expert_count: int) -> None:
    """Granite's bfloat16 weights have fewer bits already. Routers keep all of theirs, as on a Mac."""
    linear, attention = kernels.linear, kernels.attention

    def cut_linear(x: mx.array, matrix: Matrix) -> mx.array:
        return linear(x if matrix.rows == expert_count else to_11_bits(x), matrix)

    def cut_attention(q: mx.array, k: mx.array, v: mx.array, *others: Any) -> mx.array:
        return attention(*map(to_11_bits, (q, k, v)), *others)

    kernels.linear, kernels.attention = cut_linear, cut_attention


def divergences(model_name: str, text: str, tokens: int) -> np.ndarray:
    """For each token: the KL from float32 with both kinds of rounding."""
    model, tokenizer = load(model_name, context=WINDOW, trunk_bits="stored", dtype="float32", backend="cpu")
    ids = tokenizer.encode(text)[: tokens + 1]
    predict: Callable[[], Any] = lambda: predictions(model, ids, WINDOW, lambda done, total: None)  # noqa: E731
    with model:
        reference = list(predict())
        unpack_experts(model.kernels)
        cut_other_products(model.kernels, model.plan.footprint.experts)
        with emulator.emulated(), mock.patch.object(experts, "MIN_UNPACKED_ROWS", 1):
            return np.array(list(map(divergence, reference, predict())))


@click.command(help=__doc__)
@click.argument("text", type=Path)
@click.option("--model", default=GRANITE, help="Granite, or a conversion of it.")
@click.option("--tokens", default=2048)
def main(text: Path, model: str, tokens: int) -> None:
    kl = divergences(model, read_text(text), tokens)
    print(f"KL from float32 over {len(kl):,} tokens: {kl.mean():.5f} ± {kl.std() / len(kl) ** 0.5:.5f}")


if __name__ == "__main__":
    main()
