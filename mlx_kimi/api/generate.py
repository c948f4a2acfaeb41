"""`generate`, `stream_generate` and `size_prompt`."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from mlx_kimi.api.requests import Request, encode_prompt, encode_request
from mlx_kimi.engine.engine import decode, prefill
from mlx_kimi.engine.generation import Reply, Rules, Step
from mlx_kimi.engine.prefix_cache.state_file import StateFile
from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.sampler import OutsideSampler, Processor, Sampler
from mlx_kimi.engine.speculative import draft_models as drafting
from mlx_kimi.engine.speculative.length_controller import Pacer
from mlx_kimi.errors import Error
from mlx_kimi.memplan import Plan
from mlx_kimi.memplan.sizes import MAX_DRAFT_TOKENS
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import Progress

States = StateFile | StateFolder | None


def stream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Request,
    max_tokens: int | None = None,
    *,
    temp: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    seed: int | None = None,
    sampler: OutsideSampler | None = None,
    logits_processors: Sequence[Processor] | None = None,
    logprobs: bool = False,
    stop: str | Sequence[str] | None = None,
    max_thinking_tokens: int | None = None,
    images: Sequence[object] | None = None,
    max_image_tokens: int | None = None,
    begun: Sequence[int] = (),
    draft: str | None = None,
    draft_model: Any = None,
    num_draft_tokens: int = MAX_DRAFT_TOKENS,
    prompt_cache_file: str | os.PathLike[str] | None = None,
    prompt_progress_callback: Progress | None = None,
    **chat_options: Any,
) -> Generator[Step, None, None]:
    """Yields a `Step` for each token of the reply. What the model has already read of the prompt is not read again.

    Args:
        prompt: A string, which is continued as it is; token ids; or chat messages.
        max_tokens: None or -1 runs to the end of the reply, or of the context.
        temp: 0 is greedy. `top_p`, `top_k` and `min_p` filter as in mlx-lm.
        seed: Makes a sampled reply repeatable.
        sampler: One of mlx-lm's, in place of those five. `logits_processors` are as in mlx-lm too.
        logprobs: Whether steps carry the log-probabilities of the whole vocabulary.
        stop: The answer ends before the first of these strings.
        max_thinking_tokens: After so many, the reasoning is closed and the answer begins.
        images: For the prompt's pads or placeholders, in order. Messages can instead hold their images.
        max_image_tokens: A larger image is scaled down to this.
        begun: Tokens of a reply that was cut. They come again as the first steps, at no cost, and it goes on.
        draft: "ngram" or "off". None: as the model was loaded. Drafts change the speed, and not the reply.
        draft_model: Instead, a small model's folder or Hub id; what `mlx_lm.load` returns; or that model alone, if it
            has this one's vocabulary.
        num_draft_tokens: The longest draft. Each is only as long as promises to pay.
        prompt_cache_file: State is restored from it if it exists, and saved to it.
        prompt_progress_callback: Called with the prompt's new tokens done so far, and their total.
        chat_options: For chat messages, such as `thinking=False` or `tools`.
    """
    sample = Sampler(temp, top_p, top_k, min_p, seed, sampler, logits_processors)
    encoded, rules = encode_request(
        model,
        tokenizer,
        prompt,
        sample,
        max_tokens,
        logprobs,
        stop,
        max_thinking_tokens,
        images,
        max_image_tokens,
        begun,
        **chat_options,
    )
    states = None if prompt_cache_file is None else StateFile(model, expanded(prompt_cache_file))
    pacer = drafting.pacer(model, tokenizer, draft, draft_model, num_draft_tokens)
    return run(model, encoded, rules, pacer, states, prompt_progress_callback)


def run(
    model: Model, prompt: Prompt, rules: Rules, pacer: Pacer | None, states: States, progress: Progress | None = None
) -> Generator[Step, None, None]:
    """Takes the memory and restores the state at once. The rest waits for the first step to be asked for."""
    model.prepare(len(prompt.ids), rules.max_tokens, [picture.tokens for picture in prompt.images.values()])
    if states:
        states.restore([*prompt.cache_key(), *rules.begun])
    return _steps(model, Reply(model, prompt, rules), pacer, states, progress)


def _steps(
    model: Model, reply: Reply, pacer: Pacer | None, states: States, progress: Progress | None
) -> Generator[Step, None, None]:
    with awake():
        try:
            if states and not reply.left:
                prefill(model, reply.context, progress)
            for step in decode(model, reply, pacer, progress):
                if states and reply.chosen == 1 and reply.left and step.prompt_tps:
                    states.save(reply.context.keys)  # so that a kill does not lose the prompt
                yield step
        finally:
            if states:
                states.save(reply.context.keys)


def generate(model: Model, tokenizer: Tokenizer, prompt: Request, max_tokens: int | None = None, **options: Any) -> str:
    """The whole answer, without the model's reasoning. The options are those of `stream_generate`.

    If it fails or is interrupted on the way, the exception's `partial` has the answer so far.
    """
    steps, pieces = stream_generate(model, tokenizer, prompt, max_tokens, **options), list[str]()
    with attaching_partial(lambda: "".join(pieces)), closing(steps):
        for step in steps:
            pieces.append(step.text)
    return "".join(pieces)


@contextmanager
def attaching_partial(so_far: Callable[[], object]) -> Iterator[None]:
    try:
        yield
    except (Error, KeyboardInterrupt) as error:
        error.partial = so_far()  # type: ignore[union-attr]
        raise


@dataclass(frozen=True)
class PromptSize:
    tokens: int
    image_tokens: tuple[int, ...]  # of those, each image's
    fits: bool  # in the plan's context
    seconds: float  # a forecast of the time to the first token, if nothing is cached


def size_prompt(
    model: Model | Plan,
    tokenizer: Tokenizer,
    prompt: Request,
    *,
    images: Sequence[object] | None = None,
    max_image_tokens: int | None = None,
    **chat_options: Any,
) -> PromptSize:
    """Runs nothing. With a `Plan` and `load_tokenizer`, it needs no loaded model either."""
    plan = model if isinstance(model, Plan) else model.plan
    encoded = encode_prompt(tokenizer, prompt, images, max_image_tokens, chat_options)
    count, each = len(encoded.ids), tuple(picture.tokens for picture in encoded.images.values())
    return PromptSize(count, each, count <= plan.context, plan.prompt_seconds(count, each))
