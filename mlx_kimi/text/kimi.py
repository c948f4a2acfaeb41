"""The tokenizer of Kimi K3 and Kimi-Linear: tiktoken ranks, then 256 special tokens."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tiktoken

from mlx_kimi.checkpoint import files
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.text import chat
from mlx_kimi.text.reply import ReplyReader
from mlx_kimi.text.tokenizer import Message, Reader, Tokenizer, as_ids, as_text, checked_messages

RANK_FILES = ("tiktoken.model", "tokenizer.model")  # a release's name, and a container's
SPECIAL_TOKENS = 256

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}",
        f"{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_LONGEST_TEXT, _LONGEST_RUN = 400_000, 25_000  # characters that the release encodes at a time


def _stretches(text: str) -> Iterator[str]:
    """Cuts very long text where the release does, which bounds the time that one word can take."""
    for start in range(0, len(text), _LONGEST_TEXT):
        part, done = text[start : start + _LONGEST_TEXT], 0
        for run in re.finditer(r"\s+|\S+", part) if len(part) > _LONGEST_RUN else ():
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield part[done:cut]
                done = cut
        yield part[done:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    with files.parsing(path):
        lines = (line.split() for line in files.read_small(path).removeprefix(b"\xef\xbb\xbf").splitlines())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in filter(None, lines)}
        if sorted(ranks.values()) != [*range(len(ranks))] or any(bytes([b]) not in ranks for b in range(256)):
            raise ValueError("tokens are missing from it")
    return ranks


def read_special_names(folder: Path) -> tuple[Path, dict[int, str]]:
    path = folder / "specials.json"
    with files.parsing(path):
        if path.exists():
            return path, {int(entry["id"]): str(entry["text"]) for entry in files.read_json(path, list)}
    path = folder / "tokenizer_config.json"
    with files.parsing(path):
        named = files.read_json(path).get("added_tokens_decoder", {}) if path.exists() else {}
        return path, {int(i): str(entry["content"]) for i, entry in named.items()}


class KimiTokenizer(Tokenizer):
    def __init__(self, path: Path, eos_token_ids: set[int], vocab_size: int | None = None) -> None:
        ranks = _read_ranks(path)
        self._names_file, names = read_special_names(path.parent)
        self.first_special, self.vocab_size = len(ranks), len(ranks) + SPECIAL_TOKENS
        special = range(self.first_special, self.vocab_size)
        if (vocab_size or self.vocab_size) < self.first_special or any(i not in special for i in names):
            raise CheckpointError(
                f"{path} has {len(ranks):,} tokens, which does not suit this model or its {self._names_file.name}. "
                "It is short, or another model's. Copy it from the model's release."
            )
        self._special_bytes = {i: names.get(i, f"<|reserved_token_{i}|>").encode() for i in special}
        self.special_tokens = {name.decode(): i for i, name in self._special_bytes.items()}
        self._marker = re.compile(f"({'|'.join(map(re.escape, self.special_tokens))})")
        self._encoding = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
        ends = ("[EOS]", chat.END_OF_MESSAGE, chat.END_OF_TURN)
        self.eos_token_ids = eos_token_ids | {self.special_tokens[name] for name in ends if name in self.special_tokens}

    def encode(self, text: str, *, allow_special_tokens: bool = False) -> list[int]:
        """Marker strings stay ordinary text, unless `allow_special_tokens`. Nothing is added, not even a BOS."""
        text, ids = as_text(text), []
        for i, piece in enumerate(self._marker.split(text) if allow_special_tokens else [text]):
            if i % 2:
                ids.append(self.special_tokens[piece])
            else:
                ids += [token for stretch in _stretches(piece) for token in self._encoding.encode_ordinary(stretch)]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, as_ids(ids))).decode("utf-8", "replace")

    def token_bytes(self, token: int) -> bytes:
        if token < 0:
            raise InputError(f"{token} is not a token id.")
        if token < self.first_special:
            return self._encoding.decode_single_token_bytes(token)
        return self._special_bytes.get(token) or f"<|reserved_token_{token}|>".encode()

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """Options: thinking, thinking_effort and add_generation_prompt."""
        # The two models give the same ids different meanings, so the names tell which format this is.
        if chat.OPEN not in self.special_tokens and chat.END_OF_TURN not in self.special_tokens:
            raise CheckpointError(
                f"{self._names_file} is missing or names no chat markers. Copy it from the model's release, "
                "or continue raw text with --ignore-chat-template."
            )
        render = chat.k3 if chat.OPEN in self.special_tokens else chat.kimi_linear
        pieces = render(checked_messages(messages), chat.Options.parse({**self.chat_defaults, **options}))
        with files.parsing(self._names_file):
            markers = {piece: [self.special_tokens[piece]] for piece in pieces if isinstance(piece, chat.Marker)}
        return [
            i for piece in pieces for i in (markers[piece] if isinstance(piece, chat.Marker) else self.encode(piece))
        ]

    def reader(self, options: Mapping[str, Any] | None) -> Reader:
        if options is None:
            return ReplyReader(self.token_bytes, {}, thinking=False)
        markers = {i: name for name, i in self.special_tokens.items()}
        return ReplyReader(
            self.token_bytes,
            markers,
            chat.OPEN in self.special_tokens and chat.Options.parse({**self.chat_defaults, **options}).thinking,
        )
