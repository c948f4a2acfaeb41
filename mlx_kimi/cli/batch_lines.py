"""Reading and checking a batch file, whose lines are then kept on disk until each is needed."""

import hashlib
import json
import tempfile
from array import array
from pathlib import Path
from typing import Any

from mlx_kimi.cli.replies import TEMPLATE_OPTIONS
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.text_files import read_lines

Line = dict[str, Any]
_KEYS = (
    "id",
    "prompt",
    "messages",
    *SamplingParams.flags(),
    *TEMPLATE_OPTIONS,
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "reasoning_effort",
    "continue_final_message",
)
_IN_MEMORY_BYTES = 2**22


class BatchLines:
    """The prompts of a batch file. They are copied, so the file may be a pipe, or be edited during the run."""

    def __init__(self, path: Path) -> None:
        self._copy = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._starts = array("q")
        digest = hashlib.sha256(b"[")
        for number, text in enumerate(read_lines(path), 1):
            if not text.strip():
                continue
            try:
                line = _parse(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}, is not a prompt: {str(error).rstrip('.')}.") from error
            digest.update((", " if self._starts else "").encode() + json.dumps(line, sort_keys=True).encode())
            self._starts.append(self._copy.tell())
            with durable.writing(Path(f"a temporary copy of {path}")):
                self._copy.write(json.dumps(line).encode() + b"\n")
                self._copy.flush()
        if not self._starts:
            raise InputError(f'{path} has no prompts. Give it a line for each, such as {{"prompt": "Hello"}}.')
        digest.update(b"]")
        self.digest = digest.hexdigest()  # of the lines as one JSON array, by which a resumed run recognizes the file

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Line:
        self._copy.seek(self._starts[index])
        return json.loads(self._copy.readline())

    def close(self) -> None:
        self._copy.close()


def _parse(text: str) -> Line:
    """Returns a line's fields, or raises a `ValueError` that says what is wrong with it."""
    from mlx_kimi.text.tokenizer import checked_messages

    if text.lstrip().startswith("["):
        raise ValueError(
            "it is a JSON array, and a batch file is JSON Lines, with one object on each line. `jq -c '.[]'` converts "
            "an array of prompts"
        )
    if text.strip() == "{":
        raise ValueError("its object spans several lines, and a batch file has one on each line. `jq -c .` converts it")
    line = json.loads(text)
    if isinstance(line, str):
        line = {"prompt": line}
    if isinstance(line, dict):  # a table that is exported has nulls for its empty cells
        line = {key: value for key, value in line.items() if value is not None}
    if not isinstance(line, dict) or ("prompt" in line) == ("messages" in line):
        raise ValueError('it needs to be {"prompt": …} or {"messages": […]}')
    if unknown := [key for key in line if key not in _KEYS]:
        raise ValueError(f"the key {unknown[0]!r} is not one of {', '.join(_KEYS)}")
    if SamplingParams.pick(line).max_tokens == 0:
        raise ValueError("max_tokens must be at least 1")
    checked_messages(line.get("messages", []))
    if not isinstance(line.get("prompt", ""), str):
        raise ValueError("prompt must be text")
    return line
