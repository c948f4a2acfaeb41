"""Turning a user's prompt and keyword options into a `Request`. The engine checks memory and drafts later."""

import importlib.util
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlx_kimi.checkpoint.files import MAX_JSON_DEPTH
from mlx_kimi.engine.constraint import Grammar, compile_grammar
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.prompt_cache_file import PromptCacheFile
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.errors import ContextError, InputError, UnsupportedError
from mlx_kimi.text.chat_options import OutputRules, is_openai_format, with_tool_schemas
from mlx_kimi.text.documents import with_documents
from mlx_kimi.text.prompt import Prompt, ReplyStart
from mlx_kimi.text.rendered_chat import chat_to_answer
from mlx_kimi.text.tokenizer import Message, Tokenizer, as_ids
from mlx_kimi.utils.mlx_lm_options import explain
from mlx_kimi.utils.options import number
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.text_files import MAX_CHARACTERS_PER_TOKEN
from mlx_kimi.utils.units import Progress, ceil_div, parse_size

PromptInput = str | Sequence[int] | Sequence[Message]  # raw text, token ids, or chat messages
_PIECE_LENGTH = 2**16  # in characters. The tokens of a long text are first counted a piece at a time.
_MLX_LM_OPTIONS = {
    *("input_embeddings", "kv_bits", "kv_group_size", "max_kv_size", "prefill_step_size", "quantized_kv_start"),
    *("return_logprobs", "stream"),
}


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
    allow_special_tokens: bool = False,
    **options: Any,
) -> Request:
    """Validates and tokenizes what `stream_generate` takes.

    Of `options`, those that `SamplingParams` and `DraftParams` do not declare are for the chat template.
    """
    for name in options.keys() & _MLX_LM_OPTIONS:
        explain(name, options.pop(name))
    allow_special_tokens = allow_special_tokens and not chat_to_answer(prompt)
    prompt, options = as_messages(prompt, with_tool_schemas(options))
    sampling = SamplingParams.pick(options)
    drafts = DraftParams.pick(options)
    declared = {*SamplingParams.names(), *DraftParams.names()}
    chat_options = {name: value for name, value in options.items() if name not in declared}

    if max(sampling.logit_bias or [0]) >= model.vocab_size:
        raise InputError(f"The token ids of logit_bias must be below {model.vocab_size:,}.", option="logit_bias")
    require_plausible_length([prompt, chat_options], model.plan.context, tokenizer)
    rules = OutputRules.parse(chat_options)
    encoded = encode_prompt(tokenizer, prompt, images, max_image_tokens, chat_options, allow_special_tokens)
    model.runner.check_tokens(np.array(encoded.ids))
    if encoded.images:
        model.plan.footprint.require_vision()
    resumed_tokens = as_ids(begun)
    if resumed_tokens:
        model.runner.check_tokens(np.array(resumed_tokens))
    max_bytes = None if prompt_cache_size is None else parse_size(prompt_cache_size, "prompt_cache_size")
    if max_bytes and prompt_cache_file is None:
        raise InputError("prompt_cache_size needs a prompt_cache_file.")
    last_item = prompt[-1] if is_chat(prompt) else None
    return Request(
        with_documents(encoded, tokenizer, isinstance(last_item, Mapping) and last_item["role"] == "user"),
        sampling,
        drafts,
        chat_options=chat_options if is_chat(prompt) else None,
        grammar=_grammar(rules, tokenizer, encoded.reply_start if is_chat(prompt) else None, chat_options),
        max_tool_calls=rules.max_calls,
        resumed_tokens=resumed_tokens,
        store=None if prompt_cache_file is None else PromptCacheFile(model, expanded(prompt_cache_file), max_bytes),
        on_progress=prompt_progress_callback,
        routing=model.runner.routing_for(sampling),
    )


def as_messages(prompt: PromptInput, options: dict[str, Any]) -> tuple[PromptInput, dict[str, Any]]:
    """Turns what `apply_chat_template` returned back into its messages and options. Other prompts are unchanged."""
    chat = chat_to_answer(prompt)
    return (chat.messages, {**chat.options, **options}) if chat else (prompt, options)


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Any,
    images: Sequence[object] | None,
    max_image_tokens: int | None,
    chat_options: Mapping[str, Any],
    allow_special_tokens: bool = False,
) -> Prompt:
    """Tokenizes any kind of prompt. Messages go through the model's chat template."""
    if max_image_tokens is not None:
        number(1, whole=True)(max_image_tokens, "max_image_tokens")
    if not isinstance(images, list | tuple | None):
        raise InputError("images must be a list, even of one.")
    if is_chat(prompt):
        if allow_special_tokens:
            raise InputError("allow_special_tokens is only for a prompt of raw text.", option="allow_special_tokens")
        return tokenizer.chat_prompt(prompt, chat_options, images, max_image_tokens)
    if unusable := [name for name in chat_options if name != "response_format"]:
        raise InputError(f"{unusable[0]} is not an option for a prompt of text or ids.")
    is_text = isinstance(prompt, str)
    ids = tokenizer.encode(prompt, allow_special_tokens=allow_special_tokens) if is_text else as_ids(prompt)
    return tokenizer.with_images(ids, images, max_image_tokens) if images else Prompt(ids)


def require_plausible_length(prompt_and_options: object, context: int, tokenizer: Tokenizer) -> None:
    """Refuses text that is far too long for the context, before time and memory go into tokenizing it whole."""
    num_characters = sum(map(len, _texts(prompt_and_options)))
    if num_characters > MAX_CHARACTERS_PER_TOKEN * context:
        min_tokens = ceil_div(num_characters, MAX_CHARACTERS_PER_TOKEN)
        raise ContextError.for_prompt(f"has {num_characters:,} characters", min_tokens, context)
    if num_characters > _PIECE_LENGTH * 4:
        texts = _texts(prompt_and_options)
        pieces = (text[at : at + _PIECE_LENGTH] for text in texts for at in range(0, len(text), _PIECE_LENGTH))
        if (num_tokens := sum(len(tokenizer.encode_piece(piece)) for piece in pieces)) > max_text_tokens(context):
            raise ContextError.for_prompt(f"has about {num_tokens:,} tokens", num_tokens, context)


def max_text_tokens(context: int) -> int:
    """Returns the most tokens that are ever held of a prompt. It allows for text that a template leaves out."""
    return max(2 * context, 4 * _PIECE_LENGTH)


def _grammar(
    rules: OutputRules, tokenizer: Tokenizer, start: ReplyStart | None, options: Mapping[str, Any]
) -> Grammar | None:
    """Compiles what a reply must follow, if anything. Version 0.1's options still work without llguidance."""
    bans_calls = bool(rules.functions and rules.max_calls == 0 and tokenizer.reply_format.calls)  # it answers instead
    if not (rules.needs_grammar or bans_calls):
        return None
    if importlib.util.find_spec("llguidance"):
        return compile_grammar(rules, tokenizer, start)
    way_out = "Install mlx-kimi[server], which has llguidance."
    if rules.schema is not None and not (start and is_openai_format(options["response_format"])):
        raise UnsupportedError(f"A schema cannot be enforced. {way_out}")
    if rules.needs_grammar:
        warnings.warn(f"The reply's format is not enforced. {way_out}", stacklevel=2)
    return None


def is_chat(prompt: PromptInput) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def _texts(root: object) -> Iterator[str]:
    """Yields all the text in nested lists and dicts, apart from the data of images."""
    stack = [(root, 0)]
    while stack:
        value, depth = stack.pop()
        if depth > MAX_JSON_DEPTH:
            raise InputError(f"The messages or tools are nested deeper than the limit of {MAX_JSON_DEPTH} levels.")
        if isinstance(value, Mapping):
            image_key = value.get("type") if value.get("type") in ("image", "image_url") else None
            value = [*value, *(item for key, item in value.items() if key != image_key)]
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | tuple):
            stack += [(item, depth + 1) for item in value if not isinstance(item, int)]
