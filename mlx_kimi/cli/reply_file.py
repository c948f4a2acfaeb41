"""`generate --output FILE`: the answer as it comes, and in FILE.resume all that is needed to go on after a kill."""

import json
import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from mlx_kimi.cli.replies import check_settings
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.engine.generation import Step

FORMAT_VERSION = 1
_MAY_CHANGE = ("max_tokens", "max_thinking_tokens", "image")  # images are matched by their content


class ResumeLog:
    """FILE.resume: a line of JSON, then a line for each token, before its text is in FILE. A `batch` adds indices."""

    def __init__(self, path: Path, resume: bool, batch: bool = False) -> None:
        self._path = expanded(path)
        self._record = self._path.with_name(f"{self._path.name}.resume")
        self._head: dict[str, Any] = {}
        self.rows: list[tuple[int, ...]] = []
        durable.check_place(self._path)
        if not os.access(self._path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}. Give --output a file in a folder that exists and is writable.")
        if resume and self._record.exists():
            self._read(batch)
        elif self._path.exists() and (self._path.stat().st_size or self._record.exists()):
            way_out = "Add --resume to continue it, or choose" if self._record.exists() else "Choose"
            raise InputError(f"{path} exists, and would be lost. {way_out} another --output.")

    @property
    def has_request(self) -> bool:
        return bool(self._head)

    @property
    def saved_settings(self) -> dict[str, Any]:
        """Of the model that began the reply, among other things."""
        return self._head

    def request(self, given: dict[str, Any], may_change: Sequence[str]) -> dict[str, Any]:
        """What was asked before, which `given` need not repeat but may not contradict."""
        if not self._head:  # a seed, so that a resumed reply is the one that it would have been
            self._head["request"] = {"seed": secrets.randbits(62)} | given
        before = self._head["request"]
        if changed := [name for name, value in given.items() if name not in may_change and before.get(name) != value]:
            raise InputError(f"{self._path} was begun with another --{changed[0].replace('_', '-')}. Leave it out.")
        return before | given

    def match(self, **facts: object) -> None:
        for name, value in facts.items():
            if self._head.setdefault(name, value) != value:
                raise InputError(f"{self._path} was begun with another {name}. Give that one, or another --output.")

    @contextmanager
    def writing(self) -> Iterator[tuple[Callable[..., object], BinaryIO]]:
        """A function that notes a token's numbers, and FILE."""
        with (
            durable.writing(self._path),
            self._record.open("ab", buffering=0) as record,
            self._path.open("a+b") as file,
        ):
            if not durable.take_lock(record.fileno()):
                raise InputError(f"Another process is writing {self._path}. Let it end first.")
            record.truncate(self._size if self.rows else 0)  # a line that a kill cut short
            if not self.rows:
                record.write(json.dumps({"format_version": FORMAT_VERSION, **self._head}).encode() + b"\n")
            yield lambda *row: record.write(f"{' '.join(map(str, row))}\n".encode()), file

    def _read(self, batch: bool) -> None:
        try:
            data = self._record.read_bytes()
            self._size = data.rfind(b"\n") + 1
            if lines := data[: self._size].splitlines():
                self._head, self.rows = json.loads(lines[0]), [tuple(map(int, line.split())) for line in lines[1:]]
                if self._head.pop("format_version") != FORMAT_VERSION or not isinstance(self._head["request"], dict):
                    raise ValueError("another version wrote it")
                request = self._head["request"]
                if request.get("seed") is None or not (batch or isinstance(request.get("prompt"), str)):
                    raise ValueError("its request is incomplete")
                check_settings(request)
                if any(len(row) != 1 + batch for row in self.rows):
                    raise ValueError(f"it is not the record of {'a batch' if batch else 'one reply'}")
        except (OSError, ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(f"Cannot resume from {self._record} ({error}). Choose another --output.") from error


class ReplyFile(ResumeLog):
    """One answer, as it comes."""

    @property
    def tokens(self) -> list[int]:
        return [token for (token,) in self.rows]

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        asked = self.request(given, _MAY_CHANGE)
        if 0 < given.get("max_tokens", -1) <= len(self.rows):
            warnings.warn(
                f"The reply has {len(self.rows)} tokens already. Raise --max-tokens, or leave it out.", stacklevel=2
            )
        return {name: value for name, value in asked.items() if name != "max_tokens"} | given

    def recording(self, steps: Iterable["Step"]) -> Iterator["Step"]:
        with self.writing() as (note_token, file):
            file.seek(0)
            there, text, caught_up = file.read(), b"", False
            for step in steps:
                new, text = step.text.encode(), b"" if caught_up else text + step.text.encode()
                if step.generation_tokens > len(self.rows):
                    if not caught_up:
                        self._catch_up(file, there, text[: len(text) - len(new)])
                    note_token(step.token)
                    file.write(new)
                    caught_up = True
                elif step.generation_tokens == len(self.rows) and step.finish_reason:
                    self._catch_up(file, there, text)
                file.flush()
                yield step

    def _catch_up(self, file: Any, there: bytes, text: bytes) -> None:
        """The file may lag behind its tokens, or end with what a cut let out early. Anything else is someone's edit."""
        if not (text.startswith(there) or (there.startswith(text) and self._is_held_back(there[len(text) :]))):
            raise InputError(f"{self._path} has been edited, and resuming would lose that. Move it away, then resume.")
        kept = min(len(there), len(text))
        file.truncate(kept)
        file.write(text[kept:])

    def _is_held_back(self, tail: bytes) -> bool:
        text = tail.decode(errors="replace").rstrip("\ufffd")
        return any(stop.startswith(text) for stop in [*self._head["request"].get("stop", ()), ""])
