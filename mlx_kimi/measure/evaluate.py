"""Measures a model's perplexity on a text, and how far its predictions are from those of a reference model."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.sampler import log_softmax
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import native
from mlx_kimi.loading.load import load_model
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.text import Tokenizer
from mlx_kimi.utils import durable, ipython
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.options import number
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import Progress, format_size

Loader = Callable[[], tuple[Model, Tokenizer]]
Loaded = tuple[Model, Tokenizer]


def predictions(model: Model, ids: list[int], window: int, progress: Progress) -> Iterator[np.ndarray]:
    """Yields the model's prediction of each token of `ids` but the first, as float32 log-probabilities [vocabulary].

    The text is read in pieces of `window` tokens, and each piece starts with no context.
    """
    for start in range(0, len(ids) - 1, window):
        inputs = ids[start : min(start + window, len(ids) - 1)]
        yield from map(log_softmax, native.floats(model(mx.array(inputs)[None]))[0])
        progress(start + len(inputs), len(ids) - 1)


def divergence(reference: np.ndarray, predicted: np.ndarray) -> float:
    """Returns the Kullback-Leibler divergence KL(reference ‖ predicted) in nats, from two sets of log-probabilities."""
    return float((np.exp(reference) * (reference - predicted)).sum(dtype=np.float64))


def _perplexity(log_probabilities: list[float]) -> float:
    return math.exp(-np.mean(log_probabilities))


def _require_temporary_space(size: int) -> None:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"Holding the predictions takes {format_size(size)}, and {folder} has {format_size(free)} free. "
            "Give --max-tokens, or set TMPDIR."
        )


def evaluate(
    model: Model | PathLike,
    tokenizer: Any = None,
    text: str | Path | None = None,
    *,
    reference: Loaded | PathLike | None = None,
    reference_trunk_bits: str | int = "auto",
    window: int = 512,
    max_tokens: int | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Measures a model's perplexity on a text, and returns what `mlx_kimi evaluate --json` prints.

    Call it as `evaluate(model, tokenizer, text)`, or as `evaluate(name, text)` to have the model loaded with
    `load_options` and closed again.

    Args:
        text: The text itself, or the `Path` of a file that has it.
        reference: A second model to compare the predictions with: its name, or what `load` returned.
        window: The text is cut into pieces of this many tokens, and each is predicted with no earlier context.
        max_tokens: Predicts only this many of the text's tokens.
    """
    if text is None:
        tokenizer, text = None, tokenizer
    if not isinstance(text, str | Path) or isinstance(model, Model) != isinstance(tokenizer, Tokenizer):
        raise InputError("Give a loaded model, its tokenizer and a text, or a model's name and a text.")
    if unknown := load_options.keys() - (() if isinstance(model, Model) else LoadOptions.names()):
        raise InputError(f"{min(unknown)} is not an option of evaluate, or is one for a model that it loads itself.")
    number(1, whole=True)(window, "window")
    if max_tokens is not None:
        number(1, whole=True)(max_tokens, "max_tokens")
    load_options.setdefault("context", window)
    options = LoadOptions(**load_options)
    measured = (model, tokenizer) if isinstance(model, Model) else partial(load_model, model, options)
    other: Any = reference
    if not isinstance(reference, tuple | None):
        other = partial(load_model, reference, for_reference(options, reference_trunk_bits))
    content = read_text(text) if isinstance(text, Path) else text
    return measure(measured, other, content, window, max_tokens, lambda done, total: None)


def for_reference(options: LoadOptions, trunk_bits: Any) -> LoadOptions:
    """Returns the options for the reference model, without those that are particular to the first model."""
    return replace(options, trunk_bits=trunk_bits, kv_bits=None, mmproj=None, mirror=())


@contextmanager
def _opened(source: Loader | Loaded) -> Iterator[Loaded]:
    """Yields a model and its tokenizer. A model that is loaded here is closed again."""
    model, tokenizer = source() if callable(source) else source
    with model if callable(source) else nullcontext():
        yield model, tokenizer


@awake()
@ipython.brief_interrupt()
def measure(
    load: Loader | Loaded,
    load_reference: Loader | Loaded | None,
    text: str,
    window: int,
    max_tokens: int | None,
    progress: Progress,
) -> dict[str, Any]:
    """Does the work of `evaluate`.

    With `load_reference`, it also compares the model's predictions with that model's. The two are loaded one after the
    other, since both may not fit in memory, and the first one's predictions are kept in a temporary file meanwhile.
    """

    def encode(tokenizer: Tokenizer) -> list[int]:
        ids = tokenizer.encode(text)
        if max_tokens is not None:
            ids = ids[: max_tokens + 1]  # The first token is not predicted.
        if len(ids) < 2:
            raise InputError("The text has fewer than two tokens, so there is nothing to predict.")
        return ids

    with durable.writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as saved_predictions:
        with _opened(load) as (model, tokenizer):
            ids = encode(tokenizer)
            vocab_size = model.vocab_size
            if load_reference:
                _require_temporary_space(4 * vocab_size * len(ids))
            logprobs = []
            for predicted, token in zip(predictions(model, ids, window, progress), ids[1:], strict=True):
                logprobs.append(float(predicted[token]))
                if load_reference:
                    saved_predictions.write(predicted.data)
        result = {"format_version": 1, "tokens": len(logprobs), "window": window, "perplexity": _perplexity(logprobs)}
        if load_reference is None:
            return result

        with _opened(load_reference) as (model, tokenizer):
            if encode(tokenizer) != ids or model.vocab_size != vocab_size:
                raise InputError("The reference has another vocabulary, so its predictions cannot be compared.")
            saved_predictions.seek(0)
            reference_logprobs, divergences, agreements = [], [], []
            for reference, token in zip(predictions(model, ids, window, progress), ids[1:], strict=True):
                predicted = np.frombuffer(saved_predictions.read(reference.nbytes), np.float32)
                reference_logprobs.append(float(reference[token]))
                divergences.append(divergence(reference, predicted))
                agreements.append(reference.argmax() == predicted.argmax())
    return result | {
        "reference_perplexity": _perplexity(reference_logprobs),
        "kl_divergence": max(0.0, float(np.mean(divergences))),
        "kl_standard_error": float(np.std(divergences) / len(divergences) ** 0.5),
        "top1_agreement": float(np.mean(agreements)),
    }
