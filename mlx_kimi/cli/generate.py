"""mlx_kimi.generate"""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli import batch_file
from mlx_kimi.cli.common import Command, json_option, load_model, load_options, note, progress_bar
from mlx_kimi.cli.replies import call_text, harmless, joined, reply_options, take_settings
from mlx_kimi.cli.reply_file import ReplyFile
from mlx_kimi.errors import Error, InputError
from mlx_kimi.paths import expanded
from mlx_kimi.text_files import read_text
from mlx_kimi.units import format_seconds, format_size

if TYPE_CHECKING:
    from mlx_kimi.decoding.reply import Step
    from mlx_kimi.runner import Model

_PLAN_OPTIONS = "model budget context expert_cache trunk_bits kv_bits dtype vision mmproj draft draft_model"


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
    from mlx_kimi import memory
    from mlx_kimi.generate import size_prompt, stream_generate

    if resume and output is None:
        raise click.UsageError("--resume needs the --output that it is to continue.")
    written = [expanded(path).resolve() for path in (output, trace, options["prompt_cache_file"]) if path]
    if len(set(written)) < len(written):
        raise click.UsageError("--output, --trace and --prompt-cache-file each need a file of their own.")
    if path := options.pop("batch_file"):
        _batch(path, output, resume, options, {"dry_run": dry_run, "trace": trace})
        return
    if options.pop("batch"):
        raise click.UsageError("--batch needs a --batch-file.")
    file = ReplyFile(output, resume) if output else None
    settings = take_settings(options) | _take_prompt(options, bool(file and file.has_request))
    settings, state = file.settings(settings) if file else settings, options.pop("prompt_cache_file")
    images = settings.get("image", [])
    prompt, options["vision"] = _as_prompt(settings), options["vision"] or bool(images)
    if dry_run:
        _size(prompt, settings, options, as_json)
        return
    digests = _check_images(images)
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
        result["prompt_tokens"] = size_prompt(model, tokenizer, prompt, **_shaping(settings)).tokens
    if as_json:  # the model is closed, so the forecast's measurements have its memory
        plan = model.plan.for_run(result["prompt_tokens"], settings.get("max_tokens"))
        own, *mirrors = (drive.bytes_per_second for drive in model.drives if not drive.dropped)
        if mirrors and own and all(mirrors):
            plan = replace(plan, machine=replace(plan.machine, disk_speed=own, mirror_speeds=tuple(mirrors)))
        print(json.dumps({"format_version": 1, **result, "plan": plan.as_dict(), "peak_memory_bytes": memory.peak()}))
    else:
        note(_summary(model, result))


def _batch(path: Path, output: Path | None, resume: bool, options: dict[str, Any], alone: dict[str, Any]) -> None:
    settings = take_settings(options)
    alone |= {name: options.pop(name) for name in ("prompt", "prompt_file", "image", "prompt_cache_file")}
    alone |= {"draft_model": options["draft_model"], "draft": options["draft"] == "ngram"}
    if given := [name for name, value in alone.items() if value]:
        raise click.UsageError(f"--{given[0].replace('_', '-')} does not go with --batch-file.")
    if options["system_prompt"] and options["ignore_chat_template"]:
        raise click.UsageError("--system-prompt needs the chat format. Leave out --ignore-chat-template.")
    if settings.get("max_tokens") == 0:
        raise click.UsageError("With --batch-file, --max-tokens must be at least 1.")
    settings |= {name: value for name in ("system_prompt", "ignore_chat_template") if (value := options.pop(name))}
    batch_file.run(path, output, resume, settings, options)


def _take_prompt(options: dict[str, Any], known: bool) -> dict[str, Any]:
    """Those of the flags that make up the prompt that were given."""
    text, path = options.pop("prompt"), options.pop("prompt_file")
    if text is not None and path is not None:
        raise click.UsageError("Give --prompt or --prompt-file, not both.")
    if text == "-" or (text is None and path is None and not known and not sys.stdin.isatty()):
        path = Path("-")
    if path is not None:
        text = read_text(path)
        text = text if options["ignore_chat_template"] else text.removesuffix("\n")  # a file's last line has an end
    if not known and (text is None or (path and not text.strip())):
        raise click.UsageError("There is no prompt. Give --prompt or --prompt-file, or pipe it in.")
    given = {"prompt": text, "system_prompt": options.pop("system_prompt")}
    given["ignore_chat_template"] = options.pop("ignore_chat_template") or None
    given["image"] = [str(expanded(image).absolute()) for image in options.pop("image")] or None
    return {name: value for name, value in given.items() if value is not None}


def _as_prompt(settings: dict[str, Any]) -> Any:
    """Takes the prompt's flags out of `settings`."""
    text, system, images = settings.pop("prompt"), settings.pop("system_prompt", None), settings.pop("image", [])
    if settings.pop("ignore_chat_template", False):
        if system is not None or images:
            raise click.UsageError(
                "--system-prompt and --image need the chat format. Leave out --ignore-chat-template."
            )
        for name in ("thinking", "thinking_effort"):
            settings.pop(name, None)
        return text
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [
        {"role": role, "content": content}
        for role, content in (("system", system), ("user", parts))
        if content is not None
    ]


def _check_images(paths: list[str]) -> list[str]:
    """Their hashes. A bad one should not wait for the load."""
    digests = []
    for path in paths:
        from mlx_kimi.images.opening import file_bytes, open_image

        open_image(path)
        digests.append(hashlib.sha256(file_bytes(path)).hexdigest())
    return digests


def _shaping(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in ("thinking", "thinking_effort", "max_image_tokens") if name in settings}


def _size(prompt: Any, settings: dict[str, Any], options: dict[str, Any], as_json: bool) -> None:
    from mlx_kimi.generate import size_prompt
    from mlx_kimi.loading import load_tokenizer
    from mlx_kimi.planning import plan

    planned = plan(**{name: options[name] for name in _PLAN_OPTIONS.split()})
    size = size_prompt(planned, load_tokenizer(options["model"]), prompt, **_shaping(settings))
    if as_json:
        print(
            json.dumps(
                {
                    "format_version": 1,
                    "prompt_tokens": size.tokens,
                    "image_tokens": size.image_tokens,
                    "fits": size.fits,
                    "seconds": size.seconds,
                }
            )
        )
        return
    images = f" ({' + '.join(f'{count:,}' for count in size.image_tokens)} of images)" if size.image_tokens else ""
    print(f"{size.tokens:,} tokens{images}, {'within' if size.fits else 'beyond'} the context of {planned.context:,}.")
    print(f"Forecast: {format_seconds(size.seconds)} to the first token, once the model is loaded.")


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
            print(json.dumps({"format_version": 1, **joined(steps), **failure}))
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
    from mlx_kimi import memory

    return {
        **joined(steps),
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
