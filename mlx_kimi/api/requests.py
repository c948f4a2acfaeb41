"""Checking and encoding what is asked of a model, before anything runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlx_kimi.checkpoint.files import DEEPEST
from mlx_kimi.engine.generation import Rules
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.sampler import Sampler, checked
from mlx_kimi.engine.stop_strings import Stops
from mlx_kimi.errors import ContextError, InputError
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.text.tokenizer import Message, Tokenizer, as_ids

Request = str | Sequence[int] | Sequence[Message]
MAX_CHARACTERS = 64  # for each token of the context. Longer text is refused without being encoded


def _is_chat(prompt: Request) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def _characters(value: object) -> int:
    """Of all the text in it, images aside."""
    total, left = 0, [(value, 0)]
    while left:
        value, depth = left.pop()
        if depth > DEEPEST:
            raise InputError(f"The messages or tools are nested deeper than the limit of {DEEPEST} levels.")
        if isinstance(value, Mapping):
            image = next((key for key in ("image", "image_url") if value.get("type") == key), None)
            value = [*value, *(item for key, item in value.items() if key != image)]
        total += len(value) if isinstance(value, str) else 0
        left += (
            [(item, depth + 1) for item in value if not isinstance(item, int)]
            if isinstance(value, list | tuple)
            else []
        )
    return total


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Any,
    images: Sequence[object] | None,
    max_image_tokens: int | None,
    options: dict[str, Any],
) -> Prompt:
    checked("max_image_tokens", 1 if max_image_tokens is None else max_image_tokens, 1, whole=True)
    if not isinstance(images, list | tuple | None):
        raise InputError("images must be a list, even of one.")
    if _is_chat(prompt):
        return tokenizer.chat_prompt(prompt, options, images, max_image_tokens)
    if options:
        raise InputError(f"{next(iter(options))} is not an option for a prompt of text or ids.")
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else as_ids(prompt)
    return tokenizer.with_images(ids, images, max_image_tokens) if images else Prompt(ids)


def encode_request(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Request,
    sample: Sampler,
    max_tokens: int | None = None,
    logprobs: bool = False,
    stop: str | Sequence[str] | None = None,
    max_thinking_tokens: int | None = None,
    images: Sequence[object] | None = None,
    max_image_tokens: int | None = None,
    begun: Sequence[int] = (),
    **chat_options: Any,
) -> tuple[Prompt, Rules]:
    """Checks and encodes what `stream_generate` is given."""
    max_tokens = None if max_tokens == -1 else max_tokens
    for name, value in (("max_tokens", max_tokens), ("max_thinking_tokens", max_thinking_tokens)):
        checked(name, 0 if value is None else value, 0, whole=True)
    if (length := _characters([prompt, chat_options])) > MAX_CHARACTERS * model.plan.context:
        raise ContextError(
            f"The prompt has {length:,} characters, but the context is {model.plan.context} tokens. "
            "Shorten it, or load the model with a larger context."
        )
    stops, encoded = Stops(stop), encode_prompt(tokenizer, prompt, images, max_image_tokens, chat_options)
    model.check_prompt(encoded.ids)
    if begun := as_ids(begun):
        model.check_prompt(begun)
    reader = tokenizer.reply_parser(chat_options if _is_chat(prompt) else None)
    return encoded, Rules(
        sample, reader, stops, tokenizer.eos_token_ids, max_tokens, max_thinking_tokens, begun, logprobs
    )
