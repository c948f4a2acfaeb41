"""What the commands share: `load`'s options, how failures are reported, and progress bars."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mlx_kimi.errors import Error
from mlx_kimi.utils.launcher import launched_rank
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.engine.runner import Model
    from mlx_kimi.text import Tokenizer
    from mlx_kimi.utils.units import Progress

DEMO = "demo"
POSITIVE = click.IntRange(min=1)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Command(click.Command):
    """A failure is one message and a non-zero exit, and a warning is one line."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
        options["context_settings"] = settings | options.get("context_settings", {})
        super().__init__(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # a reply must not be lost to the terminal's encoding
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            try:
                if ctx.params.keys() >= _LOAD_NAMES:
                    from mlx_kimi.cli.ranks import take_part

                    take_part(ctx.params, partial(load_model, **{name: ctx.params[name] for name in _LOAD_NAMES}))
                return super().invoke(ctx)
            except Error as error:
                raise click.ClickException(str(error)) from error
            except KeyboardInterrupt:
                note("\nInterrupted.")
                ctx.exit(130)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Download more than 20 GB without asking.")
memory_options = together(
    click.option(
        "--budget",
        metavar="SIZE",
        help="Ceiling for the whole process, such as 46GiB.  [default: what is safe]",
    ),
    click.option("--context", metavar="TOKENS", help="Room for prompt and reply.  [default: 4096 or more]"),
    click.option("--expert-cache", metavar="SIZE|min", help="Memory for experts.  [default: what the budget leaves]"),
    click.option("--trunk-bits", metavar="auto|stored|8|6|5|4", default="auto", help="Narrow the trunk as it loads."),
    click.option("--kv-bits", metavar="8|16|32", help="Of the latent cache.  [default: those of --dtype]"),
    click.option("--dtype", metavar="auto|float32|bfloat16|float16", default="auto", help="Of the activations."),
    click.option("--vision", is_flag=True, help="Leave room for the vision tower from the start."),
    click.option("--mmproj", metavar="FILE", help="A GGUF's projector.  [default: beside it, or one folder up]"),
    click.option("--draft", metavar="ngram|off", help="Guess tokens from the text so far.  [default: off]"),
    click.option("--draft-model", metavar="FOLDER|ID", help="Guess them with a small model that mlx-lm runs."),
)
load_options = together(
    click.option(
        "--model",
        default=DEMO,
        metavar="PATH|ID",
        help="A checkpoint, a container, a GGUF or a Hub id.  [default: demo]",
    ),
    memory_options,
    click.option("--backend", metavar="auto|metal|cpu|ops", default="auto", help="Which kernels to use."),
    click.option("--io", metavar="auto|direct|mmap", default="auto", help="How to read experts."),
    click.option("--mirror", multiple=True, metavar="FOLDER", help="Experts on another drive. Can be repeated."),
    click.option("--verify", is_flag=True, help="Check each expert's checksum as it is read."),
    yes_option,
)
_LOAD_NAMES = {str(option.name) for option in click.command()(load_options(lambda: None)).params}


def note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain text, so that it can be pasted."""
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
    """A bar with the time left, on a terminal. It appears with the first report and goes with the last."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = [*Progress.get_default_columns(), *([DownloadColumn(), TransferSpeedColumn()] if sizes else [])]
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


def adopt_saved_settings(options: dict[str, Any], record: Mapping[str, Any], state: Path | None = None) -> None:
    """Where an option is auto, the setting of the reply or the state that is being resumed wins."""
    from mlx_kimi.engine.prefix_cache.state_file import saved_settings

    saved = {**(saved_settings(expanded(state)) if state else {}), **record}
    if options["trunk_bits"] == "auto" and "trunk_bits" in saved:
        options["trunk_bits"] = saved["trunk_bits"] or "stored"
        if saved["trunk_bits"]:
            note(f"Using --trunk-bits {saved['trunk_bits']}, as the run that is being resumed did.")
    if options["dtype"] == "auto" and saved.get("dtype", "float32") != "float32":
        options["dtype"] = saved["dtype"]
        note(f"Using --dtype {saved['dtype']}, as the run that is being resumed did.")


def load_model(yes: bool, **options: Any) -> tuple["Model", "Tokenizer"]:
    """From the values of `load_options`."""
    from mlx_kimi.loading.load import load

    if yes:
        options["confirm"] = lambda question: True
    if options["model"] == DEMO and not launched_rank():
        note(
            "This is the demo, a toy that knows a thousand words. For the real Kimi K3, see `mlx_kimi plan`, "
            "then `mlx_kimi download`, and give its folder as --model."
        )
    with progress_bar("Loading the trunk") as progress:
        return load(**options, progress=progress)
