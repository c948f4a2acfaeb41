"""The prompt of the `generate` command: from its flags to chat messages, and its size for --dry-run."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.model_flags import ModelChoice
from mlx_kimi.cli.replies import TEMPLATE_OPTIONS
from mlx_kimi.errors import ContextError
from mlx_kimi.memplan.options import MAX_CONTEXT
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.text_files import MAX_CHARACTERS_PER_TOKEN, read_text
from mlx_kimi.utils.units import format_seconds, parse_tokens

_MAX_CHECKED_BYTES = 2**26


def take_prompt_flags(flags: dict[str, Any], is_resuming: bool, is_dry_run: bool) -> dict[str, Any]:
    """Removes the flags that make up the prompt, and returns the given ones, with the text of any file read in.

    A reply that is being resumed has its prompt on record, so it needs none.
    """
    text = flags.pop("prompt")
    path = flags.pop("prompt_file")
    is_raw = flags.pop("ignore_chat_template")
    if text is not None and path is not None:
        raise click.UsageError("Give --prompt or --prompt-file, not both.")
    if text == "-" or (text is None and path is None and not is_resuming and not sys.stdin.isatty()):
        path = Path("-")
    if path is not None:
        text = read_text(path) if is_dry_run else _read_prompt(path, flags["context"])
        if not is_raw:
            text = text.removesuffix("\n")  # the line break that ends a file is not part of the message
    if not is_resuming and (text is None or (path and not text.strip())):
        raise click.UsageError("There is no prompt. Give --prompt or --prompt-file, or pipe it in.")
    given = {
        "prompt": text,
        "system_prompt": flags.pop("system_prompt"),
        "ignore_chat_template": is_raw or None,
        "allow_special_tokens": flags.pop("allow_special_tokens") or None,
        "prefill_response": flags.pop("prefill_response"),
        "image": [str(expanded(image).absolute()) for image in flags.pop("image")] or None,
    }
    return {name: value for name, value in given.items() if value is not None}


def _read_prompt(path: Path, given_context: str | None) -> str:
    """Reads a prompt's file, but no more of it than any plan's context could hold."""
    context = parse_tokens(given_context, "context") if given_context else MAX_CONTEXT
    limit = MAX_CHARACTERS_PER_TOKEN * max(context, MAX_CONTEXT)
    if len(text := read_text(path, limit + 1)) > limit:
        raise ContextError.for_prompt(f"has over {limit:,} characters", context + 1, context)
    return text


def take_prompt(settings: dict[str, Any]) -> Any:
    """Removes the values of `take_prompt_flags` from `settings`, and returns them as raw text or as chat messages."""
    text = settings.pop("prompt")
    system = settings.pop("system_prompt", None)
    images = settings.pop("image", [])
    prefill = settings.pop("prefill_response", None)
    if settings.pop("ignore_chat_template", False):
        if system is not None or images or prefill is not None:
            raise click.UsageError(
                "--system-prompt, --image and --prefill-response need the chat format. "
                "Leave out --ignore-chat-template."
            )
        drop_thinking_options(settings)
        return text
    if settings.get("allow_special_tokens"):
        raise click.UsageError("--allow-special-tokens needs --ignore-chat-template.")
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    messages: list[dict[str, Any]] = [{"role": "user", "content": parts}]
    if prefill is not None:
        messages.append({"role": "assistant", "content": prefill, "partial": True})
    return with_system_prompt(messages, system)


def with_system_prompt(messages: list[dict[str, Any]], system: str | None) -> list[dict[str, Any]]:
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def drop_thinking_options(settings: dict[str, Any]) -> None:
    """Removes the options that only a chat template understands, for a prompt of raw text."""
    settings.pop("thinking", None)
    settings.pop("thinking_effort", None)


def check_images(paths: list[str]) -> list[str]:
    """Opens each image, so that a bad one does not wait for the model to load. Returns their hashes."""
    digests = []
    for path in paths:
        from mlx_kimi.text.images.opening import ImageFile  # only images need Pillow

        file = ImageFile(path)
        if file.decoding_bytes(reduction=8) <= _MAX_CHECKED_BYTES:  # A larger one is checked within the plan.
            file.decode(reduction=8)
        digests.append(hashlib.sha256(file.contents()).hexdigest())
    return digests


def template_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that change a prompt's tokens."""
    names = (*TEMPLATE_OPTIONS, "response_format", "allow_special_tokens")
    return {name: settings[name] for name in names if name in settings}


def print_size(prompt: Any, settings: dict[str, Any], choice: ModelChoice, as_json: bool) -> None:
    """Prints a prompt's tokens and its forecast time, for the model as these flags would load it."""
    from mlx_kimi.api.generate import size_prompt
    from mlx_kimi.loading.load import load_tokenizer
    from mlx_kimi.loading.planning import make_plan

    plan = make_plan(choice.name, choice.options)
    size = size_prompt(plan, load_tokenizer(choice.name), prompt, **template_options(settings))
    if as_json:
        sizes = {"prompt_tokens": size.tokens, "image_tokens": size.image_tokens}
        print(json.dumps({"format_version": 1, **sizes, "fits": size.fits, "seconds": size.seconds}))
        return
    images = f" ({' + '.join(f'{count:,}' for count in size.image_tokens)} of images)" if size.image_tokens else ""
    print(f"{size.tokens:,} tokens{images}, {'within' if size.fits else 'beyond'} the context of {plan.context:,}.")
    print(f"Forecast: {format_seconds(size.seconds)} to the first token, once the model is loaded.")
