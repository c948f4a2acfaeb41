"""The tokenizer of Kimi K3 and Kimi-Linear: tiktoken ranks, then 256 special tokens."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import tiktoken

from mlx_kimi.checkpoint import files
from mlx_kimi.configs.common import text_config
from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.text import chat, k3_format, linear_format
from mlx_kimi.text.images import Preprocessor, PromptImage
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.text.reply_parsers import K3Parser, LinearParser, TextParser
from mlx_kimi.text.tokenizer import Message, ReplyParser, Tokenizer, as_ids, as_text, checked_messages, foreign

RANK_FILES = ("tiktoken.model", "tokenizer.model")  # a release's name, and a container's
SPECIAL_TOKENS = 256
K3_SPECIALS = {  # by their distance from the last ordinary token
    **dict(enumerate(["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"])),
    **{6: "[start_header_id]", 7: "[end_header_id]", 9: "[EOT]", 65: "<osagent_mode>", 254: "[UNK]", 255: "[PAD]"},
    **dict(enumerate(["<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"], 18)),
}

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


def checked_ranks(ranks: dict[bytes, int]) -> dict[bytes, int]:
    if sorted(ranks.values()) != [*range(len(ranks))] or any(bytes([b]) not in ranks for b in range(256)):
        raise ValueError("tokens are missing from it")
    return ranks


def parse_ranks(data: bytes) -> dict[bytes, int]:
    lines = (line.split() for line in data.removeprefix(b"\xef\xbb\xbf").splitlines())
    return checked_ranks({base64.b64decode(token, validate=True): int(rank) for token, rank in filter(None, lines)})


def read_special_names(folder: Path) -> tuple[Path, dict[int, str]]:
    path = folder / "specials.json"
    with files.parsing(path):
        if path.exists():
            return path, {int(entry["id"]): str(entry["text"]) for entry in files.read_json(path, list)}
    path = folder / "tokenizer_config.json"
    with files.parsing(path):
        named = files.read_json(path).get("added_tokens_decoder", {}) if path.exists() else {}
        return path, {int(i): str(entry["content"]) for i, entry in named.items()}


class Vocabulary(NamedTuple):
    ranks_file: Path
    ranks: dict[bytes, int]
    names_file: Path
    names: dict[int, str]  # of the special tokens


class KimiTokenizer(Tokenizer):
    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_token_ids: set[int],
        images: Callable[[], Preprocessor],
    ) -> None:
        (path, ranks, self._names_file, names), self._images = vocabulary, images
        self._ranks_file = path
        self.first_special, self.vocab_size = len(ranks), len(ranks) + SPECIAL_TOKENS
        special = range(self.first_special, self.vocab_size)
        if any(i not in special for i in names):
            raise CheckpointError(
                f"{path} has {len(ranks):,} tokens, which does not suit its {self._names_file.name}. "
                "It is short, or another model's. Copy it from the model's release."
            )
        self._special_bytes = {i: as_text(names.get(i, f"<|reserved_token_{i}|>")).encode() for i in special}
        self.special_tokens = {name.decode(): i for i, name in self._special_bytes.items()}
        self._marker = re.compile(f"({'|'.join(map(re.escape, self.special_tokens))})")
        self._encoding = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
        self.follows = {"tools", "tool_choice", "response_format"} if self._is_k3 else {"tools"}
        ends = ("[EOS]", k3_format.END_OF_MESSAGE, linear_format.END_OF_TURN)
        self.eos_token_ids = eos_token_ids | {self.special_tokens[name] for name in ends if name in self.special_tokens}

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:
        """K3 and Kimi-Linear share their ranks, and give the special tokens different meanings."""
        # A model may pad its vocabulary, so where the config says where the special tokens lie, that decides.
        ids = [own.get(f"{end}_token_id") for own in (config, text_config(config)) for end in ("bos", "eos")]
        misplaced = any(type(i) is int and i < vocab_size and not 0 <= i - self.first_special < 16 for i in ids)
        if vocab_size < self.first_special or (misplaced and vocab_size != self.vocab_size):
            raise foreign(self._ranks_file, f"it has {self.vocab_size:,} tokens, and the model {vocab_size:,}")
        is_k3 = config.get("model_type") != "kimi_linear"
        if is_k3 != self._is_k3 and (self._is_k3 or linear_format.END_OF_TURN in self.special_tokens):
            raise foreign(self._names_file, f"it names the chat markers of {'Kimi-Linear' if is_k3 else 'K3'}")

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
        """With one pad for each image. The options are the fields of `chat.Options`."""
        pieces, sizes = self._render(messages, options), options.get("image_sizes")
        if sizes is None:
            sizes = [self._preprocessor(piece.source).size for piece in pieces if isinstance(piece, chat.Image)]
        return self._encode(pieces, sizes)[0]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        images: Sequence[object] | None,
        max_image_tokens: int | None,
    ) -> Prompt:
        pictures = [self._preprocessor(image, max_image_tokens) for image in images or ()]
        pieces = self._render(messages, {**options, "image_sizes": [picture.size for picture in pictures]})
        pictures = pictures or [
            self._preprocessor(p.source, max_image_tokens) for p in pieces if isinstance(p, chat.Image)
        ]
        return self._around(*self._encode(pieces, [picture.size for picture in pictures]), pictures)

    def with_images(self, ids: list[int], images: Sequence[object], max_image_tokens: int | None) -> Prompt:
        return self._around(ids, [], [self._preprocessor(image, max_image_tokens) for image in images])

    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        if options is None:
            return TextParser(self.token_bytes)
        markers = {i: name for name, i in self.special_tokens.items()}
        if not self._is_k3:
            return LinearParser(self.token_bytes, markers)
        to_answer, _ = self._encode(k3_format.closing("think") + k3_format.opening("response"), [])
        return K3Parser(self.token_bytes, markers, self._options(options).thinking, to_answer)

    @property
    def _is_k3(self) -> bool:
        """The two models give the same ids different meanings, so the names tell which format this is."""
        return k3_format.OPEN in self.special_tokens

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return self._images()

    def _options(self, options: Mapping[str, Any]) -> chat.Options:
        """A thinking option of None is one that was not given."""
        given = {name: value for name, value in options.items() if (name, value) != ("thinking", None)}
        return chat.Options.parse({**self.chat_defaults, **given})

    def _render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[chat.Piece]:
        if not self._is_k3 and linear_format.END_OF_TURN not in self.special_tokens:
            raise CheckpointError(
                f"{self._names_file} is missing or names no chat markers. Copy it from the model's release, "
                "or continue raw text with --ignore-chat-template."
            )
        return (k3_format if self._is_k3 else linear_format).render(checked_messages(messages), self._options(options))

    def _encode(self, pieces: Sequence[chat.Piece], sizes: Any) -> tuple[list[int], list[int]]:
        """Ids and marks."""
        try:
            images = [k3_format.image(*map(index, size)) for size in sizes]
        except TypeError as error:
            raise InputError("image_sizes must be a list of (width, height).") from error
        _require_one_each(sum(isinstance(piece, chat.Image) for piece in pieces), len(images))
        ids, checkpoints = list[int](), []
        for piece in pieces:
            if piece is None:
                checkpoints.append(len(ids))
                continue
            for text in images.pop(0) if isinstance(piece, chat.Image) else [piece]:
                if isinstance(text, chat.Marker) and text not in self.special_tokens:
                    raise CheckpointError(f"{self._names_file} does not name {text}, so this model cannot take that.")
                ids += [self.special_tokens[text]] if isinstance(text, chat.Marker) else self.encode(text)
        return ids, checkpoints

    def _around(self, ids: list[int], checkpoints: list[int], pictures: list[PromptImage]) -> Prompt:
        pads = [at for at, i in enumerate(ids) if i == self.special_tokens.get(k3_format.MEDIA_PAD)]
        _require_one_each(len(pads), len(pictures))
        return Prompt.around(ids, checkpoints, dict(zip(pads, pictures, strict=True)))


def _require_one_each(places: int, images: int) -> None:
    if places != images:
        raise InputError(f"The prompt has places for {places} images, and {images} were given. Give one for each.")
