"""The prompt of `generate`: from its flags to messages, and its size for --dry-run."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import click

from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import format_seconds

_PLAN_OPTIONS = "model budget context expert_cache trunk_bits kv_bits dtype vision mmproj draft draft_model"


def take(options: dict[str, Any], known: bool) -> dict[str, Any]:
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


def as_request(settings: dict[str, Any]) -> Any:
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


def check_images(paths: list[str]) -> list[str]:
    """Their hashes. A bad one should not wait for the load."""
    digests = []
    for path in paths:
        from mlx_kimi.text.images.opening import file_bytes, open_image

        open_image(path)
        digests.append(hashlib.sha256(file_bytes(path)).hexdigest())
    return digests


def shaping(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in ("thinking", "thinking_effort", "max_image_tokens") if name in settings}


def print_size(prompt: Any, settings: dict[str, Any], options: dict[str, Any], as_json: bool) -> None:
    from mlx_kimi.api.generate import size_prompt
    from mlx_kimi.loading.load import load_tokenizer
    from mlx_kimi.loading.planning import plan

    planned = plan(**{name: options[name] for name in _PLAN_OPTIONS.split()})
    size = size_prompt(planned, load_tokenizer(options["model"]), prompt, **shaping(settings))
    if as_json:
        sizes = {"prompt_tokens": size.tokens, "image_tokens": size.image_tokens}
        print(json.dumps({"format_version": 1, **sizes, "fits": size.fits, "seconds": size.seconds}))
        return
    images = f" ({' + '.join(f'{count:,}' for count in size.image_tokens)} of images)" if size.image_tokens else ""
    print(f"{size.tokens:,} tokens{images}, {'within' if size.fits else 'beyond'} the context of {planned.context:,}.")
    print(f"Forecast: {format_seconds(size.seconds)} to the first token, once the model is loaded.")
