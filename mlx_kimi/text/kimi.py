"""The tokenizer of Kimi K3 and Kimi-Linear: a tiktoken BPE vocabulary, followed by 256 special tokens."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import tiktoken

from mlx_kimi.checkpoint import files
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.text import chat, k3_format, linear_format
from mlx_kimi.text.chat_options import reasoning_of, split_continued, with_standard_thinking
from mlx_kimi.text.grammar import ReplyFormat
from mlx_kimi.text.images import Preprocessor, PromptImage
from mlx_kimi.text.parsers.base import ReplyParser, TextParser
from mlx_kimi.text.parsers.k3 import K3Parser
from mlx_kimi.text.parsers.linear import LinearParser
from mlx_kimi.text.prompt import ChatPositions, Prompt, ReplyStart, check_image_count
from mlx_kimi.text.tokenizer import (
    Message,
    Tokenizer,
    as_text,
    checked_messages,
    text_parts,
    wrong_tokenizer_error,
)
from mlx_kimi.text.tools import syntax

RANK_FILES = ("tiktoken.model", "tokenizer.model")  # the vocabulary file's name in a release, and in a container
SPECIAL_TOKENS = 256
# The names of K3's special tokens, keyed by their offset from the first special token.
K3_SPECIALS = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|end_of_msg|>",
    3: "<|open|>",
    4: "<|close|>",
    5: "<|sep|>",
    6: "[start_header_id]",
    7: "[end_header_id]",
    9: "[EOT]",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    65: "<osagent_mode>",
    254: "[UNK]",
    255: "[PAD]",
}

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The pre-tokenization pattern, which splits text into words before the BPE merges.
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_MAX_TEXT_CHARS = 400_000  # the most characters that the release's tokenizer encodes at a time
_MAX_RUN_CHARS = 25_000  # the longest run of whitespace, or of other characters, that it encodes at a time


def split_long_text(text: str) -> Iterator[str]:
    """Split very long text where the release's tokenizer does. This bounds the time that one long word can take."""
    for start in range(0, len(text), _MAX_TEXT_CHARS):
        part = text[start : start + _MAX_TEXT_CHARS]
        done = 0
        if len(part) > _MAX_RUN_CHARS:
            for run in re.finditer(r"\s+|\S+", part):
                for cut in range(run.start() + _MAX_RUN_CHARS, run.end(), _MAX_RUN_CHARS):
                    yield part[done:cut]
                    done = cut
        yield part[done:]


def checked_ranks(ranks: dict[bytes, int]) -> dict[bytes, int]:
    """Return a BPE vocabulary after checking that its ranks have no gaps and that every single byte is a token."""
    if sorted(ranks.values()) != [*range(len(ranks))] or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("tokens are missing from it")
    return ranks


def parse_ranks(data: bytes) -> dict[bytes, int]:
    """Parse a tiktoken vocabulary file, in which each line is a base64 token and its rank."""
    lines = (line.split() for line in data.removeprefix(b"\xef\xbb\xbf").splitlines())
    return checked_ranks({base64.b64decode(token, validate=True): int(rank) for token, rank in filter(None, lines)})


def read_special_names(folder: Path) -> tuple[Path, dict[int, str]]:
    """The file that names the special tokens, and their names by id.

    A container has them in specials.json, and a release in tokenizer_config.json.
    """
    path = folder / "specials.json"
    with files.parsing(path):
        if path.exists():
            return path, {int(entry["id"]): str(entry["text"]) for entry in files.read_json(path, list)}
    path = folder / "tokenizer_config.json"
    with files.parsing(path):
        named = files.read_json(path).get("added_tokens_decoder", {}) if path.exists() else {}
        return path, {int(i): str(entry["content"]) for i, entry in named.items()}


class Vocabulary(NamedTuple):
    """A Kimi vocabulary, with the files that it came from, so that errors can name them."""

    ranks_file: Path
    ranks: dict[bytes, int]  # each ordinary token's BPE rank, which is also its id
    names_file: Path
    names: dict[int, str]  # the special tokens' names, by id


class KimiTokenizer(Tokenizer):
    """The tokenizer and chat template of Kimi K3 or Kimi-Linear. The special tokens' names decide which it is."""

    takes_tools = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_token_ids: set[int],
        make_preprocessor: Callable[[], Preprocessor],
    ) -> None:
        path, ranks, names_file, names = vocabulary
        self._ranks_file = path
        self._names_file = names_file
        self._make_preprocessor = make_preprocessor
        self.first_special = len(ranks)
        self.vocab_size = len(ranks) + SPECIAL_TOKENS
        special = range(self.first_special, self.vocab_size)
        if any(i not in special for i in names):
            raise CheckpointError(
                f"{path} has {len(ranks):,} tokens, which does not suit its {self._names_file.name}. "
                "It is short, or another model's. Copy it from the model's release."
            )
        self._special_bytes = {i: as_text(names.get(i, f"<|reserved_token_{i}|>")).encode() for i in special}
        self.special_tokens = {name.decode(): i for i, name in self._special_bytes.items()}
        # An image is a part of its message's content.
        self.marker_ids = {i for name, i in self.special_tokens.items() if not name.startswith("<|media_")}
        self._marker_pattern = re.compile(f"({'|'.join(map(re.escape, self.special_tokens))})")
        self._encoding = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
        ends = ("[EOS]", k3_format.END_OF_MESSAGE, linear_format.END_OF_TURN)
        self.eos_token_ids = eos_token_ids | {self.special_tokens[name] for name in ends if name in self.special_tokens}
        self.eos_token_id = self.special_tokens.get("[EOS]", min(self.eos_token_ids, default=None))
        self.bos_token_id = self.special_tokens.get("[BOS]")
        self.special_ids = set(special)

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:
        """Raise if the vocabulary's size, or the special tokens' names, belong to another model.

        K3 and Kimi-Linear have the same ordinary tokens but different special ones, so the size alone cannot tell.
        """
        # A model may pad its vocabulary. So a different size is accepted if the config's BOS and EOS ids are among
        # this tokenizer's first special tokens.
        ids = [
            section.get(key) for section in (config, text_config(config)) for key in ("bos_token_id", "eos_token_id")
        ]
        misplaced = any(type(i) is int and i < vocab_size and not 0 <= i - self.first_special < 16 for i in ids)
        if vocab_size < self.first_special or (misplaced and vocab_size != self.vocab_size):
            raise wrong_tokenizer_error(
                self._ranks_file, f"it has {self.vocab_size:,} tokens, and the model {vocab_size:,}"
            )
        model_is_k3 = is_kimi(config) and config.get("model_type") != "kimi_linear"
        if model_is_k3 != self._is_k3 and self._has_chat_markers:
            other = "Kimi-Linear" if model_is_k3 else "K3"
            raise wrong_tokenizer_error(self._names_file, f"it names the chat markers of {other}")

    def _encode(self, text: str, allow_special_tokens: bool, add_special_tokens: bool) -> list[int]:
        pieces = self._marker_pattern.split(text) if allow_special_tokens else [text]
        ids = []
        for i, piece in enumerate(pieces):
            if i % 2:  # `split` puts the markers at the odd indices.
                ids.append(self.special_tokens[piece])
            else:
                for part in split_long_text(piece):
                    ids += self._encoding.encode_ordinary(part)
        return ids

    def _decode(self, ids: list[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode("utf-8", "replace")

    @property
    def chat_template(self) -> str | None:
        return f"{'K3' if self._is_k3 else 'Kimi-Linear'}'s chat format, built in" if self._has_chat_markers else None

    def token_bytes(self, token: int) -> bytes:
        if token < 0:
            raise InputError(f"{token} is not a token id.")
        if token < self.first_special:
            return self._encoding.decode_single_token_bytes(token)
        return self._special_bytes.get(token) or f"<|reserved_token_{token}|>".encode()

    def _chat_ids(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int]:
        """The token ids of a chat, with one pad token for each image. The options are the fields of `chat.Options`."""
        pieces, _ = self._render(messages, options)
        sizes = options.get("image_sizes")
        if sizes is None:
            sizes = [self._preprocessor(piece.source).size for piece in pieces if isinstance(piece, chat.Image)]
        return self._encode_pieces(pieces, sizes)[0]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        images: Sequence[object] | None,
        max_image_tokens: int | None,
    ) -> Prompt:
        """The prompt for a chat. Its images are `images` if any are given, and otherwise those in the messages."""
        processed = [self._preprocessor(image, max_image_tokens) for image in images or ()]
        pieces, reply_start = self._render(messages, {**options, "image_sizes": [image.size for image in processed]})
        if not processed:
            sources = [piece.source for piece in pieces if isinstance(piece, chat.Image)]
            processed = [self._preprocessor(source, max_image_tokens) for source in sources]
        ids, positions = self._encode_pieces(pieces, [image.size for image in processed])
        system_end, last_user_start, messages_end, next_turn = positions  # Neither format rewrites earlier turns.
        chat_positions = ChatPositions(system_end, last_user_start, messages_end, next_turn, next_turn)
        return replace(self._insert_images(ids, chat_positions, processed), reply_start=reply_start)

    def with_images(self, ids: list[int], images: Sequence[object], max_image_tokens: int | None) -> Prompt:
        return self._insert_images(ids, None, [self._preprocessor(image, max_image_tokens) for image in images])

    def reply_parser(self, options: Mapping[str, Any] | None, start: ReplyStart) -> ReplyParser:
        if options is None:
            return TextParser(self.token_bytes)
        markers = {i: name for name, i in self.special_tokens.items()}
        if not self._is_k3:
            return LinearParser(self.token_bytes, markers)
        end_of_thinking, _ = self._encode_pieces(k3_format.closing("think") + k3_format.opening("response"), [])
        return K3Parser(self.token_bytes, markers, start.is_reasoning, end_of_thinking)

    @cached_property
    def reply_format(self) -> ReplyFormat:
        if not self._is_k3:
            return ReplyFormat(self.special_tokens, syntax.KIMI_K2)
        return ReplyFormat(
            self.special_tokens,
            syntax.K3,
            reasoning_end=k3_format.CLOSE,
            after_reasoning="think<|sep|><|open|>response<|sep|>",
            answer_end="<|close|>response<|sep|>",
            reply_end="<|close|>message<|sep|>",
        )

    @property
    def _is_k3(self) -> bool:
        """Whether the chat format is K3's. The two models use the same special ids, so only the names can tell."""
        return k3_format.OPEN in self.special_tokens

    @property
    def _has_chat_markers(self) -> bool:
        return self._is_k3 or linear_format.END_OF_TURN in self.special_tokens

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return self._make_preprocessor()

    def _render(self, messages: Sequence[Message], given: Mapping[str, Any]) -> tuple[list[chat.Piece], ReplyStart]:
        if not self._has_chat_markers:
            raise CheckpointError(
                f"{self._names_file} is missing or names no chat markers. Copy it from the model's release, "
                "or continue raw text with --ignore-chat-template."
            )
        chat_format = k3_format if self._is_k3 else linear_format
        values = {**self.chat_defaults, **with_standard_thinking(given)}
        history, continued = split_continued(checked_messages(messages), values)
        options = chat.Options.parse(values)
        answer = "".join(text_parts((continued or {}).get("content")))
        reasoning = "".join(text_parts(reasoning_of(continued or {})))
        pieces = chat_format.render(history, options)
        if continued:
            pieces += chat_format.continuation(reasoning, answer, options)
        return pieces, ReplyStart(is_reasoning=self._is_k3 and bool(options.thinking) and not answer, answer=answer)

    def _encode_pieces(self, pieces: Sequence[chat.Piece], image_sizes: Any) -> tuple[list[int], list[int]]:
        """The token ids of a rendered chat, and the position of each piece that is None."""
        try:
            images = [k3_format.image(*map(index, size)) for size in image_sizes]
        except TypeError as error:
            raise InputError("image_sizes must be a list of (width, height).") from error
        check_image_count(sum(isinstance(piece, chat.Image) for piece in pieces), len(images))
        ids: list[int] = []
        positions = []
        for piece in pieces:
            if piece is None:
                positions.append(len(ids))
                continue
            texts = images.pop(0) if isinstance(piece, chat.Image) else [piece]
            for text in texts:
                if not isinstance(text, chat.Marker):
                    ids += self.encode_piece(text)
                elif text in self.special_tokens:
                    ids.append(self.special_tokens[text])
                else:
                    raise CheckpointError(f"{self._names_file} does not name {text}, so this model cannot take that.")
        return ids, positions

    def _insert_images(self, ids: list[int], positions: ChatPositions | None, images: list[PromptImage]) -> Prompt:
        """A prompt in which `images` take the places of the pad tokens in `ids`, in order."""
        return Prompt.expand_images(ids, positions, self.special_tokens.get(k3_format.MEDIA_PAD), images)
