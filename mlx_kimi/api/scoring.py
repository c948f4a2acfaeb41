"""`score`: the log-probability of each of several continuations of one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_kimi.api.requests import PromptInput, make_request
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.scoring import score_continuations
from mlx_kimi.errors import ContextError, InputError
from mlx_kimi.text.tokenizer import Tokenizer, as_ids
from mlx_kimi.utils import ipython
from mlx_kimi.utils.awake import awake


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after a prompt. Logarithms are natural."""

    text: str
    logprob: float  # of the whole continuation
    tokens: list[int]
    token_logprobs: list[float]


@awake()
@ipython.brief_interrupt()
def score(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    continuations: Sequence[str | Sequence[int]],
    **options: Any,
) -> list[Score]:
    """Scores each continuation, given as text or as token ids, as what comes directly after `prompt`.

    The prompt is computed once, and the continuations share a forward pass as far as the plan has memory for them.
    A continuation is tokenized by itself, so it usually begins with a space. `options` are the chat template's: with
    `thinking=False`, the continuations of a chat are answers, and not the start of the reasoning.
    """
    if not isinstance(continuations, list | tuple):
        raise InputError("continuations must be a list, even of one.")
    encoded = [tokenizer.encode_piece(each) if isinstance(each, str) else as_ids(each) for each in continuations]
    request = make_request(model, tokenizer, prompt, **options)
    for number, ids in enumerate(encoded, 1):
        if not ids:
            raise InputError(f"Continuation {number} is empty.")
        model.runner.check_tokens(np.array(ids))
        if (needed := len(request.prompt.ids) + len(ids) - 1) > model.plan.context:
            size = f"needs {needed:,} tokens with continuation {number}"
            raise ContextError.for_prompt(size, needed, model.plan.context)
    scored = zip(encoded, score_continuations(model, request, encoded), strict=True)
    return [Score(tokenizer.decode(ids), sum(logprobs), ids, logprobs) for ids, logprobs in scored]
