"""A model's predictions for a text, and how far two sets of them differ."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from mlx_kimi.engine.blocks import BatchEntry
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.sampler import log_softmax
from mlx_kimi.errors import InputError
from mlx_kimi.experts.lossy import Chooser
from mlx_kimi.kernels import native
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import Progress, format_size


def predictions(
    model: Model, ids: list[int], window: int, progress: Progress, chooser: Chooser | None = None
) -> Iterator[np.ndarray]:
    """Yields the model's prediction of each token of `ids` but the first, as float32 log-probabilities [vocabulary].

    The text is read in pieces of `window` tokens, and each piece starts with no context. Routing is exact, unless
    there is a `chooser`.
    """
    for start in range(0, len(ids) - 1, window):
        inputs = np.array(ids[start : min(start + window, len(ids) - 1)])
        model.runner.check_tokens(inputs)
        cache = model.make_cache()
        for chunk in np.split(inputs, model.runner.pass_ends(len(inputs))[:-1]):
            (logits,) = model.runner.run_pass([BatchEntry(chunk.tolist(), cache, len(chunk))], chooser=chooser)
            yield from map(log_softmax, native.floats(logits))
        progress(start + len(inputs), len(ids) - 1)


def divergence(reference: np.ndarray, predicted: np.ndarray) -> float:
    """Returns the Kullback-Leibler divergence KL(reference ‖ predicted) in nats, from two sets of log-probabilities."""
    return float((np.exp(reference) * (reference - predicted)).sum(dtype=np.float64))


def perplexity(predicted: Iterable[np.ndarray], ids: list[int]) -> float:
    return math.exp(
        -np.mean([logprobs[token] for logprobs, token in zip(predicted, ids[1:], strict=True)], dtype=float)
    )


def differences(references: Iterable[np.ndarray], predicted: Iterable[np.ndarray]) -> dict[str, float]:
    """Compares two models' predictions for one text."""
    pairs = zip(references, predicted, strict=True)
    divergences, agreements = np.array([(divergence(a, b), a.argmax() == b.argmax()) for a, b in pairs]).T
    return {
        "kl_divergence": max(0.0, float(divergences.mean())),
        "kl_standard_error": float(divergences.std() / len(divergences) ** 0.5),
        "top1_agreement": float(agreements.mean()),
    }


class SavedPredictions:
    """Predictions in a temporary file, since those of a long text do not fit in memory. Iterate as often as needed."""

    def __init__(self, file: IO[bytes], row_bytes: int) -> None:
        self._file = file
        self._row_bytes = row_bytes

    def __iter__(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while row := self._file.read(self._row_bytes):
            yield np.frombuffer(row, np.float32)


@contextmanager
def saved(predicted: Iterable[np.ndarray], count: int, vocab_size: int) -> Iterator[SavedPredictions]:
    folder = Path(tempfile.gettempdir())
    size, free = 4 * vocab_size * count, shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"Holding the predictions takes {format_size(size)}, and {folder} has {format_size(free)} free. "
            "Give --max-tokens, or set TMPDIR."
        )
    with durable.writing(folder), tempfile.TemporaryFile() as file:
        file.writelines(row.data for row in predicted)
        yield SavedPredictions(file, 4 * vocab_size)
