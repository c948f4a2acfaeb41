"""The tokenizer and chat template of any model other than Kimi, loaded through transformers.

No code from the model's folder is run.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_kimi.checkpoint import files
from mlx_kimi.errors import CheckpointError, Error, InputError
from mlx_kimi.text.chat_options import reasoning_of, split_continued
from mlx_kimi.text.grammar import ReplyFormat
from mlx_kimi.text.images import Preprocessor
from mlx_kimi.text.jinja_template import ChatTemplate, image_sources
from mlx_kimi.text.parsers import harmony
from mlx_kimi.text.parsers.base import ReplyParser
from mlx_kimi.text.parsers.hosted import THINK_END, THINK_START, HostedParser
from mlx_kimi.text.prompt import ChatPositions, Prompt, ReplyStart, common_prefix_length
from mlx_kimi.text.tokenizer import (
    Message,
    Tokenizer,
    as_text,
    byte_level_bytes,
    checked_messages,
    leading_message_counts,
    text_parts,
    wrong_tokenizer_error,
)
from mlx_kimi.text.tools.reading import MARK, BlockReader
from mlx_kimi.utils.text_files import as_plain_utf8

# Made-up next turns, which show what a chat template does to a prompt when the conversation goes on.
_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
_USER_TURN = ({"role": "assistant", "content": "."}, {"role": "user", "content": "."})
_TOOL_TURN = (
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": "."},
)
_TAG = re.compile(r"<.+>|\[.+\]|｜.+｜")  # an added token that looks like this is a marker, even if it is not special
_IMAGE_MARKERS = _, _IMAGE_PAD, _ = "<|begin_of_image|>", "<|image|>", "<|end_of_image|>"  # GLM-5.2's
_GENERATION_PROMPT_TOKENS = 4  # a think tag among a prompt's last so many tokens is the new reply's


def from_folder(folder: Path) -> Any:
    """Load the transformers tokenizer in `folder`, without using the network."""
    from transformers import AutoTokenizer

    for path in folder.glob("[!.]*.json"):
        files.size_of(path)  # This raises a clear error if the file is only a Git LFS pointer.
    with as_plain_utf8(folder) as utf8_folder:
        return AutoTokenizer.from_pretrained(utf8_folder, trust_remote_code=False, local_files_only=True)


class HostedTokenizer(Tokenizer):
    """Wraps a transformers tokenizer so that a special token's name in a user's text stays ordinary text."""

    def __init__(
        self, make: Callable[[], Any], folder: Path, eos_token_ids: set[int], preprocessor: Preprocessor | None = None
    ) -> None:
        """`make` returns the transformers tokenizer. A model that takes images has a `preprocessor`."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or transformers advises installing PyTorch.
        try:
            self._inner = make()
        except Error:
            raise
        except Exception as error:  # transformers raises many types of exception.
            reason = " ".join(str(error).split())[:200]
            raise CheckpointError(
                f"transformers cannot read the tokenizer files in {folder} ({reason}). Copy them from the model's "
                "release, or choose another build."
            ) from error
        self._folder = folder
        added = self._inner.added_tokens_decoder.items()
        self.special_ids = {i for i, token in added if token.special}
        self._added = {i: token.content for i, token in added}
        self._markers = {token.content: i for i, token in added if token.special or _TAG.fullmatch(token.content)}
        # An image is a part of its message's content.
        self.marker_ids = {i for name, i in self._markers.items() if name not in _IMAGE_MARKERS}
        self._preprocessor = preprocessor if self._markers.keys() >= set(_IMAGE_MARKERS) else None
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # (?!) never matches.
        self.eos_token_ids = eos_token_ids | {self._inner.eos_token_id} - {None}
        self.eos_token_id = self._inner.eos_token_id if self._inner.eos_token else min(eos_token_ids, default=None)
        self.bos_token_id = self._inner.bos_token_id
        self._is_harmony = self._markers.keys() >= harmony.MARKERS
        if self._is_harmony:
            self.eos_token_ids |= {self._markers[name] for name in harmony.ENDS_OF_TURN}
            self.eos_token_ids.discard(self._markers[harmony.END])  # It ends the reasoning too.
        self.vocab_size = max(len(self._inner), max(self._added, default=0) + 1)
        image_markers = "".join(_IMAGE_MARKERS) if self._preprocessor else None
        self._template = ChatTemplate(self._inner, self._marker_pattern, image_markers)
        self.takes_tools = self._template.reads("tools")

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

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._inner.backend_tokenizer.decoder)

    @property
    def chat_template(self) -> object:
        return self._inner.chat_template or None

    def _encode(self, text: str, allow_special_tokens: bool, add_special_tokens: bool) -> list[int]:
        if self._marker_pattern.search(text) and not allow_special_tokens:
            return self._without_markers.encode(text, add_special_tokens=add_special_tokens).ids
        has_bos = bool(self._inner.bos_token) and text.startswith(self._inner.bos_token)
        return self._inner.encode(text, add_special_tokens=add_special_tokens and not has_bos, verbose=False)

    def encode_piece(self, text: str) -> list[int]:
        def encode(piece: str) -> list[int]:
            tokenizer = self._without_markers if self._marker_pattern.search(piece) else self._inner.backend_tokenizer
            return tokenizer.encode(piece, add_special_tokens=False).ids

        text = as_text(text)
        if self._is_byte_level:
            return encode(text)
        return encode("\x02" + text)[len(encode("\x02")) :]  # SentencePiece would put a space before the text

    def _decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self._inner.backend_tokenizer.id_to_token(token) or ""  # a model's padding has no text
        if self._is_byte_level:
            return byte_level_bytes(piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def _chat_ids(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int]:
        """The token ids of a chat. The template receives `options`, each under the name that it reads."""
        return self._render(messages, self._template.variables(self.chat_defaults, options))[0]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        images: Sequence[object] | None,
        max_image_tokens: int | None,
    ) -> Prompt:
        """The prompt for a chat, with the positions that the prefix cache needs.

        A template does not say where a message ends. So each position is found by rendering fewer or more messages,
        and counting the tokens that this shares with the prompt.
        """
        variables = self._template.variables(self.chat_defaults, options)
        ids, reply_start = self._render(messages, variables)
        history, _ = split_continued(messages, variables)

        def shared_with(others: Sequence[Message], if_refused: int) -> int:
            try:
                rendered = self._encode_chat(others, variables | {"add_generation_prompt": False})
            except InputError:  # A template may refuse tool calls, or a conversation that has no user message.
                return if_refused
            return common_prefix_length(rendered, ids)

        system_count, count_before_last_user = leading_message_counts(history)
        system_end = shared_with(history[:system_count], 0)
        last_user_start = shared_with(history[:count_before_last_user], system_end)
        messages_end = shared_with(history, len(ids))
        next_user_turn = shared_with([*history, *_USER_TURN], messages_end)
        next_turn = next_user_turn
        if options.get("tools") or messages[-1]["role"] == "tool":
            next_turn = shared_with([*history, *_TOOL_TURN], messages_end)
        positions = ChatPositions(system_end, last_user_start, messages_end, next_turn, next_user_turn)
        if sources := images or image_sources(messages):
            return replace(self._insert_images(ids, positions, sources, max_image_tokens), reply_start=reply_start)
        return Prompt(ids, positions, reply_start=reply_start)

    def with_images(self, ids: list[int], images: Sequence[object], max_image_tokens: int | None) -> Prompt:
        return self._insert_images(ids, None, images, max_image_tokens)

    def _insert_images(
        self, ids: list[int], positions: ChatPositions | None, sources: Sequence[object], max_tokens: int | None
    ) -> Prompt:
        if self._preprocessor is None:
            return super().with_images(ids, sources, max_tokens)
        images = [self._preprocessor(source, max_tokens) for source in sources]
        return Prompt.expand_images(ids, positions, self._markers[_IMAGE_PAD], images)

    def reply_parser(self, options: Mapping[str, Any] | None, start: ReplyStart) -> ReplyParser:
        if options is None:
            return super().reply_parser(options, start)
        names = {token: name for name, token in self._markers.items()}
        if self._is_harmony:
            end_of_thinking = self._encode_markup(harmony.END + harmony.AFTER_REASONING)
            return harmony.HarmonyParser(self.decode, names, start, end_of_thinking)
        reader = None
        if options.get("tools") and self._template.call_syntax:
            reader = BlockReader(self._template.call_syntax, options["tools"], self._marked)
        return HostedParser(self.decode, names, self.special_ids, reader, start.is_reasoning)

    @cached_property
    def reply_format(self) -> ReplyFormat:
        if self._is_harmony:
            return ReplyFormat(self._markers, None, None, harmony.END, harmony.AFTER_REASONING)
        return ReplyFormat(self._markers, self._template.call_syntax, THINK_START, THINK_END)

    def _marked(self, text: str) -> str:
        return self._marker_pattern.sub(lambda marker: MARK + marker[0], text)

    def _render(self, messages: Sequence[Message], given: Mapping[str, Any]) -> tuple[list[int], ReplyStart]:
        """The token ids of a chat, which may end inside a last message that is to be continued."""
        variables = dict(given)
        history, continued = split_continued(checked_messages(messages), variables)
        ids = self._encode_chat(history, variables)
        answer = "".join(text_parts((continued or {}).get("content")))
        if self._is_harmony and variables["add_generation_prompt"]:
            if answer or variables.get("thinking") is False:
                ids += self._encode_markup(harmony.ANSWER_HEADER) + self.encode_piece(answer)
                return ids, ReplyStart(answer=answer, is_answering=True)
            if variables.get("response_format"):  # A grammar has to know that the reasoning comes first.
                return ids + self._encode_markup(harmony.REASONING_HEADER), ReplyStart(is_reasoning=True)
        if not {THINK_START, THINK_END} <= self._markers.keys():
            return ids + self.encode_piece(answer), ReplyStart(answer=answer)

        start, end = self._markers[THINK_START], self._markers[THINK_END]
        tags = [token for token in ids[-_GENERATION_PROMPT_TOKENS:] if token in (start, end)]
        is_reasoning = tags[-1:] == [start]
        reasoning = "".join(text_parts(reasoning_of(continued or {})))
        if reasoning and end not in tags:
            ids += ([] if is_reasoning else [start]) + self.encode_piece(reasoning)
            is_reasoning = True
        if answer:
            return ids + ([end] if is_reasoning else []) + self.encode_piece(answer), ReplyStart(answer=answer)
        may_reason = not (tags or is_reasoning) and self._template.mentions(THINK_START)
        return ids, ReplyStart(is_reasoning, may_reason)

    def _encode_markup(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def _encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        text, guard = self._template.render(messages, variables)
        if guard not in text:
            return self._encode_markup(text)
        ids: list[int] = []
        for i, piece in enumerate(re.split(f"({self._marker_pattern.pattern})", text)):
            if i % 2:  # `split` puts the markers at the odd indices.
                ids.append(self._markers[piece])
            else:
                ids += self._without_markers.encode(piece.replace(guard, ""), add_special_tokens=False).ids
        return ids
