"""mlx-lm's `prompt_cache=`, with which each prompt continues the earlier prompts and their replies.

Here the list only carries that history. The model's state is in the prefix cache, whose memory the plan accounts for.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from mlx_kimi.api.requests import PromptInput, as_messages, is_chat
from mlx_kimi.engine.outputs import Completion
from mlx_kimi.errors import InputError
from mlx_kimi.text.tokenizer import Tokenizer, as_ids


@dataclass(frozen=True)
class _History:
    """Takes the place of the layers' caches in a `prompt_cache`."""

    items: list[Any]  # messages or token ids
    chat_options: Mapping[str, Any]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError("A prompt_cache that generate has used holds no arrays. To save state, use prompt_cache_file.")


class Turn:
    """A prompt that continues a `prompt_cache`. `prompt` and `options` are those of the whole history."""

    def __init__(self, cache: Any, tokenizer: Tokenizer, prompt: PromptInput, options: Mapping[str, Any]) -> None:
        history = cache[0] if isinstance(cache, list) and cache and isinstance(cache[0], _History) else None
        if not history and (not isinstance(cache, list) or any(getattr(layer, "offset", 0) for layer in cache)):
            raise InputError("prompt_cache must be new from make_prompt_cache(model), or filled by generate.")
        earlier = history.items if history else []
        prompt, chat_options = as_messages(prompt, {})
        if earlier and is_chat(earlier) != is_chat(prompt):
            raise InputError("A prompt_cache holds either a chat or raw text. Give every prompt in the same form.")
        if isinstance(prompt, str):
            allows_markers = options.get("allow_special_tokens", False)
            prompt = tokenizer.encode(prompt, allow_special_tokens=allows_markers, add_special_tokens=not earlier)
        self._cache = cache
        self._chat_options = {**(history.chat_options if history else {}), **chat_options}
        self.prompt = [*earlier, *(prompt if is_chat(prompt) else as_ids(prompt))]  # type: ignore[arg-type]
        self.options = {**self._chat_options, **options}

    def keep(self, reply: Completion) -> None:
        """Makes this prompt and its reply so far the cache's history."""
        added = [reply.as_message()] if is_chat(self.prompt) else reply.tokens
        self._cache[:] = [_History([*self.prompt, *added], self._chat_options)]
