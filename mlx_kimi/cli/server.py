"""mlx_kimi.server"""

import importlib.util
import logging
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import Command, load_model, load_options, note
from mlx_kimi.cli.replies import sampling_options, take_settings
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import parse_size


@click.command(cls=Command)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other than this machine's needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="MLX_KIMI_API_KEY", show_envvar=True, help="That clients must send.")
@click.option("--allow-origin", multiple=True, metavar="ORIGIN", help="Of a web page that may use it. Can be repeated.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="A name that it may be reached by. Can be repeated.")
@click.option("--queue", type=click.IntRange(min=0), default=16, show_default=True, help="Requests that may wait.")
@click.option("--state-dir", type=Path, metavar="FOLDER", help="Keep saved states there, across restarts.")
@click.option("--state-dir-size", default="20GB", show_default=True, metavar="SIZE", help="Their cap.")
@click.option("--log-prompts", is_flag=True, help="Write each prompt to the log.")
@sampling_options
@load_options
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
    **options: Any,
) -> None:
    """Keep a model loaded behind OpenAI's API. The options of a reply are defaults for requests."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UnsupportedError("The server needs FastAPI and uvicorn. Install mlx-kimi[server].")
    from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
    from mlx_kimi.server.app import Server, make_app
    from mlx_kimi.server.guard import Access, is_loopback
    from mlx_kimi.server.worker import Worker, log

    if api_key is not None and not (api_key.strip() and api_key.isascii() and api_key == api_key.strip()):
        raise InputError("--api-key must be ASCII text, with no space at either end.")
    if not is_loopback(host) and api_key is None:
        raise InputError(f"--host {host} lets other machines use the model. Give --api-key too.")
    access = Access(
        api_key, is_loopback(host), {own.lower() for own in allow_host}, {o.rstrip("/") for o in allow_origin}
    )
    defaults, cap = take_settings(options), parse_size(state_dir_size, "state_dir_size")
    if defaults.get("max_tokens") == 0:
        raise InputError("--max-tokens must be at least 1.")
    with ExitStack() as stack:
        listener = stack.enter_context(_bound(host, port))
        if state_dir:
            _take_folder(state_dir := expanded(state_dir).absolute(), stack)
        model, tokenizer = load_model(**options)
        stack.enter_context(model)
        worker = Worker(model, tokenizer, StateFolder(model, state_dir, cap) if state_dir else None, log_prompts)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
        log.setLevel(logging.INFO)
        running = Server(make_app(worker, access, queue, defaults), worker)
        _listen(listener)
        address = f"[{host}]" if ":" in host else host
        note(f"{model.plan.summary()}\nServing at http://{address}:{listener.getsockname()[1]}/v1")
        running.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Before the load, so that a port that is taken shows at once. Until it listens, clients are refused."""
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


def _take_folder(folder: Path, stack: ExitStack) -> None:
    durable.make_folder(folder)
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in {folder}. Give another --state-dir.")
    stack.enter_context(durable.locked(folder, "keep states there"))
