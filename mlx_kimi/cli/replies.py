"""What `generate`, `chat` and `server` share: the options of a reply, and how its parts are written."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli.common import together
from mlx_kimi.utils.durable import check_place
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.engine.generation import Step

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COUNT = click.IntRange(min=0)
_NAMES = "max_tokens max_thinking_tokens max_image_tokens thinking thinking_effort temp top_p top_k min_p seed stop"
_NAMES += " num_draft_tokens"

sampling_options = together(
    click.option("--thinking/--no-thinking", default=None, help="Whether the model reasons first. K3 does by default."),
    click.option("--thinking-effort", type=click.Choice(["low", "high", "max"]), help="[default: max]"),
    click.option("--max-thinking-tokens", type=_COUNT, help="After so many, close the reasoning and answer."),
    click.option("--max-tokens", "-m", type=click.IntRange(min=-1), help="[default: to the end of the reply]"),
    click.option("--max-image-tokens", type=click.IntRange(min=1), help="Scale a larger image down to this."),
    click.option("--temp", type=float, help="Temperature.  [default: 0, greedy]"),
    click.option("--top-p", type=float, help="Sample from the likeliest tokens that add up to this."),
    click.option("--top-k", type=int, help="Sample from this many tokens."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this times the likeliest."),
)
reply_options = together(
    click.option("--system-prompt", help="A system message to go first."),
    sampling_options,
    click.option("--seed", type=int, help="Makes a sampled reply repeatable."),
    click.option("--stop", multiple=True, help="End the answer before this string. Can be repeated."),
    click.option("--num-draft-tokens", type=click.IntRange(1, 15), help="The longest draft.  [default: 15]"),
    click.option(
        "--prompt-cache-file", type=Path, metavar="FILE", help="Restore the model's state from it, and save it there."
    ),
)


def take_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `reply_options` that were given, for `stream_generate`. A mistake should not wait for the load."""
    options["stop"] = list(options.get("stop", ())) or None
    check_settings(given := {name: value for name in _NAMES.split() if (value := options.pop(name, None)) is not None})
    if options.get("prompt_cache_file"):
        check_place(expanded(options["prompt_cache_file"]))
    return given


def check_settings(given: dict[str, Any]) -> None:
    from mlx_kimi.engine.sampler import Sampler
    from mlx_kimi.engine.stop_strings import Stops

    Sampler(**{name: given[name] for name in ("temp", "top_p", "top_k", "min_p", "seed") if name in given})
    Stops(given.get("stop"))


def as_result(steps: list["Step"]) -> dict[str, Any]:
    """A whole reply, as JSON gives it."""
    last = vars(steps[-1]) if steps else {"finish_reason": "length", "limit": "max_tokens"}
    figures = ("finish_reason", "limit", "prompt_tokens", "cached_tokens", "prompt_tps", "generation_tps")
    return {
        "text": "".join(step.text for step in steps),
        "reasoning": "".join(step.reasoning for step in steps),
        "tool_calls": [call for step in steps for call in step.tool_calls],
        "tokens": [step.token for step in steps],
        **{key: last.get(key, 0) for key in figures},
        "drafted_tokens": sum(step.from_draft for step in steps),
    }


def harmless(text: str) -> str:
    """For a terminal, which would obey control characters."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def call_text(call: dict[str, Any]) -> str:
    return harmless(f"Tool call: {call['function']['name']}({call['function']['arguments']})")
