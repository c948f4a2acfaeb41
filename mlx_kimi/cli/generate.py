"""mlx_kimi.generate"""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli import batch_file, prompts
from mlx_kimi.cli.common import Command, adopt_saved_settings, json_option, load_model, load_options, note, progress_bar
from mlx_kimi.cli.replies import as_result, call_text, harmless, reply_options, take_settings
from mlx_kimi.cli.reply_file import ReplyFile
from mlx_kimi.errors import Error, InputError
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import format_size

if TYPE_CHECKING:
    from mlx_kimi.engine.generation import Step
    from mlx_kimi.engine.runner import Model


@click.command(cls=Command)
@click.option("--prompt", "-p", help="A user's turn in the model's chat format.  [default, or -: standard input]")
@click.option("--prompt-file", type=Path, metavar="FILE", help="Take the prompt from there.")
@click.option("--batch-file", type=Path, metavar="FILE", help="JSON lines of prompts, to be decoded together.")
@click.option("--batch", type=click.IntRange(min=1), help="How many of those at a time.  [default: 8]")
@click.option("--image", type=Path, multiple=True, metavar="FILE", help="Goes before the prompt. Can be repeated.")
@click.option("--ignore-chat-template", is_flag=True, help="Continue the prompt as raw text.")
@reply_options
@click.option("--output", "-o", type=Path, metavar="FILE", help="Also write the answer there, as it comes.")
@click.option("--resume", is_flag=True, help="Continue the reply in --output, after a kill or a limit.")
@click.option("--dry-run", is_flag=True, help="Only size the prompt, in tokens and time. Loads no weights.")
@click.option("--trace", type=Path, metavar="FILE", help="Record the routes there, for plan --trace.")
@load_options
@json_option
def generate(
    output: Path | None, resume: bool, dry_run: bool, trace: Path | None, as_json: bool, **options: Any
) -> None:
    """Generate a reply. The answer goes to stdout; reasoning and progress go to stderr."""
    from mlx_kimi.api.generate import size_prompt, stream_generate
    from mlx_kimi.utils import memory

    if resume and output is None:
        raise click.UsageError("--resume needs the --output that it is to continue.")
    written = [expanded(path).resolve() for path in (output, trace, options["prompt_cache_file"]) if path]
    if len(set(written)) < len(written):
        raise click.UsageError("--output, --trace and --prompt-cache-file each need a file of their own.")
    if path := options.pop("batch_file"):
        batch_file.run(path, output, resume, options, {"dry_run": dry_run, "trace": trace})
        return
    if options.pop("batch"):
        raise click.UsageError("--batch needs a --batch-file.")
    file = ReplyFile(output, resume) if output else None
    settings = take_settings(options) | prompts.take(options, bool(file and file.has_request))
    settings, state = file.settings(settings) if file else settings, options.pop("prompt_cache_file")
    images = settings.get("image", [])
    prompt, options["vision"] = prompts.as_request(settings), options["vision"] or bool(images)
    if dry_run:
        prompts.print_size(prompt, settings, options, as_json)
        return
    digests = prompts.check_images(images)
    adopt_saved_settings(options, file.saved_settings if file else {}, state)
    model, tokenizer = load_model(**options)
    with model, _recording(model, trace), progress_bar("Reading the prompt") as progress:
        if file:
            file.match(**model.identity(), image=digests)
        more = {"begun": file.tokens if file else (), "prompt_cache_file": state, "prompt_progress_callback": progress}
        with closing(stream_generate(model, tokenizer, prompt, **settings | more)) as stream:
            recorded = file.recording(stream) if file else stream
            steps = _collect(recorded) if as_json else _show(recorded)
    result = _result(model, steps)
    if not steps:
        result["prompt_tokens"] = size_prompt(model, tokenizer, prompt, **prompts.shaping(settings)).tokens
    if as_json:  # the model is closed, so the forecast's measurements have its memory
        plan = model.plan.for_run(result["prompt_tokens"], settings.get("max_tokens"))
        own, *mirrors = (drive.bytes_per_second for drive in model.drives if not drive.dropped)
        if mirrors and own and all(mirrors):
            plan = replace(plan, machine=replace(plan.machine, disk_speed=own, mirror_speeds=tuple(mirrors)))
        print(json.dumps({"format_version": 1, **result, "plan": plan.as_dict(), "peak_memory_bytes": memory.peak()}))
    else:
        note(_summary(model, result))


@contextmanager
def _recording(model: "Model", path: Path | None) -> Iterator[None]:
    from mlx_kimi.memplan.traces import Recorder

    if path is None:
        yield
        return
    try:
        file = expanded(path).open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the trace {path}: {error.strerror}.") from error
    with file, model.observing(Recorder(file, list(model.experts.store.banks))):
        yield


def _collect(stream: Iterable["Step"]) -> list["Step"]:
    """A reply that fails on the way is still printed, as far as it came."""
    steps: list[Step] = []
    try:
        steps.extend(stream)
    except (Error, KeyboardInterrupt) as error:
        if steps:
            failure = {"finish_reason": "error", "error": str(error) or "Interrupted."}
            print(json.dumps({"format_version": 1, **as_result(steps), **failure}))
        raise
    return steps


def _show(stream: Iterable["Step"]) -> list["Step"]:
    steps, thinking = [], False
    for step in stream:
        steps.append(step)
        if step.reasoning:
            note(("" if thinking else "Thinking: ") + harmless(step.reasoning), end="")
            thinking = True
        if thinking and (step.text or step.finish_reason):
            note("\n")
            thinking = False
        print(harmless(step.text) if sys.stdout.isatty() else step.text, end="", flush=True)
        for call in step.tool_calls:
            note(call_text(call))
    print(flush=True)
    return steps


def _result(model: "Model", steps: list["Step"]) -> dict[str, Any]:
    from mlx_kimi.utils import memory

    return {
        **as_result(steps),
        "peak_memory_bytes": memory.peak(),
        "backend": model.backend,
        "experts": asdict(model.stats),
        "experts_by_rank": list(map(asdict, model.stats_by_rank)),
        "drives": [drive._asdict() for drive in model.drives],
    }


def _summary(model: "Model", r: dict[str, Any]) -> str:
    stats, cut = model.stats, f", cut by --{r['limit'].replace('_', '-')}" if r["limit"] else ""
    cached = f" ({r['cached_tokens']} cached)" if r["cached_tokens"] else ""
    drafted = f" ({r['drafted_tokens']} drafted)" if r["drafted_tokens"] else ""
    drives = [
        f"\n{d.folder}: {format_size(d.bytes_read)} at {format_size(d.bytes_per_second)}/s." for d in model.drives
    ]
    return (
        f"\n{model.plan.summary()}\n"
        f"Prompt: {r['prompt_tokens']} tokens{cached}, {r['prompt_tps']:.2f} tok/s. "
        f"Reply: {len(r['tokens'])} tokens{drafted}, {r['generation_tps']:.2f} tok/s{cut}.\n"
        f"Experts: {stats.reused:,} reused, {stats.prefetched:,} prefetched, {stats.missed:,} missed, "
        f"{format_size(stats.bytes_read)} read. Peak memory: {format_size(r['peak_memory_bytes'])}."
    ) + "".join(drives) * (len(drives) > 1)
