"""Lets `load` take the keyword arguments of `mlx_lm.load`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mlx_kimi import checkpoint
from mlx_kimi.errors import InputError
from mlx_kimi.loading import catalogue
from mlx_kimi.utils.mlx_lm_options import explain

Load = TypeVar("Load", bound=Callable[..., Any])


def taking_mlx_lm_arguments(load: Load) -> Load:
    @functools.wraps(load)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        if "path_or_hf_repo" in options:
            options["model"] = options.pop("path_or_hf_repo")
        for name in ("adapter_path", "lazy", "model_config", "revision", "trust_remote_code"):
            explain(name, options.pop(name, None))
        returns_config = options.pop("return_config", False)
        settings = dict(options.pop("tokenizer_config", None) or {})
        settings.pop("trust_remote_code", None)  # mlx-lm needs it for Kimi's tokenizer, which is built in here.
        explain("chat_template", settings.pop("chat_template", None))
        eos_token = settings.pop("eos_token", None)
        if settings:
            raise InputError(f"tokenizer_config cannot set {next(iter(settings))}: edit the model's own file.")

        model, tokenizer = load(*arguments, **options)
        if eos_token is not None:
            tokenizer.add_eos_token(eos_token)
        if returns_config:
            return model, tokenizer, checkpoint.require_local(catalogue.resolved(model.name)).config
        return model, tokenizer

    return cast(Load, wrapped)
