"""`generate --batch-file`: prompts from JSON lines, and their replies as JSON lines, in the same order.

With --output FILE, every token goes to FILE.resume as it comes, so a kill loses none, even of unfinished replies.
"""

import hashlib
import json
import secrets
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from mlx_kimi.cli.common import adopt_saved_settings, load_model, note, progress_bar
from mlx_kimi.cli.replies import as_result, check_settings, take_settings
from mlx_kimi.cli.reply_file import ResumeLog
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import format_size

if TYPE_CHECKING:
    from mlx_kimi.engine.generation import Step

_OWN = "max_tokens max_thinking_tokens max_image_tokens temp top_p top_k min_p seed stop"
_CHAT = "thinking thinking_effort tools tool_choice response_format"
_KEYS = ("id", "prompt", "messages", *_OWN.split(), *_CHAT.split())


def _read(path: Path) -> list[dict[str, Any]]:
    from mlx_kimi.text.tokenizer import checked_messages

    lines = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            given = json.loads(line)
            given = {"prompt": given} if isinstance(given, str) else given
            if isinstance(given, dict):  # a table that is exported has nulls for its empty cells
                given = {key: value for key, value in given.items() if value is not None}
            if not isinstance(given, dict) or ("prompt" in given) == ("messages" in given):
                raise ValueError('it needs to be {"prompt": …} or {"messages": […]}')
            if unknown := [key for key in given if key not in _KEYS]:
                raise ValueError(f"the key {unknown[0]!r} is not one of {', '.join(_KEYS)}")
            check_settings(given)
            checked_messages(given.get("messages", []))
            if given.get("max_tokens") == 0:
                raise ValueError("max_tokens must be at least 1")
            if not isinstance(given.get("prompt", ""), str):
                raise ValueError("prompt must be text")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}, is not a prompt: {str(error).rstrip('.')}.") from error
        lines.append(given)
    if not lines:
        raise InputError(f'{path} has no prompts. Give it a line for each, such as {{"prompt": "Hello"}}.')
    return lines


def _request(line: dict[str, Any], settings: dict[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """A line's prompt and options. Each line has its own seed, so that equal prompts are sampled differently."""
    own = settings | {"seed": (settings["seed"] + index) % 2**63} | line
    system, raw, text = own.pop("system_prompt", None), own.pop("ignore_chat_template", False), own.pop("prompt", None)
    messages = own.pop("messages", [{"role": "user", "content": text}])
    own.pop("id", None)
    if raw and text is not None:
        return text, {name: value for name, value in own.items() if name not in ("thinking", "thinking_effort")}
    return [{"role": "system", "content": system}] * (system is not None) + messages, own


def _count_written(file: BinaryIO, lines: list[dict[str, Any]], output: Path | None) -> int:
    file.seek(0)
    whole = [text for text in file if text.endswith(b"\n")]
    starts = (json.dumps(_head(line, i))[:-1].encode() + b"," for i, line in enumerate(lines))
    if len(whole) > len(lines) or not all(map(bytes.startswith, whole, starts)):
        raise InputError(f"{output} has been edited, and resuming would lose that. Move it away, then resume.")
    file.truncate(sum(map(len, whole)))  # a line that a kill cut short
    return len(whole)


def _head(line: dict[str, Any], index: int) -> dict[str, Any]:
    return {"format_version": 1, "id": line.get("id", index)}


def _take_settings(options: dict[str, Any], alone: dict[str, Any]) -> dict[str, Any]:
    """`alone` are flags that need a single prompt."""
    settings = take_settings(options)
    alone |= {name: options.pop(name) for name in ("prompt", "prompt_file", "image", "prompt_cache_file")}
    alone |= {"draft_model": options["draft_model"], "draft": options["draft"] == "ngram"}
    if given := [name for name, value in alone.items() if value]:
        raise click.UsageError(f"--{given[0].replace('_', '-')} does not go with --batch-file.")
    if options["system_prompt"] and options["ignore_chat_template"]:
        raise click.UsageError("--system-prompt needs the chat format. Leave out --ignore-chat-template.")
    if settings.get("max_tokens") == 0:
        raise click.UsageError("With --batch-file, --max-tokens must be at least 1.")
    return settings | {
        name: value for name in ("system_prompt", "ignore_chat_template") if (value := options.pop(name))
    }


def run(path: Path, output: Path | None, resume: bool, options: dict[str, Any], alone: dict[str, Any]) -> None:
    from mlx_kimi.api.batch import USUAL_BATCH, stream_batch

    settings = _take_settings(options, alone)
    lines, record = _read(path), ResumeLog(output, resume, batch=True) if output else None
    settings = record.request(settings, ()) if record else {"seed": secrets.randbits(62)} | settings
    begun = defaultdict[int, list[int]](list)
    for index, token in record.rows if record else ():
        begun[index].append(token)
    if record:
        record.match(**{"batch file": hashlib.sha256(json.dumps(lines, sort_keys=True).encode()).hexdigest()})
    prompts, each = zip(*(_request(line, settings, index) for index, line in enumerate(lines)), strict=True)
    each = tuple(own | {"begun": begun[index]} for index, own in enumerate(each))
    options["batch"] = min(options["batch"] or USUAL_BATCH, len(lines))
    adopt_saved_settings(options, record.saved_settings if record else {})
    model, tokenizer = load_model(**options)
    with model, ExitStack() as stack:
        if record:
            record.match(**model.identity())
        stream = stack.enter_context(
            closing(stream_batch(model, tokenizer, prompts, batch=options["batch"], each=each))
        )
        file, written = sys.stdout.buffer, 0
        if record:
            note_token, file = stack.enter_context(record.writing())
            written = _count_written(file, lines, output)
        progress, began, new = stack.enter_context(progress_bar("Replying")), time.monotonic(), 0
        steps = defaultdict[int, list["Step"]](list)
        for index, step in stream:
            if step.generation_tokens > len(begun[index]):
                new += 1
                if record:
                    note_token(index, step.token)
            if index >= written:
                steps[index].append(step)
            while written < len(lines) and steps[written] and steps[written][-1].finish_reason:
                result = _head(lines[written], written) | as_result(steps.pop(written))
                with durable.writing(output or Path("standard output")):
                    file.write(json.dumps(result).encode() + b"\n")
                    file.flush()
                progress(written := written + 1, len(lines))
        each_token = format_size(model.stats.bytes_read / max(new, 1))
        rate = new / (time.monotonic() - began)
        note(f"{len(lines):,} replies, {new:,} new tokens. With prompts: {rate:.2f} tok/s, {each_token} read a token.")
