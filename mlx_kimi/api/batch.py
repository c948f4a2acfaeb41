"""`batch_generate` and `stream_batch`: several prompts, whose tokens share each pass and each read of an expert."""

import warnings
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_kimi.api.generate import attaching_partial
from mlx_kimi.api.requests import Request, encode_request
from mlx_kimi.engine.engine import decode_together
from mlx_kimi.engine.generation import Reply, Step
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.errors import InputError
from mlx_kimi.experts import Stats
from mlx_kimi.memplan.options import MAX_BATCH, parse_count
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils.awake import awake

USUAL_BATCH = 8
_SAMPLING = {name: name for name in ("temp", "top_p", "top_k", "min_p", "seed")}
_SAMPLING |= {"sampler": "outside", "logits_processors": "processors"}
_ALONE = ("draft", "draft_model", "num_draft_tokens", "prompt_cache_file", "prompt_progress_callback")


@dataclass(frozen=True)
class BatchResponse:
    """Each list has an item for each prompt, in their order."""

    texts: list[str]
    reasoning: list[str]
    tool_calls: list[list[dict[str, Any]]]
    token_ids: list[list[int]]
    finish_reasons: list[str]
    stats: Stats  # of this batch


def stream_batch(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[Request],
    max_tokens: int | Sequence[int | None] | None = None,
    *,
    batch: int | None = None,
    each: Sequence[Mapping[str, Any]] | None = None,
    **options: Any,
) -> Generator[tuple[int, Step], None, None]:
    """Yields a prompt's index and a `Step`, for each token of each reply. A reply is the one that it would be alone.

    Args:
        max_tokens: For all, or for each.
        batch: How many are decoded together at most. None: as the model was loaded, or else eight.
        each: For each prompt, options of its own, such as its `seed`, or the tokens that it had `begun` with.
        options: Those of `stream_generate`, but for drafts, the prompt cache and the progress.
    """
    if not isinstance(prompts, list | tuple):
        raise InputError("prompts must be a list, even of one.")
    limits: Any = max_tokens if isinstance(max_tokens, list | tuple) else [max_tokens] * len(prompts)
    each = [{}] * len(prompts) if each is None else each
    if not isinstance(each, list | tuple) or not all(isinstance(own, Mapping) for own in each):
        raise InputError("each must be a list, with a dict of options for each prompt.")
    if not len(limits) == len(each) == len(prompts):
        raise InputError(f"There are {len(prompts)} prompts. A list for max_tokens or each needs as many items.")
    most = (
        (model.batch if model.batch > 1 else USUAL_BATCH) if batch is None else parse_count(batch, "batch", MAX_BATCH)
    )
    replies = []
    for index, (prompt, limit, own) in enumerate(zip(prompts, limits, each, strict=True)):
        try:
            replies.append(_reply(model, tokenizer, prompt, {"max_tokens": limit, **options, **own}))
        except InputError as error:
            raise InputError(f"Prompt {index + 1} of {len(prompts)}: {error}") from error
    return _steps(model, replies, min(most, len(replies)))


def _reply(model: Model, tokenizer: Tokenizer, prompt: Request, options: dict[str, Any]) -> Reply:
    if alone := [name for name in _ALONE if options.pop(name, None) not in (None, "off")]:
        raise InputError(f"{alone[0]} is for one reply at a time. Leave it out.")
    sample = Sampler(**{_SAMPLING[name]: options.pop(name) for name in _SAMPLING.keys() & options.keys()})
    encoded, rules = encode_request(model, tokenizer, prompt, sample, **options)
    if encoded.images:
        model.prepare(len(encoded.ids), 0, [picture.tokens for picture in encoded.images.values()])
    return Reply(model, encoded, rules, alone=False)


def _make_room(model: Model, replies: list[Reply], most: int) -> int:
    """Borrows what the budget has to spare, and nothing from the expert cache."""
    if most > 1 and not model.stacks:
        warnings.warn("This model's kind of cache cannot share a pass, so the prompts run one by one.", stacklevel=3)
        return 1
    plan = model.plan
    larger = (replace(plan, options=replace(plan.options, batch=n)) for n in range(most, plan.options.batch, -1))
    model.plan = plan = next((own for own in larger if own.fits), plan)
    if most > 1 and plan.snapshot_room(*(len(reply.context.ids) for reply in replies[:most])) < 0:
        warnings.warn(f"There is no room for {most} replies at once. Load the model with batch {most}.", stacklevel=3)
    model.prepare(plan.context, None)
    return most


def _steps(model: Model, replies: list[Reply], most: int) -> Generator[tuple[int, Step], None, None]:
    try:
        with awake():
            yield from decode_together(model, replies, _make_room(model, replies, most))
    finally:
        model.plan = replace(model.plan, options=replace(model.plan.options, batch=model.batch))


def batch_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[Request],
    max_tokens: int | Sequence[int | None] | None = None,
    **options: Any,
) -> BatchResponse:
    """The whole replies. The options are those of `stream_batch`."""
    for name in ("return_token_ids", "verbose"):  # mlx-lm's. Ids are always given, and nothing is printed
        options.pop(name, None)
    before, stream = model.stats, stream_batch(model, tokenizer, prompts, max_tokens, **options)
    steps: list[list[Step]] = [[] for _ in prompts]
    with attaching_partial(lambda: _response(steps, model.stats - before, "error")):
        for index, step in stream:
            steps[index].append(step)
    return _response(steps, model.stats - before, "length")


def _response(steps: list[list[Step]], stats: Stats, unfinished: str) -> BatchResponse:
    return BatchResponse(
        texts=["".join(step.text for step in own) for own in steps],
        reasoning=["".join(step.reasoning for step in own) for own in steps],
        tool_calls=[[call for step in own for call in step.tool_calls] for own in steps],
        token_ids=[[step.token for step in own] for own in steps],
        finish_reasons=[(own and own[-1].finish_reason) or unfinished for own in steps],
        stats=stats,
    )
