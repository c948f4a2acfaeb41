"""The tokenizer and chat template of any model other than Kimi, loaded through transformers.

No code from the model's folder is run.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.errors import CheckpointError, Error, InputError
from mlx_kimi.text.tokenizer import (
    DecodingParser,
    Delta,
    Message,
    ReplyParser,
    Tokenizer,
    as_ids,
    as_text,
    checked_messages,
    text_parts,
    wrong_tokenizer_error,
)
from mlx_kimi.utils.text_files import as_plain_utf8


def from_folder(folder: Path) -> Any:
    """Load the transformers tokenizer in `folder`, without using the network."""
    from transformers import AutoTokenizer

    for path in folder.glob("[!.]*.json"):
        files.size_of(path)  # This raises a clear error if the file is only a Git LFS pointer.
    with as_plain_utf8(folder) as utf8_folder:
        return AutoTokenizer.from_pretrained(utf8_folder, trust_remote_code=False, local_files_only=True)


class HostedTokenizer(Tokenizer):
    """Wraps a transformers tokenizer so that a special token's name in a user's text stays ordinary text."""

    def __init__(self, make: Callable[[], Any], folder: Path, eos_token_ids: set[int]) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or transformers advises installing PyTorch.
        try:
            self._inner = make()
        except Error:
            raise
        except Exception as error:  # transformers raises many types of exception.
            reason = " ".join(str(error).split())[:200]
            raise CheckpointError(
                f"Cannot read the tokenizer files in {folder} ({reason}). Download them again."
            ) from error
        self._folder = folder
        added = self._inner.added_tokens_decoder.items()
        self._special = {i for i, token in added if token.special}
        # Markers are the special tokens, and any other added token that looks like a tag, such as <think>.
        self._markers = {
            token.content: i for i, token in added if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        self.marker_ids = set(self._markers.values())
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # (?!) never matches.
        self.eos_token_ids = eos_token_ids | {self._inner.eos_token_id} - {None}

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:
        """Raise if the tokenizer's size is far from the model's vocabulary size.

        They rarely match exactly: models pad their vocabulary, and tokenizers add a few tokens that their model lacks.
        """
        if not 0.9 * vocab_size - 2048 <= len(self._inner) <= vocab_size + 16:
            path = self._folder / "tokenizer.json" if (self._folder / "tokenizer.json").exists() else self._folder
            raise wrong_tokenizer_error(path, f"it has {len(self._inner):,} tokens, and the model {vocab_size:,}")

    @cached_property
    def _without_markers(self) -> Any:
        """A copy of the tokenizer with no added tokens, which encodes a marker's name as ordinary text."""
        from tokenizers import Tokenizer

        spec = json.loads(self._inner.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))

    def encode(self, text: str) -> list[int]:
        text = as_text(text)
        if self._marker_pattern.search(text):
            return self._without_markers.encode(text).ids
        return self._inner.encode(text, verbose=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode(as_ids(ids), clean_up_tokenization_spaces=False)

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The token ids of a chat. The template receives `options`, with `thinking` also as `enable_thinking`."""
        if not self._inner.chat_template:
            raise InputError("This model has no chat template. Continue raw text with --ignore-chat-template.")
        options = {"add_generation_prompt": True, **self.chat_defaults, **options, "tokenize": False}
        if "thinking" in options:
            options.setdefault("enable_thinking", options["thinking"])
        # A random word is inserted into every marker name in the messages, so that only the markers that the template
        # writes are found in its output. The word is removed again before the text is encoded.
        guard = secrets.token_hex(16)

        def guarded(value: Any) -> Any:
            if isinstance(value, str):
                return self._marker_pattern.sub(lambda match: match[0][0] + guard + match[0][1:], as_text(value))
            if isinstance(value, Mapping):
                return {guarded(key): guarded(item) for key, item in value.items()}
            return [guarded(item) for item in value] if isinstance(value, list | tuple) else value

        flattened = [
            {**message, "content": "".join(text_parts(message.get("content")))}
            for message in checked_messages(messages)
        ]
        try:
            prompt = self._inner.apply_chat_template(guarded(flattened), **guarded(options))
        except Exception as error:  # A template can raise any type of exception.
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        if guard not in prompt:
            return self._inner.encode(prompt, add_special_tokens=False, verbose=False)
        ids: list[int] = []
        for i, piece in enumerate(re.split(f"({self._marker_pattern.pattern})", prompt)):
            if i % 2:  # `split` puts the markers at the odd indices.
                ids.append(self._markers[piece])
            else:
                ids += self._without_markers.encode(piece.replace(guard, ""), add_special_tokens=False).ids
        return ids

    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        if options is None:
            return DecodingParser(self)
        if not {"<think>", "</think>"} <= self._markers.keys():
            return DecodingParser(self, self._special)
        start, end = self._markers["<think>"], self._markers["</think>"]
        # Some templates open the reasoning themselves. Render a short chat to see whether it ends inside <think>.
        prompt = self.apply_chat_template([{"role": "user", "content": "."}], **options)
        final_tags = [token for token in prompt[-4:] if token in (start, end)]
        return ThinkingParser(self, self._special, start, end, thinking=final_tags[-1:] == [start])


class ThinkingParser(DecodingParser):
    """A reply parser for a model that puts its reasoning between a `start` token and an `end` token.

    Pass `thinking=True` if the chat template has already written the `start` token.
    """

    def __init__(self, tokenizer: Tokenizer, hidden: Iterable[int], start: int, end: int, thinking: bool) -> None:
        super().__init__(tokenizer, {*hidden, start, end})
        self._start, self._end = start, end
        self._thinking = thinking

    @property
    def thinking(self) -> bool:
        return self._thinking

    def end_of_thinking(self) -> list[int]:
        return [self._end] if self._thinking else []

    def add(self, token: int) -> Delta:
        if token not in (self._start, self._end):
            return super().add(token)
        flushed = self.finish()
        self._thinking = token == self._start
        return flushed

    def finish(self) -> Delta:
        flushed = super().finish()
        return Delta(reasoning=flushed.text) if self._thinking else flushed
