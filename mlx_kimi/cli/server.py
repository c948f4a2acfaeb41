"""The `server` command."""

import importlib.util
import logging
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import flags_for, note
from mlx_kimi.cli.mlx_lm_flags import mlx_lm_flag, mlx_lm_flags
from mlx_kimi.cli.model_flags import ModelChoice, ModelCommand, model_flags
from mlx_kimi.cli.replies import take_reply_options, template_flags
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import parse_size


@click.command(cls=ModelCommand, context_settings={"show_default": True})
@click.option(
    "--host", default="127.0.0.1", help="The address to listen on. One that others can reach needs --api-key."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="The port to listen on. 0 takes a free one.")
@click.option("--api-key", envvar="MLX_KIMI_API_KEY", show_envvar=True, help="A secret key that clients must send.")
@click.option(
    "--allow-origin",
    "--allowed-origins",
    "allow_origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this origin, such as https://example.com, use the server. Repeat it for several.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Accept requests that use this host name for the server, beside localhost. Repeat it for several.",
)
@click.option(
    "--queue", type=click.IntRange(min=0), default=16, help="How many requests may wait. Further ones are refused."
)
@click.option(
    "--batch",
    "--decode-concurrency",
    "batch",
    default="auto",
    metavar="N|auto",
    help="How many replies to generate at once. They share each read of an expert, which changes rounding, so 1 runs "
    "them singly. auto takes as many as cost the expert cache little, up to 8.",
)
@click.option(
    "--state-dir",
    type=Path,
    metavar="FOLDER",
    help="Save the model's state for each conversation in this folder, so that a restart does not compute it again.",
)
@click.option("--state-dir-size", default="20GB", metavar="SIZE", help="The most disk space that --state-dir may use.")
@click.option("--log-prompts", is_flag=True, help="Write the text of each prompt to the log.")
@click.option(
    "--allow-special-tokens",
    is_flag=True,
    help="In the raw prompt of a text completion, make a marker's name that token, unless the request says otherwise.",
)
@template_flags
@flags_for(SamplingParams, leave_out=["seed", "stop", *Routing.names()])
@flags_for(DraftParams)
@model_flags
@mlx_lm_flags
@mlx_lm_flag("chat_template")
@mlx_lm_flag("log_level")
@mlx_lm_flag("prompt_concurrency")
@mlx_lm_flag("prompt_cache_bytes", "--prompt-cache-size")
def server(
    host: str,
    port: int,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    queue: int,
    state_dir: Path | None,
    state_dir_size: str,
    log_prompts: bool,
    allow_special_tokens: bool,
    **flags: Any,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs. The sampling flags are defaults, which a request overrides."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UnsupportedError("The server needs FastAPI and uvicorn. Install mlx-kimi[server].")
    from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
    from mlx_kimi.server.app import Server, make_app
    from mlx_kimi.server.guard import Access, allowed_hosts, allowed_origins, is_loopback
    from mlx_kimi.server.worker import Worker, log

    if api_key is not None and not (api_key.strip() and api_key.isascii() and api_key == api_key.strip()):
        raise InputError("--api-key must be ASCII text, with no space at either end.")
    if not is_loopback(host) and api_key is None:
        raise InputError(f"--host {host} lets other machines use the model. Give --api-key too.")
    access = Access(api_key, is_loopback(host), allowed_hosts(allow_host), allowed_origins(allow_origin))
    defaults = take_reply_options(flags) | {"allow_special_tokens": allow_special_tokens}
    choice = ModelChoice.take(flags)
    max_state_bytes = parse_size(state_dir_size, "state_dir_size")
    if defaults.get("max_tokens") == 0:
        raise InputError("--max-tokens must be at least 1.")
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(host, port))
        if state_dir:
            state_dir = expanded(state_dir).absolute()
            _lock_folder(state_dir, stack)
        model, tokenizer = choice.load(is_server=True)
        stack.enter_context(model)
        states = StateFolder(model, state_dir, max_state_bytes) if state_dir else None
        worker = Worker(model, tokenizer, states, log_prompts)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        log.setLevel(logging.INFO)
        running = Server(make_app(worker, access, queue, defaults), worker)
        _listen(listener)
        address = f"[{host}]" if ":" in host else host
        batch = f" Up to {worker.max_batch} replies are generated at once." if worker.max_batch > 1 else ""
        note(f"{model.plan.summary()}{batch}\nServing at http://{address}:{listener.getsockname()[1]}/v1")
        if callable(signal.getsignal(signal.SIGHUP)):  # uvicorn stops gracefully for the other two by itself
            signal.signal(signal.SIGHUP, running.handle_exit)
        running.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Binds the port before the load, so that one in use shows at once. Clients are refused until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}, port {port} ({error}). Give another --port or --host.") from error
    return listener


def _listen(listener: socket.socket) -> None:
    try:
        listener.listen()
    except OSError as error:
        raise InputError(f"The port was taken during the load ({error}). Give another --port.") from error


def _lock_folder(folder: Path, stack: ExitStack) -> None:
    durable.make_folder(folder)
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in {folder}. Give another --state-dir.")
    stack.enter_context(durable.locked(folder, "keep states there"))
