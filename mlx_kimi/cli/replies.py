"""What `generate`, `chat` and `server` share: the flags that control a reply, and how a reply is printed."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli.common import POSITIVE, flags_for, take_given, together
from mlx_kimi.cli.mlx_lm_flags import mlx_lm_flags
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.errors import InputError
from mlx_kimi.utils.durable import check_output_path
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import parse_size

if TYPE_CHECKING:
    from mlx_kimi.engine.outputs import Completion

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _json_object(_context: click.Context, _parameter: click.Parameter, value: str | None) -> dict[str, Any] | None:
    """Reads a flag's JSON object, from the flag itself or from the file that it names."""
    if value is None:
        return None
    try:
        parsed = json.loads(value if value.lstrip().startswith("{") else read_text(Path(value)))
    except InputError as error:
        raise click.BadParameter(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"It is not valid JSON: {error}.") from error
    if not isinstance(parsed, dict):
        raise click.BadParameter("It must be a JSON object.")
    return parsed


# The options that decide how messages become a prompt.
TEMPLATE_OPTIONS = ("thinking", "thinking_effort", "chat_template_kwargs", "max_image_tokens")
template_flags = together(
    click.option(
        "--thinking/--no-thinking",
        default=None,
        help="Whether the model reasons before it answers.  [default: the model's choice; K3 does]",
    ),
    click.option(
        "--thinking-effort",
        type=click.Choice(["low", "high", "max"], False),
        help="How much reasoning the model is asked for.  [default: the model's choice; K3's is max]",
    ),
    click.option(
        "--chat-template-kwargs",
        "--chat-template-config",
        "--chat-template-args",
        "chat_template_kwargs",
        metavar="JSON",
        callback=_json_object,
        help='Further variables for the chat template, such as {"clear_thinking": false}.',
    ),
    click.option(
        "--max-image-tokens", type=POSITIVE, help="Scale an image down if it would take more tokens than this."
    ),
)
reply_flags = together(
    mlx_lm_flags,
    click.option("--system-prompt", help="A system message to put before the conversation."),
    template_flags,
    click.option(
        "--json-schema",
        "response_format",
        metavar="FILE|JSON",
        callback=_json_object,
        help="Make the answer follow this JSON schema, given as a file or as its text.",
    ),
    flags_for(SamplingParams, leave_out=Routing.names()),  # those are among the model's flags
    flags_for(DraftParams),
    click.option(
        "--prompt-cache-file",
        type=Path,
        metavar="FILE",
        help="Keep the model's state in this file, so that a later run with the same start of a prompt skips it.",
    ),
    click.option(
        "--prompt-cache-size",
        metavar="SIZE",
        help="The size up to which that file keeps earlier prompts. The file remembers it.  [default: 20GB]",
    ),
)


def take_reply_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes the sampling, draft length and template flags, and returns the given ones for `stream_generate`.

    They are validated now, so that a mistake does not wait for the model to load.
    """
    routing = {name: flags[name] for name in Routing.names()}
    given = take_given(flags, [*SamplingParams.flags(), *DraftParams.flags(), *TEMPLATE_OPTIONS, "response_format"])
    flags |= routing  # They are the load's options too.
    SamplingParams.pick(given)
    DraftParams.pick(given)
    if flags.get("prompt_cache_file"):
        check_output_path(expanded(flags["prompt_cache_file"]))
    if flags.get("prompt_cache_size") is not None:
        parse_size(flags["prompt_cache_size"], "prompt_cache_size")
        if not flags["prompt_cache_file"]:
            raise click.UsageError("--prompt-cache-size needs a --prompt-cache-file.")
    return given


def prompt_cache_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the prompt cache file's flags as options of `stream_generate`."""
    return {name: flags[name] for name in ("prompt_cache_file", "prompt_cache_size")}


def completion_json(completion: "Completion") -> dict[str, Any]:
    """Returns a reply as `--json` and batch files give it. One without tokens counts as cut by max_tokens."""
    last = vars(completion.last_step) if completion.last_step else {"finish_reason": "length", "limit": "max_tokens"}
    figures = ("finish_reason", "limit", "prompt_tokens", "cached_tokens", "prompt_tps", "generation_tps")
    return {
        "text": completion.text,
        "reasoning": completion.reasoning,
        "tool_calls": completion.tool_calls,
        "tokens": completion.tokens,
        **{key: last.get(key, 0) for key in figures},
        **{name: last.get(name) for name in Routing.names()},
        "drafted_tokens": completion.drafted_tokens,
    }


def harmless(text: str) -> str:
    """Returns text that is safe to print on a terminal, which would obey the control characters in it."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))


def format_tool_call(call: dict[str, Any]) -> str:
    return harmless(f"Tool call: {call['function']['name']}({call['function']['arguments']})")
