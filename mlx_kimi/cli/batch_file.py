"""`generate --batch-file`: reads prompts from JSON lines, and writes their replies as JSON lines in the same order.

With --output FILE, every token is logged in FILE.resume as it comes, so a kill loses none, even of unfinished replies.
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

from mlx_kimi.cli.common import flag_name, note, progress_bar
from mlx_kimi.cli.model_flags import ModelChoice
from mlx_kimi.cli.prompts import drop_thinking_options, with_system_prompt
from mlx_kimi.cli.replies import TEMPLATE_OPTIONS, completion_json, prompt_cache_options, take_reply_options
from mlx_kimi.cli.reply_file import ResumeLog
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import format_size

if TYPE_CHECKING:
    from mlx_kimi.engine.outputs import Completion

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
_SINGLE_PROMPT_FLAGS = ("dry_run", "trace", "prompt", "prompt_file", "image", "prefill_response")


def run(path: Path, output: Path | None, resume: bool, flags: dict[str, Any]) -> None:
    """Answers every line of a batch file. `flags` are the rest of the `generate` command's."""
    from mlx_kimi.api.batch import DEFAULT_BATCH, stream_batch
    from mlx_kimi.engine.outputs import Completion

    settings = _take_settings(flags)
    lines = _read_lines(path)
    log = ResumeLog(output, resume, is_batch=True) if output else None
    resumed_tokens = defaultdict[int, list[int]](list)
    if log:
        settings = log.merge_request(settings, may_change=())
        log.require_same(**{"batch file": hashlib.sha256(json.dumps(lines, sort_keys=True).encode()).hexdigest()})
        for index, token in log.rows:
            resumed_tokens[index].append(token)
    else:
        settings.setdefault("seed", secrets.randbits(62))
    prompts, each = [], []
    for index, line in enumerate(lines):
        prompt, options = _prompt_and_options(line, settings, index)
        prompts.append(prompt)
        each.append(options | {"begun": resumed_tokens[index]})

    flags["batch"] = batch = min(flags["batch"] or DEFAULT_BATCH, len(lines))
    state_file = flags["prompt_cache_file"]
    model, tokenizer = ModelChoice.take(flags).resuming(log.header if log else {}, state_file).load()
    with model, ExitStack() as stack:
        if log:
            log.require_same(**model.identity())
        stream = stream_batch(model, tokenizer, prompts, batch=batch, each=each, **prompt_cache_options(flags))
        stack.enter_context(closing(stream))
        completions = defaultdict[int, Completion](Completion)  # of the replies that are not written yet
        if log:
            log_token, file = stack.enter_context(log.writing())
            num_written = _count_written(file, lines, output)
        else:
            file, num_written = sys.stdout.buffer, 0

            @stack.callback
            def print_the_rest() -> None:
                """With no log to resume from, the finished replies behind one that failed would be lost."""
                for index in sorted(completions):
                    if completions[index].finish_reason:
                        _write_reply(file, None, _reply_head(lines[index], index), completions[index])

        progress = stack.enter_context(progress_bar("Replying"))
        began = time.monotonic()
        num_new = 0
        for index, step in stream:
            if step.generation_tokens > len(resumed_tokens[index]):
                num_new += 1
                if log:
                    log_token(index, step.token)
            if index >= num_written:
                completions[index].add(step)
            while num_written in completions and completions[num_written].finish_reason:
                _write_reply(file, output, _reply_head(lines[num_written], num_written), completions.pop(num_written))
                num_written += 1
                progress(num_written, len(lines))
        note(
            f"{len(lines):,} replies, {num_new:,} new tokens. "
            f"Counting the time for the prompts, that is {num_new / (time.monotonic() - began):.2f} tok/s, "
            f"with {format_size(model.stats.bytes_read / max(num_new, 1))} read from disk for each token."
        )


def _take_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that the command's flags set for every line."""
    settings = take_reply_options(flags)
    if given := [name for name in _SINGLE_PROMPT_FLAGS if flags[name]]:
        raise click.UsageError(f"{flag_name(given[0])} does not go with --batch-file.")
    if flags["system_prompt"] and flags["ignore_chat_template"]:
        raise click.UsageError("--system-prompt needs the chat format. Leave out --ignore-chat-template.")
    if settings.get("max_tokens") == 0:
        raise click.UsageError("With --batch-file, --max-tokens must be at least 1.")
    if flags["allow_special_tokens"] and not flags["ignore_chat_template"]:
        raise click.UsageError("--allow-special-tokens needs --ignore-chat-template.")
    names = ("system_prompt", "ignore_chat_template", "allow_special_tokens")
    return settings | {name: flags[name] for name in names if flags[name]}


def _read_lines(path: Path) -> list[Line]:
    lines = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if text.strip():
            try:
                lines.append(_parse_line(text))
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}, is not a prompt: {str(error).rstrip('.')}.") from error
    if not lines:
        raise InputError(f'{path} has no prompts. Give it a line for each, such as {{"prompt": "Hello"}}.')
    return lines


def _parse_line(text: str) -> Line:
    """Returns a line's fields, or raises a `ValueError` that says what is wrong with it."""
    from mlx_kimi.text.tokenizer import checked_messages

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


def _prompt_and_options(line: Line, settings: dict[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """Combines a line with the command's settings. Each line gets its own seed, so equal prompts differ if sampled."""
    options = settings | {"seed": (settings["seed"] + index) % 2**63} | line
    options.pop("id", None)
    system = options.pop("system_prompt", None)
    is_raw = options.pop("ignore_chat_template", False)
    text = options.pop("prompt", None)
    messages = options.pop("messages", [{"role": "user", "content": text}])
    if is_raw and text is not None:
        drop_thinking_options(options)
        return text, options
    options.pop("allow_special_tokens", None)
    return with_system_prompt(messages, system), options


def _reply_head(line: Line, index: int) -> dict[str, Any]:
    """Returns the first fields of a line's reply, by which a resumed run recognizes it."""
    return {"format_version": 1, "id": line.get("id", index)}


def _write_reply(file: BinaryIO, output: Path | None, head: dict[str, Any], completion: "Completion") -> None:
    reply = json.dumps(head | completion_json(completion)).encode()
    with durable.writing(output or Path("standard output")):
        file.write(reply + b"\n")
        file.flush()


def _count_written(file: BinaryIO, lines: list[Line], output: Path | None) -> int:
    """Returns how many replies an earlier run wrote. A last line that a kill cut short is removed."""
    file.seek(0)
    written = [text for text in file if text.endswith(b"\n")]
    starts = (json.dumps(_reply_head(line, index))[:-1].encode() + b"," for index, line in enumerate(lines))
    if len(written) > len(lines) or not all(map(bytes.startswith, written, starts)):
        raise InputError(f"{output} has been edited, and resuming would lose that. Move it away, then resume.")
    file.truncate(sum(map(len, written)))
    return len(written)
