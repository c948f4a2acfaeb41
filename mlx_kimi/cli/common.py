"""What all commands share: how failures are reported, flags made from option sets, tables and progress bars."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.cli.process import Terminated
from mlx_kimi.errors import Error
from mlx_kimi.utils.options import OptionSet

if TYPE_CHECKING:
    from mlx_kimi.utils.units import Progress

DEMO = "demo"
POSITIVE = click.IntRange(min=1)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Command(click.Command):
    """A command that shows a failure as one message with a non-zero exit, and a warning as one line."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
        options["context_settings"] = settings | options.get("context_settings", {})
        super().__init__(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            warnings.filterwarnings("ignore", module="PIL")  # of odd EXIF data, and of sizes that we check ourselves
            try:
                return self.run(ctx)
            except Error as error:
                raise click.ClickException(str(error)) from error
            except Terminated as signal:
                note(f"\n{signal}")
                ctx.exit(128 + signal.number)
            except KeyboardInterrupt:
                note("\nInterrupted.")
                ctx.exit(130)

    def run(self, ctx: click.Context) -> Any:
        """Calls the command's function. Failures here are reported as `invoke` does."""
        return super().invoke(ctx)


def together(*decorators: Decorator) -> Decorator:
    """Combines click decorators into one. Their flags appear in --help in the given order."""

    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def flag_name(option_name: str) -> str:
    return f"--{option_name.replace('_', '-')}"


def flags_for(options: type[OptionSet], leave_out: Collection[str] = ()) -> Decorator:
    """Returns the click options for an option set. None has a default, so that `take_given` can tell what was given."""
    decorators = []
    for name, flag in options.flags().items():
        if name not in leave_out:
            names = [flag_name(name), flag.short] if flag.short else [flag_name(name)]
            kind: dict[str, Any] = {"is_flag": True, "default": None} if flag.type is bool else {"type": flag.type}
            decorators.append(
                click.option(*names, **kind, metavar=flag.metavar, multiple=flag.multiple, help=flag.help)
            )
    return together(*decorators)


def take_given(flags: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Removes the named values from `flags`, and returns those that the user gave. A repeated flag gives a list."""
    values = {name: flags.pop(name, None) for name in names}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value is not None and value != ()
    }


def resolve_name(_context: click.Context, _parameter: click.Parameter, model: str | None) -> str | None:
    """A flag's callback, which turns a name from `mlx_kimi models` into its address on the Hub."""
    from mlx_kimi.loading import catalogue

    return model and str(catalogue.resolved(model))


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask before downloading more than 20 GB.")


def note(message: str, end: str = "\n") -> None:
    """Prints to stderr, which takes everything but a command's result."""
    print(message, end=end, file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table as plain text, so that it can be pasted."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for i, heading in enumerate(headings):
        table.add_column(heading, justify="right" if i else "left")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, emoji=False, highlight=False).print(table)


@contextmanager
def progress_bar(label: str, sizes: bool = False) -> Iterator["Progress"]:
    """Yields a callback that draws a progress bar, if stderr is a terminal. The bar shows only while work is left."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = list(Progress.get_default_columns())
    if sizes:
        columns += [DownloadColumn(), TransferSpeedColumn()]
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, speed_estimate_period=3600
    )
    task = bar.add_task(label, start=False)

    def report(done: int, total: int) -> None:
        bar.start()
        bar.start_task(task)
        bar.update(task, completed=done, total=total)
        if done >= total:
            bar.stop()

    try:
        yield report
    finally:
        bar.stop()
