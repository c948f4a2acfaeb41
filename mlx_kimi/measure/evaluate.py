"""`evaluate`: how well a model predicts a text, and how far those predictions are from another model's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mlx_kimi.engine.model import Model
from mlx_kimi.errors import InputError
from mlx_kimi.loading.load import load_model
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.measure.predictions import differences, perplexity, predictions, saved
from mlx_kimi.measure.trade_offs import SimulatedDecoding, fastest_within, measure_settings, usual_settings
from mlx_kimi.text import Tokenizer
from mlx_kimi.utils import ipython
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.options import OptionSet, number, option
from mlx_kimi.utils.text_files import MAX_CHARACTERS_PER_TOKEN, MAX_TEXT_BYTES, read_text
from mlx_kimi.utils.units import Progress

Loaded = tuple[Model, Tokenizer]
Loader = Callable[[], Loaded]


@dataclass(frozen=True)
class EvaluationOptions(OptionSet):
    """The docstring of `evaluate` describes these."""

    window: int = option(512, number(1, whole=True))
    max_tokens: int | None = option(None, number(1, whole=True))
    trade_offs: bool = False
    max_kl: float | None = option(None, number(0))

    @property
    def max_characters(self) -> int:
        """How much of a text can matter. The rest of a long book is neither read nor tokenized."""
        return MAX_TEXT_BYTES if self.max_tokens is None else MAX_CHARACTERS_PER_TOKEN * (self.max_tokens + 16)


def evaluate(
    model: Model | PathLike,
    tokenizer: Any = None,
    text: str | Path | None = None,
    *,
    reference: Loaded | PathLike | None = None,
    reference_trunk_bits: str | int = "auto",
    window: int = 512,
    max_tokens: int | None = None,
    trade_offs: bool = False,
    max_kl: float | None = None,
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
        trade_offs: Adds "settings", with the loss and the speed of several values of `experts_per_token` and
            `prefer_cached`. A model that is loaded with those options gets rows for its own and for exact routing.
        max_kl: Does the same, and adds "fastest", the fastest setting whose KL divergence is at most this.
    """
    evaluation = EvaluationOptions(window, max_tokens, trade_offs, max_kl)
    if text is None:
        tokenizer, text = None, tokenizer
    if not isinstance(text, str | Path) or isinstance(model, Model) != isinstance(tokenizer, Tokenizer):
        raise InputError("Give a loaded model, its tokenizer and a text, or a model's name and a text.")
    if unknown := load_options.keys() - (() if isinstance(model, Model) else LoadOptions.names()):
        raise InputError(f"{min(unknown)} is not an option of evaluate, or is one for a model that it loads itself.")
    load_options.setdefault("context", window)
    options = LoadOptions(**load_options)
    measured = (model, tokenizer) if isinstance(model, Model) else partial(load_model, model, options)
    other: Any = reference
    if not isinstance(reference, tuple | None):
        other = partial(load_model, reference, for_reference(options, reference_trunk_bits))
    content = read_text(text, evaluation.max_characters) if isinstance(text, Path) else text
    return measure(measured, other, content, evaluation, lambda done, total: None)


def for_reference(options: LoadOptions, trunk_bits: Any) -> LoadOptions:
    """Returns the options for the reference model, without those that are particular to the first model."""
    exact = replace(options, experts_per_token=None, prefer_cached=None)
    return replace(exact, trunk_bits=trunk_bits, kv_bits=None, mmproj=None, mirror=())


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
    options: EvaluationOptions,
    progress: Progress,
) -> dict[str, Any]:
    """Does the work of `evaluate`.

    With `load_reference`, it also compares the model's predictions with that model's. The two are loaded one after the
    other, since both may not fit in memory, and the first one's predictions are kept in a temporary file meanwhile.
    """

    def encode(tokenizer: Tokenizer) -> list[int]:
        ids = tokenizer.encode(text[: options.max_characters])
        if options.max_tokens is not None:
            ids = ids[: options.max_tokens + 1]  # The first token is not predicted.
        if len(ids) < 2:
            raise InputError("The text has fewer than two tokens, so there is nothing to predict.")
        return ids

    def predicted_by(model: Model) -> Any:
        chooser = SimulatedDecoding(model, model.routing) if model.routing.is_lossy else None
        return predictions(model, ids, options.window, progress, chooser)

    with ExitStack() as files:
        with _opened(load) as (model, tokenizer):
            ids = encode(tokenizer)
            vocab_size = model.vocab_size
            predicted = predicted_by(model)
            if load_reference:
                predicted = files.enter_context(saved(predicted, len(ids), vocab_size))
            result: dict[str, Any] = {"format_version": 1, "tokens": len(ids) - 1, "window": options.window}
            result["perplexity"] = perplexity(predicted, ids)
            result |= _trade_offs(model, ids, options, progress)
        if load_reference is None:
            return result
        with _opened(load_reference) as (model, tokenizer):
            if encode(tokenizer) != ids or model.vocab_size != vocab_size:
                raise InputError("The reference has another vocabulary, so its predictions cannot be compared.")
            references = files.enter_context(saved(predicted_by(model), len(ids), vocab_size))
        return result | {"reference_perplexity": perplexity(references, ids)} | differences(references, predicted)


def _trade_offs(model: Model, ids: list[int], options: EvaluationOptions, progress: Progress) -> dict[str, Any]:
    wants_range = options.trade_offs or options.max_kl is not None
    if not (wants_range or model.routing.is_lossy):
        return {}
    settings = [model.routing, *(usual_settings(model) if wants_range else ())]
    rows = measure_settings(model, ids, options.window, settings, progress)
    return {"settings": rows} | ({} if options.max_kl is None else {"fastest": fastest_within(rows, options.max_kl)})
