"""The entry of every command's process: `python -m mlx_kimi`, and each installed script.

A script such as `mlx_kimi.generate` calls this module's attribute of that name.
"""

import signal

# Until `run` takes over, there is nothing to save. So Ctrl-C just ends the process, with no traceback from an import.
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)

from collections.abc import Callable
from functools import partial

from mlx_kimi import cli
from mlx_kimi.cli.process import run


def main() -> None:
    run(partial(cli.main, prog_name="mlx_kimi"))


def __getattr__(name: str) -> Callable[[], None]:
    if name not in cli.main.commands:
        raise AttributeError(name)
    return partial(run, cli.main.commands[name])


if __name__ == "__main__":
    main()
