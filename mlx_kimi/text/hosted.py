"""A hosted model's own tokenizer and chat template, through transformers. No code from its folder is run."""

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
    foreign,
    text_parts,
)
from mlx_kimi.utils.text_files import as_plain_utf8


def from_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer

    for path in folder.glob("[!.]*.json"):
        files.size_of(path)  # which names a Git LFS pointer
    with as_plain_utf8(folder) as plain:
        return AutoTokenizer.from_pretrained(plain, trust_remote_code=False, local_files_only=True)


class HostedTokenizer(Tokenizer):
    def __init__(self, make: Callable[[], Any], folder: Path, eos_token_ids: set[int]) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would advise installing PyTorch
        try:
            self._inner = make()
        except Error:
            raise
        except Exception as error:  # transformers raises many kinds
            reason = " ".join(str(error).split())[:200]
            raise CheckpointError(
                f"Cannot read the tokenizer files in {folder} ({reason}). Download them again."
            ) from error
        self._folder = folder
        added = self._inner.added_tokens_decoder.items()
        self._special = {i for i, token in added if token.special}
        self._markers = {t.content: i for i, t in added if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content)}
        self._marker = re.compile("|".join(map(re.escape, sorted(self._markers, key=len, reverse=True))) or "(?!)")
        self.eos_token_ids = eos_token_ids | {self._inner.eos_token_id} - {None}

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:
        """Models pad their vocabulary, and tokenizers add a few tokens that their model lacks."""
        if not 0.9 * vocab_size - 2048 <= len(self._inner) <= vocab_size + 16:
            path = self._folder / "tokenizer.json" if (self._folder / "tokenizer.json").exists() else self._folder
            raise foreign(path, f"it has {len(self._inner):,} tokens, and the model {vocab_size:,}")

    @cached_property
    def _unmarked(self) -> Any:
        """The same tokenizer without its markers, for text that spells one."""
        from tokenizers import Tokenizer

        spec = json.loads(self._inner.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))

    def encode(self, text: str) -> list[int]:
        text = as_text(text)
        return self._unmarked.encode(text).ids if self._marker.search(text) else self._inner.encode(text, verbose=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode(as_ids(ids), clean_up_tokenization_spaces=False)

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """Options go to the template. `thinking` is also given as `enable_thinking`."""
        if not self._inner.chat_template:
            raise InputError("This model has no chat template. Continue raw text with --ignore-chat-template.")
        options = {"add_generation_prompt": True, **self.chat_defaults, **options, "tokenize": False}
        if "thinking" in options:
            options.setdefault("enable_thinking", options["thinking"])
        # Markers in the messages are broken by a random word while the template's own are found.
        guard = secrets.token_hex(16)

        def guarded(value: Any) -> Any:
            if isinstance(value, str):
                return self._marker.sub(lambda match: match[0][0] + guard + match[0][1:], as_text(value))
            if isinstance(value, Mapping):
                return {guarded(key): guarded(item) for key, item in value.items()}
            return [guarded(item) for item in value] if isinstance(value, list | tuple) else value

        plain = [{**m, "content": "".join(text_parts(m.get("content")))} for m in checked_messages(messages)]
        try:
            prompt = self._inner.apply_chat_template(guarded(plain), **guarded(options))
        except Exception as error:  # the template raises what it likes
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        if guard not in prompt:
            return self._inner.encode(prompt, add_special_tokens=False, verbose=False)
        ids: list[int] = []
        for i, piece in enumerate(re.split(f"({self._marker.pattern})", prompt)):
            ids += (
                [self._markers[piece]]
                if i % 2
                else self._unmarked.encode(piece.replace(guard, ""), add_special_tokens=False).ids
            )
        return ids

    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        if options is None:
            return DecodingParser(self)
        if not {"<think>", "</think>"} <= self._markers.keys():
            return DecodingParser(self, self._special)
        tags = self._markers["<think>"], self._markers["</think>"]
        prompt = self.apply_chat_template([{"role": "user", "content": "."}], **options)
        return ThinkingReader(self, self._special, *tags, [i for i in prompt[-4:] if i in tags][-1:] == [tags[0]])


class ThinkingReader(DecodingParser):
    """For a model that reasons between two tokens, the first of which its template may have written."""

    def __init__(self, tokenizer: Tokenizer, hidden: Iterable[int], opens: int, closes: int, thinking: bool) -> None:
        super().__init__(tokenizer, {*hidden, opens, closes})
        self._opens, self._closes, self._thinking = opens, closes, thinking

    @property
    def thinking(self) -> bool:
        return self._thinking

    def end_of_thinking(self) -> list[int]:
        return [self._closes] * self._thinking

    def add(self, token: int) -> Delta:
        if token not in (self._opens, self._closes):
            return super().add(token)
        held, self._thinking = self.finish(), token == self._opens
        return held

    def finish(self) -> Delta:
        held = super().finish()
        return Delta(reasoning=held.text) if self._thinking else held
