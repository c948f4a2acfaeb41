"""`generate --batch-file`: reads prompts from JSON lines, and writes their replies as JSON lines in the same order.

With --output FILE, every token is logged in FILE.resume as it comes, so a kill loses none, even of unfinished replies.
"""

import json
import secrets
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from mlx_kimi.cli.batch_lines import BatchLines, Line
from mlx_kimi.cli.common import flag_name, note, progress_bar
from mlx_kimi.cli.model_flags import ModelChoice
from mlx_kimi.cli.prompts import drop_thinking_options, with_system_prompt
from mlx_kimi.cli.replies import completion_json, prompt_cache_options, take_reply_options
from mlx_kimi.cli.reply_file import ResumeLog
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import format_size

if TYPE_CHECKING:
    from mlx_kimi.engine.outputs import Completion, Step

_SINGLE_PROMPT_FLAGS = ("dry_run", "trace", "prompt", "prompt_file", "image", "prefill_response")


def run(path: Path, output: Path | None, resume: bool, flags: dict[str, Any]) -> None:
    """Answers every line of a batch file. `flags` are the rest of the `generate` command's."""
    from mlx_kimi.api.batch import DEFAULT_BATCH, stream_prompts

    settings = _take_settings(flags)
    with ExitStack() as stack:
        lines = stack.enter_context(closing(BatchLines(path)))
        log = ResumeLog(output, resume, is_batch=True) if output else None
        resumed_tokens = log.tokens_by_prompt if log else {}
        if log:
            settings = log.merge_request(settings, may_change=())
            log.require_same(**{"batch file": lines.digest})
        else:
            settings.setdefault("seed", secrets.randbits(62))

        flags["batch"] = batch = min(flags["batch"] or DEFAULT_BATCH, len(lines))
        state_file = flags["prompt_cache_file"]
        model, tokenizer = ModelChoice.take(flags).resuming(log.header if log else {}, state_file).load()
        stack.enter_context(model)
        if log:
            log.require_same(**model.identity())

        def prompt_at(index: int) -> tuple[Any, dict[str, Any]]:
            prompt, options = _prompt_and_options(lines[index], settings, index)
            return prompt, options | prompt_cache_options(flags) | {"begun": resumed_tokens.get(index, ())}

        stream = stack.enter_context(closing(stream_prompts(model, tokenizer, prompt_at, len(lines), batch)))
        if log:
            log_token, file = stack.enter_context(log.writing())
            replies = _Replies(lines, file, output, _count_written(file, lines, output))
        else:
            replies = _Replies(lines, sys.stdout.buffer, None, 0)
            stack.callback(replies.write_the_rest)

        progress = stack.enter_context(progress_bar("Replying"))
        began = time.monotonic()
        num_new = 0
        for index, step in stream:
            if step.generation_tokens > len(resumed_tokens.get(index, ())):
                num_new += 1
                if log:
                    log_token(index, step.token)
            replies.add(index, step)
            progress(replies.num_written, len(lines))
        note(
            f"{len(lines):,} replies, {num_new:,} new tokens. "
            f"Counting the time for the prompts, that is {num_new / (time.monotonic() - began):.2f} tok/s, "
            f"with {format_size(model.stats.bytes_read / max(num_new, 1))} read from disk for each token."
        )


class _Replies:
    """Adds up the steps of a batch, and writes each reply once those before it are written."""

    def __init__(self, lines: BatchLines, file: BinaryIO, output: Path | None, num_written: int) -> None:
        self._lines = lines
        self._file = file
        self._output = output
        self.num_written = num_written
        self._running: dict[int, Completion] = {}
        self._finished: dict[int, bytes] = {}

    def add(self, index: int, step: "Step") -> None:
        from mlx_kimi.engine.outputs import Completion

        if index < self.num_written:
            return
        self._running.setdefault(index, Completion()).add(step)
        if step.finish_reason:
            reply = _reply_head(self._lines[index], index) | completion_json(self._running.pop(index))
            self._finished[index] = json.dumps(reply).encode() + b"\n"
        while self.num_written in self._finished:
            self._write(self.num_written)
            self.num_written += 1

    def write_the_rest(self) -> None:
        """With no log to resume from, the finished replies behind one that failed would be lost."""
        for index in sorted(self._finished):
            self._write(index)

    def _write(self, index: int) -> None:
        with durable.writing(self._output or Path("standard output")):
            self._file.write(self._finished.pop(index))
            self._file.flush()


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


def _count_written(file: BinaryIO, lines: BatchLines, output: Path | None) -> int:
    """Returns how many replies an earlier run wrote. A last line that a kill cut short is removed."""
    file.seek(0)
    count = size = 0
    for text in file:
        if text.endswith(b"\n"):
            head = count < len(lines) and json.dumps(_reply_head(lines[count], count))[:-1].encode() + b","
            if not (head and text.startswith(head)):
                raise InputError(f"{output} has been edited, and resuming would lose that. Move it away, then resume.")
            count += 1
            size += len(text)
    file.truncate(size)
    return count
