"""The `generate` command."""

import json
import sys
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from functools import partial
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli import batch_file, prompts
from mlx_kimi.cli.common import POSITIVE, flag_name, json_option, note, progress_bar
from mlx_kimi.cli.model_flags import ModelChoice, ModelCommand, model_flags
from mlx_kimi.cli.replies import (
    completion_json,
    format_tool_call,
    harmless,
    prompt_cache_options,
    reply_flags,
    take_reply_options,
)
from mlx_kimi.cli.reply_file import ReplyFile
from mlx_kimi.errors import Error, InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import format_size

if TYPE_CHECKING:
    from mlx_kimi.engine.model import Model
    from mlx_kimi.engine.outputs import Completion, Step
    from mlx_kimi.memplan.plan import Plan


@click.command(cls=ModelCommand)
@click.option("--prompt", "-p", help="Your message to the model. Without it, or with -, standard input is read.")
@click.option("--prompt-file", type=Path, metavar="FILE", help="Read the prompt from this text file.")
@click.option(
    "--batch-file",
    type=Path,
    metavar="FILE",
    help='Answer many prompts together. Each line of the file is JSON, such as {"prompt": "Hello"}.',
)
@click.option("--batch", type=POSITIVE, help="How many prompts of --batch-file to answer at a time.  [default: 8]")
@click.option(
    "--image",
    type=Path,
    multiple=True,
    metavar="FILE",
    help="An image to put before the prompt. Repeat it for several.",
)
@click.option("--ignore-chat-template", is_flag=True, help="Continue the prompt as raw text, not as a chat message.")
@click.option(
    "--allow-special-tokens",
    is_flag=True,
    help="With --ignore-chat-template, make a marker's name in the prompt, such as <|open|>, that token.",
)
@click.option("--prefill-response", metavar="TEXT", help="Have the answer go on from this text.")
@reply_flags
@click.option("--extra-eos-token", multiple=True, metavar="TOKEN", help="End the reply at this token too.")
@click.option("--verbose", type=bool, default=True, metavar="True|False", help="False prints only the answer.")
@click.option(
    "--output",
    "-o",
    type=Path,
    metavar="FILE",
    help="Also write the answer to this new file as it comes, and what --resume needs to FILE.resume.",
)
@click.option("--resume", is_flag=True, help="Continue the reply in --output, after it was stopped or hit a limit.")
@click.option(
    "--dry-run", is_flag=True, help="Only count the prompt's tokens and forecast the wait. The model is not loaded."
)
@click.option(
    "--trace", type=Path, metavar="FILE", help="Record which experts each token uses, for `mlx_kimi plan --trace`."
)
@model_flags
@json_option
def generate(output: Path | None, resume: bool, dry_run: bool, trace: Path | None, as_json: bool, **flags: Any) -> None:
    """Generate a reply to a prompt. The answer goes to stdout, and the reasoning and progress go to stderr."""
    from mlx_kimi.api.generate import size_prompt, stream_generate
    from mlx_kimi.engine.outputs import Completion
    from mlx_kimi.memplan.forecast import share_of_prompt_time

    if resume and output is None:
        raise click.UsageError("--resume needs the --output that it is to continue.")
    written = [expanded(path).resolve() for path in (output, trace, flags["prompt_cache_file"]) if path]
    if len(set(written)) < len(written):
        raise click.UsageError("--output, --trace and --prompt-cache-file each need a file of their own.")
    is_verbose, eos_tokens = flags.pop("verbose"), flags.pop("extra_eos_token")
    if path := flags.pop("batch_file"):
        if eos_tokens:
            raise click.UsageError("--extra-eos-token is not for a batch file. Use --stop.")
        batch_file.run(path, output, resume, flags | {"dry_run": dry_run, "trace": trace})
        return
    if flags["batch"]:
        raise click.UsageError("--batch needs a --batch-file.")

    file = ReplyFile(output, resume) if output else None
    settings = take_reply_options(flags) | prompts.take_prompt_flags(flags, bool(file and file.header), dry_run)
    if file:
        settings = file.merge_settings(settings)
    images = settings.get("image", [])
    prompt = prompts.take_prompt(settings)
    choice = ModelChoice.take(flags)
    if images:
        choice = choice.with_options(vision=True)
    if dry_run:
        prompts.print_size(prompt, settings, choice, as_json)
        return

    image_digests = prompts.check_images(images)
    state_file = flags["prompt_cache_file"]
    model, tokenizer = choice.resuming(file.header if file else {}, state_file).load()
    completion = Completion()
    with model, _tracing(model, trace), progress_bar("Reading the prompt") as progress:
        for token in eos_tokens:
            tokenizer.add_eos_token(token)
        if file:
            file.require_same(**model.identity(), image=image_digests)

        def show_progress(done: int, total: int) -> None:
            progress(int(total * share_of_prompt_time(model.plan, done, total)), total)

        more = {"begun": file.tokens if file else (), **prompt_cache_options(flags)}
        stream = stream_generate(model, tokenizer, prompt, prompt_progress_callback=show_progress, **settings | more)
        with closing(stream):
            steps = file.record(stream) if file else stream
            (_collect if as_json else partial(_show, shows_reasoning=is_verbose))(steps, completion)

    result = _result(model, completion)
    if not completion.tokens:
        result["prompt_tokens"] = size_prompt(model, tokenizer, prompt, **prompts.template_options(settings)).tokens
    if as_json:
        _print_json(result, _plan_of_the_run(model, result["prompt_tokens"], settings.get("max_tokens")))
    elif is_verbose:
        note(_summary(model, result))


def _tracing(model: "Model", path: Path | None) -> AbstractContextManager[object]:
    """Within this block, the experts that each token chooses are written to `path`, if there is one."""
    from mlx_kimi.memplan.traces import Recorder

    if path is None:
        return nullcontext()
    try:
        file = FileIO(str(expanded(path)), "w")
    except OSError as error:
        if error.errno not in durable.FULL:
            raise InputError(f"Cannot write the trace {path}: {error.strerror}.") from error
        warnings.warn(f"The trace {path} is not written: {error.strerror}.", stacklevel=2)
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(file)
    stack.enter_context(model.observing(Recorder(file, list(model.experts.store.banks))))
    return stack


def _collect(steps: Iterable["Step"], completion: "Completion") -> None:
    """Adds up a reply for --json. If it fails on the way, what there is of it is still printed."""
    try:
        for step in steps:
            completion.add(step)
    except (Error, KeyboardInterrupt) as error:
        if completion.tokens:
            failure = {"finish_reason": "error", "error": str(error) or "Interrupted."}
            print(json.dumps({"format_version": 1, **completion_json(completion), **failure}))
        raise


def _show(steps: Iterable["Step"], completion: "Completion", shows_reasoning: bool) -> None:
    """Adds up a reply, and prints it as it comes."""
    is_thinking = False
    for step in steps:
        completion.add(step)
        if step.reasoning and shows_reasoning:
            note(("" if is_thinking else "Thinking: ") + harmless(step.reasoning), end="")
            is_thinking = True
        if is_thinking and (step.text or step.finish_reason):
            note("\n")
            is_thinking = False
        print(harmless(step.text) if sys.stdout.isatty() else step.text, end="", flush=True)
        for call in step.tool_calls:
            note(format_tool_call(call))
    print(flush=True)


def _result(model: "Model", completion: "Completion") -> dict[str, Any]:
    from mlx_kimi.utils import memory

    return {
        **completion_json(completion),
        "peak_memory_bytes": memory.peak(),
        "backend": model.backend,
        "experts": asdict(model.stats),
        "experts_by_rank": [asdict(stats) for stats in model.stats_by_rank],
        "drives": [drive._asdict() for drive in model.drives],
    }


def _plan_of_the_run(model: "Model", prompt_tokens: int, max_tokens: int | None) -> "Plan":
    """Returns the plan for a reply of this size. With mirrors, it has the speeds that the drives really reached."""
    plan = model.plan.for_run(prompt_tokens, max_tokens)
    model_drive, *mirrors = (drive.bytes_per_second for drive in model.drives if not drive.dropped)
    if mirrors and model_drive and all(mirrors):
        plan = replace(plan, machine=replace(plan.machine, disk_speed=model_drive, mirror_speeds=tuple(mirrors)))
    return plan


def _print_json(result: dict[str, Any], plan: "Plan") -> None:
    """Prints the result with the plan's forecast. The model is closed by now, so measuring for that has its memory."""
    from mlx_kimi.utils import memory

    print(json.dumps({"format_version": 1, **result, "plan": plan.as_dict(), "peak_memory_bytes": memory.peak()}))


def _summary(model: "Model", result: dict[str, Any]) -> str:
    stats = model.stats
    cut = f", cut by {flag_name(result['limit'])}" if result["limit"] else ""
    cached = f" ({result['cached_tokens']} cached)" if result["cached_tokens"] else ""
    drafted = f" ({result['drafted_tokens']} drafted)" if result["drafted_tokens"] else ""
    lossy = f" Lossy routing: {flags}." if (flags := Routing.pick(result).as_flags()) else ""
    lines = [
        "",
        model.plan.summary(),
        f"Prompt: {result['prompt_tokens']} tokens{cached}, {result['prompt_tps']:.2f} tok/s. "
        f"Reply: {len(result['tokens'])} tokens{drafted}, {result['generation_tps']:.2f} tok/s{cut}.{lossy}",
        f"Experts: {stats.reused:,} reused, {stats.prefetched:,} prefetched, {stats.missed:,} missed, "
        f"{format_size(stats.bytes_read)} read from disk. Peak memory: {format_size(result['peak_memory_bytes'])}.",
    ]
    if len(model.drives) > 1:
        for drive in model.drives:
            lines.append(f"{drive.folder}: {format_size(drive.bytes_read)} at {format_size(drive.bytes_per_second)}/s.")
    return "\n".join(lines)
