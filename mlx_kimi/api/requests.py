"""Turning a user's prompt and keyword options into a `Request`. The engine checks memory and drafts later."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlx_kimi.checkpoint.files import MAX_JSON_DEPTH
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.prompt_cache_file import PromptCacheFile
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.errors import ContextError, InputError
from mlx_kimi.text.documents import with_documents
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.text.tokenizer import Message, Tokenizer, as_ids
from mlx_kimi.utils.options import number
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import Progress, parse_size

PromptInput = str | Sequence[int] | Sequence[Message]  # raw text, token ids, or chat messages
MAX_CHARACTERS_PER_TOKEN = 64  # text that is longer than this times the context is refused without being tokenized


def make_request(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    /,
    *,
    images: Sequence[object] | None = None,
    max_image_tokens: int | None = None,
    begun: Sequence[int] = (),
    prompt_cache_file: str | os.PathLike[str] | None = None,
    prompt_cache_size: str | int | None = None,
    prompt_progress_callback: Progress | None = None,
    **options: Any,
) -> Request:
    """Validates and tokenizes what `stream_generate` takes.

    Of `options`, those that `SamplingParams` and `DraftParams` do not declare are for the chat template.
    """
    sampling = SamplingParams.pick(options)
    drafts = DraftParams.pick(options)
    declared = {*SamplingParams.names(), *DraftParams.names()}
    chat_options = {name: value for name, value in options.items() if name not in declared}

    context = model.plan.context
    num_characters = _count_characters([prompt, chat_options])
    if num_characters > MAX_CHARACTERS_PER_TOKEN * context:
        raise ContextError(
            f"The prompt has {num_characters:,} characters, but the context is {context} tokens. "
            "Shorten it, or load the model with a larger context."
        )
    encoded = encode_prompt(tokenizer, prompt, images, max_image_tokens, chat_options)
    model.runner.check_tokens(np.array(encoded.ids))
    if encoded.images:
        model.plan.footprint.require_vision()
    resumed_tokens = as_ids(begun)
    if resumed_tokens:
        model.runner.check_tokens(np.array(resumed_tokens))
    max_bytes = None if prompt_cache_size is None else parse_size(prompt_cache_size, "prompt_cache_size")
    if max_bytes and prompt_cache_file is None:
        raise InputError("prompt_cache_size needs a prompt_cache_file.")
    last_item = prompt[-1] if _is_chat(prompt) else None
    return Request(
        with_documents(encoded, tokenizer, isinstance(last_item, Mapping) and last_item["role"] == "user"),
        sampling,
        drafts,
        chat_options=chat_options if _is_chat(prompt) else None,
        resumed_tokens=resumed_tokens,
        store=None if prompt_cache_file is None else PromptCacheFile(model, expanded(prompt_cache_file), max_bytes),
        on_progress=prompt_progress_callback,
    )


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Any,
    images: Sequence[object] | None,
    max_image_tokens: int | None,
    chat_options: Mapping[str, Any],
) -> Prompt:
    """Tokenizes any kind of prompt. Messages go through the model's chat template."""
    if max_image_tokens is not None:
        number(1, whole=True)(max_image_tokens, "max_image_tokens")
    if not isinstance(images, list | tuple | None):
        raise InputError("images must be a list, even of one.")
    if _is_chat(prompt):
        return tokenizer.chat_prompt(prompt, chat_options, images, max_image_tokens)
    if chat_options:
        raise InputError(f"{next(iter(chat_options))} is not an option for a prompt of text or ids.")
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else as_ids(prompt)
    return tokenizer.with_images(ids, images, max_image_tokens) if images else Prompt(ids)


def _is_chat(prompt: PromptInput) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def _count_characters(root: object) -> int:
    """Returns the length of all the text in nested lists and dicts. The data of images does not count."""
    total = 0
    stack = [(root, 0)]
    while stack:
        value, depth = stack.pop()
        if depth > MAX_JSON_DEPTH:
            raise InputError(f"The messages or tools are nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
        if isinstance(value, Mapping):
            image_key = value.get("type") if value.get("type") in ("image", "image_url") else None
            value = [*value, *(item for key, item in value.items() if key != image_key)]
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, list | tuple):
            stack += [(item, depth + 1) for item in value if not isinstance(item, int)]
    return total
