"""The flags that choose a model and say how to load it, for the commands that run one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import click

from mlx_kimi.cli.common import DEMO, Command, flags_for, note, progress_bar, take_given, together, yes_option
from mlx_kimi.cli.mlx_lm_flags import explain_mlx_lm_flags
from mlx_kimi.loading.options import LoadOptions
from mlx_kimi.utils.launcher import command_line, launched_rank
from mlx_kimi.utils.paths import expanded

if TYPE_CHECKING:
    from mlx_kimi.engine.model import Model
    from mlx_kimi.text import Tokenizer

model_flags = together(
    click.option(
        "--model",
        default=DEMO,
        show_default=True,
        metavar="NAME|PATH|ID",
        help="A name from `mlx_kimi models`, a model's folder, a GGUF file, a Hugging Face id (owner/name, or "
        "owner/name:BUILD for a GGUF build), or demo for a tiny built-in model.",
    ),
    flags_for(LoadOptions, leave_out=["batch"]),  # the commands that run a batch have their own default
    yes_option,
)


@dataclass(frozen=True)
class ModelChoice:
    """The values of `model_flags`: which model to load, and how."""

    name: str
    options: LoadOptions
    may_download: bool  # without asking first

    @classmethod
    def take(cls, flags: dict[str, Any]) -> Self:
        """Removes those values from a command's flags, and validates them."""
        return cls(flags.pop("model"), LoadOptions(**take_given(flags, LoadOptions.names())), flags.pop("yes"))

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    def resuming(self, saved: Mapping[str, Any], state_file: Path | None = None) -> Self:
        """Replaces each `auto` by the setting of the reply that is being resumed, or else by that of the state file."""
        from mlx_kimi.engine.prefix_cache.state_file import saved_settings

        if state_file:
            saved = {**saved_settings(expanded(state_file)), **saved}
        changes = {}
        if self.options.trunk_bits == "auto" and "trunk_bits" in saved:
            changes["trunk_bits"] = saved["trunk_bits"] or "stored"
            if saved["trunk_bits"]:
                note(f"Using --trunk-bits {saved['trunk_bits']}, as the run that is being resumed did.")
        if self.options.dtype == "auto" and saved.get("dtype", "float32") != "float32":
            changes["dtype"] = saved["dtype"]
            note(f"Using --dtype {saved['dtype']}, as the run that is being resumed did.")
        return self.with_options(**changes)

    def load(self, is_server: bool = False) -> tuple["Model", "Tokenizer"]:
        from mlx_kimi.checkpoint.hub import ask_at_terminal
        from mlx_kimi.loading.load import load_model

        if self.name == DEMO and not launched_rank():
            note(f"This is the demo, a toy that knows a thousand words. `{command_line('models')}` lists real models.")
        confirm = (lambda question: True) if self.may_download else ask_at_terminal
        with progress_bar("Loading the model") as progress:
            return load_model(self.name, self.options, confirm, progress, is_server)


class ModelCommand(Command):
    """A command that has `model_flags`. Under `mlx.launch` only rank 0 runs it, and the other ranks serve experts."""

    def run(self, ctx: click.Context) -> Any:
        from mlx_kimi.cli.ranks import join_ranks

        explain_mlx_lm_flags(ctx)
        join_ranks(ctx.params, lambda: ModelChoice.take(dict(ctx.params)).load())
        return super().run(ctx)
