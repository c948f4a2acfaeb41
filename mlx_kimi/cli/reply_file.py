"""`generate --output FILE`: the answer as it comes, and in FILE.resume all that is needed to go on after a kill."""

import json
import os
import secrets
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from mlx_kimi.cli.common import flag_name
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.engine.outputs import Step

FORMAT_VERSION = 1
_FLAGS = {"response_format": "--json-schema"}  # those that are not named like their option
_MAY_CHANGE = ("max_tokens", "max_thinking_tokens", "image")  # an image may move, since its content is compared


class ResumeLog:
    """FILE.resume: a header line of JSON, and then a line for each token, written before its text reaches FILE.

    The header has the request and the model's settings. In a batch, each token follows the index of its prompt.
    """

    def __init__(self, path: Path, resume: bool, is_batch: bool = False) -> None:
        self._path = expanded(path)
        self._log_path = self._path.with_name(f"{self._path.name}.resume")
        self._whole_lines_size = 0  # the bytes of the log, without a last line that a kill cut short
        self.header: dict[str, Any] = {}  # empty until there is a request
        self.tokens_by_prompt: dict[int, array[int]] = {}  # what an earlier run generated. A single reply's index is 0.
        durable.check_output_path(self._path)
        if not os.access(self._path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}. Give --output a file in a folder that exists and is writable.")
        if resume and self._log_path.exists():
            self._read(is_batch)
        elif self._path.exists() and (self._path.stat().st_size or self._log_path.exists()):
            way_out = "Add --resume to continue it, or choose" if self._log_path.exists() else "Choose"
            raise InputError(f"{path} exists, and would be lost. {way_out} another --output.")

    def merge_request(self, given: dict[str, Any], may_change: Sequence[str]) -> dict[str, Any]:
        """Returns the recorded request with `given` added. Only options in `may_change` may differ from it."""
        if not self.header:  # a seed is always recorded, so that a resumed reply is the one that it would have been
            self.header["request"] = {"seed": secrets.randbits(62)} | given
        recorded = self.header["request"]
        for name, value in given.items():
            if name not in may_change and recorded.get(name) != value:
                raise InputError(
                    f"{self._path} was begun with another {_FLAGS.get(name) or flag_name(name)}. Leave it out."
                )
        return recorded | given

    def require_same(self, **facts: object) -> None:
        """Records facts such as the model's hash. If the header has them already, they must be equal."""
        for name, value in facts.items():
            if self.header.setdefault(name, value) != value:
                raise InputError(f"{self._path} was begun with another {name}. Give that one, or another --output.")

    @contextmanager
    def writing(self) -> Iterator[tuple[Callable[..., object], BinaryIO]]:
        """Locks both files. Yields a function that logs the numbers of a token's line, and FILE, open to append."""
        with (
            durable.writing(self._path),
            self._log_path.open("ab", buffering=0) as log,
            self._path.open("a+b") as file,
        ):
            if not durable.take_lock(log.fileno()):
                raise InputError(f"Another process is writing {self._path}. Let it end first.")
            log.truncate(self._whole_lines_size if self.tokens_by_prompt else 0)
            if not self.tokens_by_prompt:
                log.write(json.dumps({"format_version": FORMAT_VERSION, **self.header}).encode() + b"\n")
            yield lambda *row: log.write(f"{' '.join(map(str, row))}\n".encode()), file

    def _read(self, is_batch: bool) -> None:
        try:
            with self._log_path.open("rb") as file:
                lines = (line for line in file if line.endswith(b"\n"))
                if (first := next(lines, None)) is None:
                    return
                self.header = json.loads(first)
                self._whole_lines_size = len(first)
                for line in lines:
                    row = [*([] if is_batch else [0]), *map(int, line.split())]
                    if len(row) != 2:
                        raise ValueError(f"it is not the record of {'a batch' if is_batch else 'one reply'}")
                    self.tokens_by_prompt.setdefault(row[0], array("i")).append(row[1])
                    self._whole_lines_size += len(line)
            if self.header.pop("format_version") != FORMAT_VERSION or not isinstance(self.header["request"], dict):
                raise ValueError("another version wrote it")
            request = self.header["request"]
            if request.get("seed") is None or not (is_batch or isinstance(request.get("prompt"), str)):
                raise ValueError("its request is incomplete")
            SamplingParams.pick(request)
        except (OSError, ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError) as error:
            raise InputError(f"Cannot resume from {self._log_path} ({error}). Choose another --output.") from error


class ReplyFile(ResumeLog):
    """The output file of a single reply, with its log."""

    @property
    def tokens(self) -> Sequence[int]:
        """The tokens that an earlier run generated."""
        return self.tokens_by_prompt.get(0, ())

    def merge_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the recorded request with `given` added. The recorded max_tokens is dropped, so the reply goes on."""
        merged = self.merge_request(given, _MAY_CHANGE)
        if 0 < given.get("max_tokens", -1) <= len(self.tokens):
            message = f"The reply has {len(self.tokens)} tokens already. Raise --max-tokens, or leave it out."
            warnings.warn(message, stacklevel=2)
        return {name: value for name, value in merged.items() if name != "max_tokens"} | given

    def record(self, steps: Iterable["Step"]) -> Iterator["Step"]:
        """Passes steps on, after writing each new one. The resumed steps come first, and are checked against FILE."""
        with self.writing() as (log_token, file):
            file.seek(0)
            existing = file.read()
            resumed_text = b""
            is_caught_up = False
            for step in steps:
                if step.generation_tokens <= len(self.tokens):
                    resumed_text += step.text.encode()
                    if step.generation_tokens == len(self.tokens) and step.finish_reason:
                        self._catch_up(file, existing, resumed_text)
                else:
                    if not is_caught_up:
                        self._catch_up(file, existing, resumed_text)
                        is_caught_up = True
                    log_token(step.token)
                    file.write(step.text.encode())
                file.flush()
                yield step

    def _catch_up(self, file: BinaryIO, existing: bytes, resumed_text: bytes) -> None:
        """Makes FILE hold just the resumed tokens' text.

        After a kill it may have less. After a limit it may have more: text that is held back while a reply goes on.
        Any other difference is someone's edit.
        """
        has_held_back_text = existing.startswith(resumed_text) and self._is_held_back(existing[len(resumed_text) :])
        if not (resumed_text.startswith(existing) or has_held_back_text):
            raise InputError(f"{self._path} has been edited, and resuming would lose that. Move it away, then resume.")
        kept = min(len(existing), len(resumed_text))
        file.truncate(kept)
        file.write(resumed_text[kept:])

    def _is_held_back(self, tail: bytes) -> bool:
        """Whether `tail` is the start of a stop string, or part of a character."""
        text = tail.decode(errors="replace").rstrip("\ufffd")
        return any(stop.startswith(text) for stop in [*self.header["request"].get("stop", ()), ""])
