"""Loading a draft model's network with mlx-lm. This is a module of its own because importing mlx-lm takes seconds."""

from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlx_kimi.configs.common import CACHE_STEP
from mlx_kimi.engine.speculative.drafters import DRAFT_ROWS, DRAFT_WINDOW
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.kernels import Kernels
from mlx_kimi.memplan.sizes import TOKENIZER_BYTES_PER_TOKEN
from mlx_kimi.model.hosted.model import Head, TiedEmbedding
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.text_files import as_plain_utf8


class LazyNetwork(NamedTuple):
    """A network whose weights have not been read yet."""

    network: nn.Module
    nbytes: int  # the memory that it takes when it runs
    vocab_size: int


def open_network(folder: Path) -> LazyNetwork:
    try:
        with as_plain_utf8(folder) as plain:
            network, _ = load_model(plain, lazy=True)
        cache = make_prompt_cache(network)
        # This graph is never run. Building it gives the shapes of the logits and of the cache.
        vocab_size = network(mx.zeros((1, CACHE_STEP), mx.int32), cache=cache).shape[-1]
    except Exception as error:  # this is mlx-lm's code, on files that nobody has checked
        reason = " ".join(str(error).split())[:200]
        raise UnsupportedError(
            f"mlx-lm cannot run the draft model {folder} ({reason}). Give a small model in safetensors."
        ) from error
    weights = sum(array.nbytes for _, array in tree_flatten(network.parameters()))
    caches = 4 * sum(layer.nbytes for layer in cache) * DRAFT_WINDOW // CACHE_STEP  # two copies, perhaps as float32
    logits_and_tokenizer = (8 * DRAFT_ROWS + TOKENIZER_BYTES_PER_TOKEN) * vocab_size
    return LazyNetwork(network, weights + caches + logits_and_tokenizer, vocab_size)


def read_weights(network: nn.Module, kernels: Kernels) -> None:
    """Reads the weights. On a CPU the linear layers become ours, since MLX's would be slower than the target model."""
    mx.eval(network.parameters())
    if kernels.backend != "cpu":
        return
    replacements = [
        (path, _with_our_kernels(path, module, kernels))
        for path, module in network.named_modules()
        if type(module) in (nn.Linear, nn.Embedding)
    ]
    if replacements:
        network.update_modules(tree_unflatten(replacements))
    mx.eval(network.parameters())


def _with_our_kernels(path: str, module: nn.Module, kernels: Kernels) -> Linear:
    rows, cols = module.weight.shape
    kind = Head if path.endswith("lm_head") else Linear
    layer = (TiedEmbedding if isinstance(module, nn.Embedding) else kind)(cols, rows, kernels)
    layer.set_matrix(Matrix(Dense(module.weight.dtype), rows, cols, (mx.contiguous(module.weight),)))
    layer.dtype = mx.float32
    layer.logit_rows = np.array([-1])
    if "bias" in module:
        layer.bias = module.bias
    return layer
