"""`LoadOptions`: every option of `load`, with its validation and its command-line flag.

To add one, declare it here, or in `memplan/options.py` if the planner reads it. Then add it to the signatures in
`entry_points.py`, and use it. If it changes the logits, add it to `_identity` in `load.py`. If it may differ between
Macs, name it in `cli/ranks.py`. This module stays light, since `--help` imports it.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.memplan.options import MemoryOptions, Options, uses_drafts
from mlx_kimi.utils.options import Flag, lower_case, one_of, option
from mlx_kimi.utils.paths import expanded

PathLike = str | os.PathLike[str]


def _dtype(value: Any, name: str) -> object:
    spelled_out = re.sub(r"^(b?)fp?(?=\d)", r"\1float", str(value).lower().removeprefix("mlx.core."))
    return one_of("auto", "float32", "bfloat16", "float16")(spelled_out, name)


def _folders(value: Any, name: str) -> tuple[Path, ...]:
    if value is None:
        return ()
    folders = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(folder, str | os.PathLike) and folder for folder in folders):
        raise InputError(f"{name} must be a folder or a list of them, not {value!r}.")
    return tuple(dict.fromkeys(expanded(folder).absolute() for folder in folders))


@dataclass(frozen=True)
class LoadOptions(MemoryOptions):
    """How to load a model. The docstring of `load` describes each option for Python users."""

    dtype: str = option(
        "auto",
        _dtype,
        Flag(
            "The number type of activations. auto is float32, but lets matrix products use 16 bits where that is "
            "faster.  [default: auto]",
            metavar="auto|float32|bfloat16|float16",
        ),
    )
    mmproj: PathLike | None = option(
        None,
        flag=Flag(
            "The file with the vision weights of a GGUF model.  [default: one beside the model, or one folder up]",
            metavar="FILE",
        ),
    )
    draft: str | None = option(
        None,
        lower_case,
        flag=Flag(
            "Speculative decoding: ngram guesses the next tokens from repeats in the text so far. "
            "It changes the speed, not the reply.  [default: off]",
            metavar="ngram|off",
        ),
    )
    draft_model: PathLike | None = option(
        None,
        flag=Flag("Speculative decoding with a small model, in mlx-lm's format, to guess tokens.", metavar="FOLDER|ID"),
    )
    backend: str = option(  # `kernels.select` validates it, since the choices depend on the machine
        "auto",
        lower_case,
        flag=Flag(
            "Where to compute: metal is a Mac's GPU, cpu is C code on Linux, and ops is plain MLX.  [default: auto]",
            metavar="auto|metal|cpu|ops",
        ),
    )
    io: str = option(
        "auto",
        one_of("auto", "mmap", "direct"),
        Flag(
            "How to read experts from disk: past the system's file cache, or through a memory map.  [default: auto]",
            metavar="auto|direct|mmap",
        ),
    )
    mirror: tuple[Path, ...] = option(
        (),
        _folders,
        Flag(
            "A copy of the experts on another drive, to read from both at once. Repeat it for each copy.",
            metavar="FOLDER",
            multiple=True,
        ),
    )
    verify: bool = option(False, flag=Flag("Check each expert's checksum as it is read.", bool))

    def __post_init__(self) -> None:
        super().__post_init__()
        uses_drafts(self.draft, self.draft_model)

    @property
    def activation_dtype(self) -> str:
        return "float32" if self.dtype == "auto" else self.dtype

    def for_planner(self) -> Options:
        """Returns what the planner needs to know. The caller adds the draft model's size, once that is read."""
        derived = {"drafts": uses_drafts(self.draft, self.draft_model), "mirrors": len(self.mirror)}
        return Options.pick(vars(self) | derived)
