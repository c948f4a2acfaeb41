"""mlx_kimi.generate"""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli.common import Command, json_option, load_model, load_options, note, progress_bar
from mlx_kimi.errors import InputError
from mlx_kimi.units import format_size

if TYPE_CHECKING:
    from mlx_kimi.decoding.loop import Step
    from mlx_kimi.runner import Model


@click.command(cls=Command)
@click.option("--prompt", "-p", required=True, help="A user's turn in the model's chat format.")
@click.option("--system-prompt", help="A system message to go before it.")
@click.option("--ignore-chat-template", is_flag=True, help="Continue the prompt as raw text.")
@click.option("--thinking/--no-thinking", default=None, help="Whether the model reasons first. K3 does by default.")
@click.option("--max-tokens", "-m", type=click.IntRange(min=-1), help="[default: to the end of the reply]")
@click.option("--temp", type=float, default=0.0, help="Temperature.  [default: 0, greedy]")
@click.option("--top-p", type=float, default=1.0, help="Sample from the likeliest tokens that add up to this.")
@click.option("--top-k", type=int, default=0, help="Sample from this many tokens.")
@click.option("--min-p", type=float, default=0.0, help="Drop tokens less likely than this times the likeliest.")
@click.option("--seed", type=int, help="Makes a sampled reply repeatable.")
@click.option("--stop", multiple=True, help="End the answer before this string. Can be repeated.")
@click.option("--trace", type=Path, metavar="FILE", help="Record the routes there, for plan --trace.")
@load_options
@json_option
def generate(
    prompt: str,
    system_prompt: str | None,
    ignore_chat_template: bool,
    thinking: bool | None,
    max_tokens: int | None,
    stop: tuple[str, ...],
    trace: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate a reply. The answer goes to stdout; reasoning and progress go to stderr."""
    from mlx_kimi import memory
    from mlx_kimi.decoding.sampling import Sampler
    from mlx_kimi.decoding.stops import Stops
    from mlx_kimi.generate import Prompt, stream_generate

    if ignore_chat_template and system_prompt is not None:
        raise click.UsageError("--system-prompt needs the chat format. Leave out --ignore-chat-template.")
    settings = {name: options.pop(name) for name in ("temp", "top_p", "top_k", "min_p", "seed")}
    Sampler(**settings), Stops(stop)  # a mistake in these should not wait for the load
    request: Prompt = prompt
    if not ignore_chat_template:
        turns = [("system", system_prompt), ("user", prompt)]
        request = [{"role": role, "content": content} for role, content in turns if content is not None]
        settings |= {} if thinking is None else {"thinking": thinking}

    model, tokenizer = load_model(**options)
    with model, _recording(model, trace), progress_bar("Reading the prompt") as progress:
        stream = stream_generate(
            model, tokenizer, request, max_tokens, stop=stop, prompt_progress_callback=progress, **settings
        )
        steps = list(stream) if as_json else _show(stream)
    result = _result(model, steps)
    if as_json:  # the model is closed, so the forecast's measurements have its memory
        plan = model.plan.for_run(result["prompt_tokens"], max_tokens).as_dict()
        print(json.dumps({"format_version": 1, **result, "plan": plan, "peak_memory_bytes": memory.peak()}))
    else:
        note(_summary(model, result, max_tokens))


@contextmanager
def _recording(model: "Model", path: Path | None) -> Iterator[None]:
    from mlx_kimi.memplan.traces import Recorder

    if path is None:
        yield
        return
    try:
        file = path.expanduser().open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the trace {path}: {error.strerror}.") from error
    with file, model.observing(Recorder(file, list(model.experts.store.banks))):
        yield


def _show(stream: Iterable["Step"]) -> list["Step"]:
    steps, thinking = [], False
    for step in stream:
        steps.append(step)
        if step.reasoning:
            note(step.reasoning if thinking else f"Thinking: {step.reasoning}", end="")
            thinking = True
        if thinking and (step.text or step.finish_reason):
            note("\n")
            thinking = False
        sys.stdout.write(step.text)
        sys.stdout.flush()
    print(flush=True)
    return steps


def _result(model: "Model", steps: list["Step"]) -> dict[str, Any]:
    from mlx_kimi import memory

    last = asdict(steps[-1]) if steps else {"finish_reason": "length"}
    return {
        "text": "".join(step.text for step in steps),
        "reasoning": "".join(step.reasoning for step in steps),
        "tokens": [step.token for step in steps],
        **{key: last.get(key, 0) for key in ("finish_reason", "prompt_tokens", "prompt_tps", "generation_tps")},
        "peak_memory_bytes": memory.peak(),
        "backend": model.backend,
        "experts": asdict(model.stats),
    }


def _summary(model: "Model", result: dict[str, Any], max_tokens: int | None) -> str:
    stats, count = model.stats, len(result["tokens"])
    cut = (
        ""
        if result["finish_reason"] == "stop"
        else f", cut by {'--max-tokens' if count == max_tokens else '--context'}"
    )
    return (
        f"\n{model.plan.summary()}\n"
        f"Prompt: {result['prompt_tokens']} tokens, {result['prompt_tps']:.2f} tok/s. "
        f"Reply: {count} tokens, {result['generation_tps']:.2f} tok/s{cut}.\n"
        f"Experts: {stats.reused:,} reused, {stats.prefetched:,} prefetched, {stats.missed:,} missed, "
        f"{format_size(stats.bytes_read)} read. Peak memory: {format_size(result['peak_memory_bytes'])}."
    )
