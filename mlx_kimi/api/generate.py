"""`generate`, `stream_generate` and `size_prompt`: one reply, as a batch of one."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from mlx_kimi.api.prompt_cache import Turn
from mlx_kimi.api.requests import PromptInput, as_messages, encode_prompt, make_request
from mlx_kimi.engine.engine import Engine
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Completion, Step
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampling_params import CustomSampler, LogitsProcessor
from mlx_kimi.errors import Error
from mlx_kimi.memplan.options import MAX_DRAFT_TOKENS
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils import ipython
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress

Steps = Generator[Step, None, None]


def stream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    max_tokens: int | None = None,
    *,
    temp: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    seed: int | None = None,
    sampler: CustomSampler | None = None,
    logits_processors: Sequence[LogitsProcessor] | None = None,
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
    prompt_cache_size: str | int | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int = 20,
    presence_penalty: float | None = None,
    presence_context_size: int = 20,
    frequency_penalty: float | None = None,
    frequency_context_size: int = 20,
    logit_bias: Mapping[int, float] | None = None,
    prompt_logprobs: int | None = None,
    allow_special_tokens: bool = False,
    top_logprobs: int | None = None,
    prompt_cache: list[Any] | None = None,
    experts_per_token: int | None = None,
    prefer_cached: float | None = None,
    **chat_options: Any,
) -> Generator[Step, None, None]:
    """Yields a `Step` for each token of the reply. The start of the prompt is taken from the prefix cache if it can be.

    Args:
        prompt: A string, which is continued as raw text; token ids; chat messages; or what
            `apply_chat_template` returned, which means the same as its messages.
        max_tokens: The most tokens to generate. None or -1 goes on to the end of the reply, or of the context.
        temp: The temperature; 0 is greedy. `top_p`, `top_k` and `min_p` filter the tokens as in mlx-lm.
        seed: Makes a sampled reply repeatable.
        sampler: One of mlx-lm's samplers, in place of those five options. `logits_processors` are as in mlx-lm too.
        logprobs: Whether each step carries the log-probabilities of the whole vocabulary.
        stop: The answer ends before the first of these strings.
        max_thinking_tokens: After this many tokens of reasoning, the reasoning is closed and the answer begins.
        images: One for each image placeholder in the prompt, in order. Chat messages can hold their images instead.
        max_image_tokens: An image that would take more tokens is scaled down.
        begun: The tokens of a reply that was cut short. They come again as the first steps, and the reply goes on.
        draft: "ngram" turns speculative decoding on, and "off" turns it off. None leaves it as the model was loaded.
            It changes the speed, and not the reply.
        draft_model: Speculative decoding with a small model: its folder or Hub id, what `mlx_lm.load` returns, or
            that model without its tokenizer if it has this model's vocabulary.
        num_draft_tokens: The most tokens in a draft. Each draft is only as long as is expected to save time.
        prompt_cache_file: The model's state is restored from this file if it exists, and is saved to it.
        prompt_progress_callback: Called with the number of prompt tokens computed so far, and the number to compute.
        prompt_cache_size: The size up to which that file keeps earlier prompts, such as "50GB". The file remembers it.
            A new file's is 20 GB.
        repetition_penalty: Makes recent tokens less likely, as do `presence_penalty` and `frequency_penalty`. They are
            mlx-lm's, and each looks at as many of the last tokens as its `_context_size` says. 0 means all.
        logit_bias: Numbers to add to the logits, by token id.
        prompt_logprobs: The steps carry the log-probability of each of the prompt's tokens, with those of this many of
            the likeliest tokens. The whole prompt is then computed, whatever the prefix cache has.
        allow_special_tokens: Whether a marker's name in a prompt of raw text, such as `<|open|>`, becomes that token.
        top_logprobs: Each step carries its token's log-probability, and those of this many of the likeliest tokens.
        prompt_cache: As in mlx-lm, a list from `make_prompt_cache`. The prompt continues what it was last used for.
        experts_per_token: Overrides the option of `load`, as does `prefer_cached`. Both trade accuracy for speed.
        chat_options: Options for the chat template, such as `thinking=False` or `tools`. `response_format`, which may
            be a JSON schema or a pydantic class, and `tool_choice` are enforced.
    """
    options = dict(locals())
    for name in ("model", "tokenizer", "prompt", "prompt_cache", "chat_options"):
        del options[name]
    options |= chat_options
    if prompt_cache is None:
        return stream_request(model, tokenizer, make_request(model, tokenizer, prompt, **options))
    turn = Turn(prompt_cache, tokenizer, prompt, options)
    return _kept(turn, stream_request(model, tokenizer, make_request(model, tokenizer, turn.prompt, **turn.options)))


def _kept(turn: Turn, steps: Steps) -> Steps:
    completion = Completion()
    turn.keep(completion)
    with closing(steps):
        for step in steps:
            completion.add(step)
            turn.keep(completion)
            yield step


def stream_request(model: Model, tokenizer: Tokenizer, request: Request) -> Steps:
    """Starts a request at once, so that its errors show here. No forward pass runs until a step is asked for."""
    engine = Engine(model, tokenizer)
    engine.add(request)
    return _steps(engine)


def _steps(engine: Engine) -> Steps:
    with awake(), ipython.brief_interrupt(), engine:
        while engine.has_unfinished:
            for _, result in engine.step():
                if isinstance(result, Exception):
                    raise result
                yield result


def generate(
    model: Model, tokenizer: Tokenizer, prompt: PromptInput, max_tokens: int | None = None, **options: Any
) -> str:
    """Returns the whole answer, without the model's reasoning. The options are those of `stream_generate`.

    With `verbose=True`, it prints the answer as it comes, and then the speeds. If it fails or is interrupted on the
    way, the exception's `partial` attribute has the answer so far.
    """
    is_verbose = options.pop("verbose", False)
    steps = stream_generate(model, tokenizer, prompt, max_tokens, **options)
    completion = Completion()
    with attaching_partial(lambda: completion.text), ipython.brief_interrupt(), closing(steps):
        for step in steps:
            completion.add(step)
            if is_verbose:
                print(step.reasoning, end="", file=sys.stderr, flush=True)
                print(step.text, end="", flush=True)
    if is_verbose and (last := completion.last_step):
        print(f"\n{'=' * 10}\nPrompt: {last.prompt_tokens} tokens, {last.prompt_tps:.3f} tokens-per-sec")
        print(f"Generation: {last.generation_tokens} tokens, {last.generation_tps:.3f} tokens-per-sec")
        print(f"Peak memory: {last.peak_memory:.3f} GB")
    return completion.text


@contextmanager
def attaching_partial(result_so_far: Callable[[], object]) -> Iterator[None]:
    """Gives an error or an interrupt from this block a `partial` attribute, so that finished work is not lost."""
    try:
        yield
    except (Error, KeyboardInterrupt) as error:
        error.partial = result_so_far()  # type: ignore[union-attr]
        raise


@dataclass(frozen=True)
class PromptSize:
    """How large a prompt is, and how long the model would take to read it."""

    tokens: int  # in all, with those of its images
    image_tokens: tuple[int, ...]  # for each image
    fits: bool  # whether the plan's context can hold it
    seconds: float  # a forecast of the time to the first token, if nothing is cached


def size_prompt(
    model: Model | Plan,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    *,
    images: Sequence[object] | None = None,
    max_image_tokens: int | None = None,
    allow_special_tokens: bool = False,
    **chat_options: Any,
) -> PromptSize:
    """Counts a prompt's tokens and forecasts its time. With a `Plan` and `load_tokenizer`, no model need be loaded."""
    plan = model if isinstance(model, Plan) else model.plan
    prompt, chat_options = as_messages(prompt, chat_options)
    encoded = encode_prompt(tokenizer, prompt, images, max_image_tokens, chat_options, allow_special_tokens)
    num_tokens = len(encoded.ids)
    image_tokens = tuple(image.tokens for image in encoded.images.values())
    seconds = plan.prompt_seconds(num_tokens, image_tokens)
    return PromptSize(num_tokens, image_tokens, num_tokens <= plan.context, seconds)
