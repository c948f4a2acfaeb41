"""How well a model predicts a text, and how closely it follows a reference model."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.sampler import log_softmax
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import native
from mlx_kimi.text import Tokenizer
from mlx_kimi.utils import durable
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress, format_size

Loader = Callable[[], tuple[Model, Tokenizer]]


def predictions(model: Model, ids: list[int], window: int, progress: Progress) -> Iterator[np.ndarray]:
    """Log-probabilities, float32 [vocabulary], for each token but the first. Each window starts with no context."""
    for start in range(0, len(ids) - 1, window):
        inputs = ids[start : min(start + window, len(ids) - 1)]
        yield from map(log_softmax, native.floats(model(mx.array(inputs)[None]))[0])
        progress(start + len(inputs), len(ids) - 1)


def divergence(wanted: np.ndarray, got: np.ndarray) -> float:
    """KL(wanted ‖ got), in nats."""
    return float((np.exp(wanted) * (wanted - got)).sum(dtype=np.float64))


def _require_room(size: int) -> None:
    if size > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise InputError(
            f"Holding the predictions takes {format_size(size)}, and {folder} has {format_size(free)} free. "
            "Give --max-tokens, or set TMPDIR."
        )


@awake()
def evaluate(
    load: Loader, load_reference: Loader | None, text: str, window: int, max_tokens: int | None, progress: Progress
) -> dict[str, Any]:
    """The models are loaded one after the other, since two may not fit. The first one's predictions wait on disk."""

    def tokens(tokenizer: Tokenizer) -> list[int]:
        ids = tokenizer.encode(text)[: max_tokens and max_tokens + 1]
        if len(ids) < 2:
            raise InputError("The text has fewer than two tokens, so there is nothing to predict.")
        return ids

    def perplexity(logs: list[float]) -> float:
        return math.exp(-np.mean(logs))

    with durable.writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as held:
        model, tokenizer = load()
        with model:
            ids, logs, vocabulary = tokens(tokenizer), [], model.vocab_size
            if load_reference:
                _require_room(4 * vocabulary * len(ids))
            for row, token in zip(predictions(model, ids, window, progress), ids[1:], strict=True):
                logs.append(float(row[token]))
                if load_reference:
                    held.write(row.data)
        result = {"format_version": 1, "tokens": len(logs), "window": window, "perplexity": perplexity(logs)}
        if load_reference is None:
            return result
        model, tokenizer = load_reference()
        with model:
            if (tokens(tokenizer), model.vocab_size) != (ids, vocabulary):
                raise InputError("The reference has another vocabulary, so its predictions cannot be compared.")
            held.seek(0)
            logs, divergences, agreements = [], [], []
            for wanted, token in zip(predictions(model, ids, window, progress), ids[1:], strict=True):
                got = np.frombuffer(held.read(wanted.nbytes), np.float32)
                logs.append(float(wanted[token]))
                divergences.append(divergence(wanted, got))
                agreements.append(wanted.argmax() == got.argmax())
    return result | {
        "reference_perplexity": perplexity(logs),
        "kl_divergence": max(0.0, float(np.mean(divergences))),
        "kl_standard_error": float(np.std(divergences) / len(divergences) ** 0.5),
        "top1_agreement": float(np.mean(agreements)),
    }
