"""The flags of mlx-lm's commands that mlx_kimi does not have. Each is accepted, to say what to use in its place."""

from typing import Any

import click

from mlx_kimi.cli.common import Decorator, flag_name, together
from mlx_kimi.utils.mlx_lm_options import explain

_SWITCHES = ("pipeline", "quantize_activations", "trust_remote_code", "use_default_chat_template")
_NUMBERS = ("min_tokens_to_keep", "xtc_probability", "xtc_threshold")
_IN_EVERY_COMMAND = (
    *_SWITCHES,
    *_NUMBERS,
    *("adapter_path", "kv_group_size", "max_kv_size", "prefill_step_size", "quantized_kv_start"),
)
_GIVEN = "mlx_lm_flags"


def _note_given(context: click.Context, parameter: click.Parameter, value: object) -> None:
    context.meta.setdefault(_GIVEN, []).append((parameter.name, value, parameter.opts[0]))


def mlx_lm_flag(name: str, *other_spellings: str) -> Decorator:
    kind: dict[str, Any] = {"is_flag": True} if name in _SWITCHES else {"type": float if name in _NUMBERS else str}
    spellings = (*other_spellings, flag_name(name))
    return click.option(*spellings, name, **kind, hidden=True, expose_value=False, callback=_note_given)


mlx_lm_flags = together(*map(mlx_lm_flag, _IN_EVERY_COMMAND))


def explain_mlx_lm_flags(context: click.Context) -> None:
    for given in context.meta.get(_GIVEN, ()):
        explain(*given)
