"""`batch_generate` and `stream_batch`: several prompts, which share each forward pass and each read of an expert."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from mlx_kimi.api.generate import attaching_partial
from mlx_kimi.api.prompt_cache import Turn
from mlx_kimi.api.requests import PromptInput, make_request
from mlx_kimi.engine.engine import Engine
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Completion, Step
from mlx_kimi.engine.request import Request
from mlx_kimi.errors import CheckpointError, Error, GPUError, InputError, RankError
from mlx_kimi.experts import Stats
from mlx_kimi.memplan.options import MAX_BATCH
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils import ipython
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.options import number

DEFAULT_BATCH = 8
# When this many requests in a row fail in the model, with no token in between, the model or its drive is at fault.
# The other prompts would each take a forward pass only to fail too.
MAX_MODEL_FAILURES = 8

IndexedSteps = Generator[tuple[int, Step], None, None]


@dataclass(frozen=True)
class BatchResponse:
    """The replies to a batch. Each list has an item for each prompt, in the prompts' order."""

    texts: list[str]
    reasoning: list[str]
    tool_calls: list[list[dict[str, Any]]]
    token_ids: list[list[int]]
    finish_reasons: list[str]
    stats: Stats  # the expert cache's, during this batch
    caches: list[list[Any]] | None = None  # with `return_prompt_caches`: a `prompt_cache` to continue each reply with


def stream_batch(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[PromptInput],
    max_tokens: int | Sequence[int | None] | None = None,
    *,
    batch: int | None = None,
    each: Sequence[Mapping[str, Any]] | None = None,
    **options: Any,
) -> IndexedSteps:
    """Yields a prompt's index and a `Step`, for each token of each reply. Each reply is what it would be alone.

    If a reply fails, the others go on, and the first error is raised once they have ended.

    Args:
        max_tokens: One limit for all the prompts, or a list with one for each.
        batch: The most replies to generate at a time. None means the `batch` given to `load`, or else eight.
        each: A dict of options for each prompt, such as its `seed`, which override `options`.
        options: The options of `stream_generate`, for all the prompts.
    """
    if not isinstance(prompts, list | tuple):
        raise InputError("prompts must be a list, even of one.")
    limits = max_tokens if isinstance(max_tokens, list | tuple) else [max_tokens] * len(prompts)
    each = [{}] * len(prompts) if each is None else each
    if not isinstance(each, list | tuple) or not all(isinstance(overrides, Mapping) for overrides in each):
        raise InputError("each must be a list, with a dict of options for each prompt.")
    if not len(limits) == len(each) == len(prompts):
        raise InputError(f"There are {len(prompts)} prompts. A list for max_tokens or each needs as many items.")
    if any(overrides.get("draft_model") is not None for overrides in each):  # the plan has room for only one
        raise InputError("draft_model must be the same for the whole batch. Give it as an option, and not in each.")
    given = list(zip(prompts, limits, each, strict=True))

    def prompt_at(index: int) -> tuple[PromptInput, dict[str, Any]]:
        prompt, limit, overrides = given[index]
        return prompt, {"max_tokens": limit, **options, **overrides}

    return stream_prompts(model, tokenizer, prompt_at, len(given), batch)


def stream_prompts(
    model: Model,
    tokenizer: Tokenizer,
    prompt_at: Callable[[int], tuple[Any, dict[str, Any]]],
    count: int,
    batch: int | None,
) -> IndexedSteps:
    """Does the work of `stream_batch`, and holds only the requests that are running or are next.

    So most are made twice: now, so that a bad one shows before any work, and again when its turn is near. `prompt_at`
    returns a prompt and its options.
    """

    def request_for(index: int) -> Request:
        prompt, options = prompt_at(index)
        if not model.runner.can_restore_cache and options.get("draft_model") is None:
            options.setdefault("draft", "off")  # such a model cannot draft, so a batch ignores the load's drafter
        return make_request(model, tokenizer, prompt, **options)

    if batch is None:
        batch = model.governor.loaded_batch if model.governor.loaded_batch > 1 else DEFAULT_BATCH
    max_batch = min(number(1, MAX_BATCH, whole=True)(batch, "batch"), count)
    first = deque[Request]()
    for index in range(count):
        try:
            request = request_for(index)
            model.governor.reserve_for_images(request.prompt)  # before the batch borrows the spare memory
            model.governor.hash_images(request.prompt)
        except InputError as error:
            raise InputError(f"Prompt {index + 1} of {count}: {error}") from error
        if index < max_batch:
            first.append(request)
    return _steps(model, tokenizer, first, request_for, count)


def _steps(
    model: Model, tokenizer: Tokenizer, first: deque[Request], request_for: Callable[[int], Request], count: int
) -> IndexedSteps:
    first_error: Exception | None = None
    model_failures = 0
    upcoming = iter(range(count))
    indices = {}  # by the id of each unfinished request
    with awake(), ipython.brief_interrupt(), Engine(model, tokenizer, len(first)) as engine:
        size = engine.max_batch
        if size > 1 and model.plan.prefix_cache_room(*(len(request.prompt.ids) for request in first)) < 0:
            warnings.warn(
                f"There is no room for {size} replies at once. Load the model with batch {size}.", stacklevel=2
            )
        while model_failures < MAX_MODEL_FAILURES:
            while engine.num_waiting < size and (index := next(upcoming, None)) is not None:
                try:
                    indices[engine.add(first.popleft() if first else request_for(index))] = index
                except Error as error:  # such as for an image that has been deleted by now
                    if index == 0:
                        raise
                    first_error = first_error or error
            if not engine.has_unfinished:
                break
            for request_id, result in engine.step():
                if isinstance(result, Step):
                    model_failures = 0
                    yield indices.pop(request_id) if result.finish_reason else indices[request_id], result
                else:
                    first_error = first_error or result
                    model_failures += isinstance(result, CheckpointError | GPUError | RankError)
    if first_error:
        raise first_error


def batch_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[PromptInput],
    max_tokens: int | Sequence[int | None] | None = None,
    **options: Any,
) -> BatchResponse:
    """Returns the whole replies to several prompts. The options are those of `stream_batch`.

    If any reply fails, the exception's `partial` attribute has them all, with "error" as the reason of the unfinished.
    mlx-lm's `prompt_caches` and `return_prompt_caches` work as they do there.
    """
    for name in ("return_token_ids", "verbose"):  # mlx-lm's options. Ids are always returned, and nothing is printed
        options.pop(name, None)
    earlier = options.pop("prompt_caches", None)
    caches = None
    turns = []
    if options.pop("return_prompt_caches", False) | options.pop("return_prompt_cache", False) or earlier:
        caches = [list(cache) for cache in earlier or [()] * len(prompts)]
        each = options.pop("each", None) or [{}] * len(prompts)
        if not len(caches) == len(each) == len(prompts):
            raise InputError(f"There are {len(prompts)} prompts. A list for prompt_caches or each needs as many items.")
        turns = [Turn(cache, tokenizer, prompts[i], {**options, **each[i]}) for i, cache in enumerate(caches)]
        prompts = [turn.prompt for turn in turns]
        options["each"] = [
            {k: v for k, v in turn.options.items() if k not in ("batch", "draft_model")} for turn in turns
        ]
    stats_before = model.stats
    steps = stream_batch(model, tokenizer, prompts, max_tokens, **options)
    completions = [Completion() for _ in prompts]

    def response(unfinished_reason: str) -> BatchResponse:
        for turn, completion in zip(turns, completions, strict=False):
            turn.keep(completion)
        return BatchResponse(
            texts=[completion.text for completion in completions],
            reasoning=[completion.reasoning for completion in completions],
            tool_calls=[completion.tool_calls for completion in completions],
            token_ids=[completion.tokens for completion in completions],
            finish_reasons=[completion.finish_reason or unfinished_reason for completion in completions],
            stats=model.stats - stats_before,
            caches=caches,
        )

    with attaching_partial(lambda: response("error")), closing(steps):
        for index, step in steps:
            completions[index].add(step)
    return response("length")  # a prompt with max_tokens 0 has no step to give its reason
