"""A small model that drafts. mlx-lm loads it, and it stays whole in memory."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlx_kimi.configs.common import CACHE_STEP
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.kernels import Kernels
from mlx_kimi.memplan.sizes import DRAFT_ROWS, DRAFT_WINDOW, TOKENIZER
from mlx_kimi.model.hosted.model import Head, TiedEmbedding
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.text_files import as_plain_utf8


def open_draft(folder: Path) -> tuple[nn.Module, int, int]:
    """The network, whose weights are not read yet, the bytes that it takes when it runs, and its vocabulary's size."""
    try:
        with as_plain_utf8(folder) as plain:
            network, _ = load_model(plain, lazy=True)
        cache = make_prompt_cache(network)
        vocab_size = network(mx.zeros((1, CACHE_STEP), mx.int32), cache=cache).shape[-1]  # a graph that is never run
    except Exception as error:  # mlx-lm's code, on files that nobody has checked
        reason = " ".join(str(error).split())[:200]
        raise UnsupportedError(
            f"mlx-lm cannot run the draft model {folder} ({reason}). Give a small model in safetensors."
        ) from error
    weights = sum(array.nbytes for _, array in tree_flatten(network.parameters()))
    caches = 4 * sum(layer.nbytes for layer in cache) * DRAFT_WINDOW // CACHE_STEP  # two copies, perhaps as float32
    return network, weights + caches + (8 * DRAFT_ROWS + TOKENIZER) * vocab_size, vocab_size


def fill_draft(network: nn.Module, kernels: Kernels) -> None:
    """Reads the weights. On a CPU its products become ours, since MLX's would be slower than the large model."""
    mx.eval(network.parameters())
    ours = []
    for path, module in network.named_modules() if kernels.backend == "cpu" else ():
        if type(module) in (nn.Linear, nn.Embedding):
            rows, cols = module.weight.shape
            kind = TiedEmbedding if isinstance(module, nn.Embedding) else Head if path.endswith("lm_head") else Linear
            new = kind(cols, rows, kernels)
            new.hold(Matrix(Dense(module.weight.dtype), rows, cols, (mx.contiguous(module.weight),)))
            new.dtype, new.wanted = mx.float32, np.array([-1])
            if "bias" in module:
                new.bias = module.bias
            ours.append((path, new))
    if ours:
        network.update_modules(tree_unflatten(ours))
    mx.eval(network.parameters())
