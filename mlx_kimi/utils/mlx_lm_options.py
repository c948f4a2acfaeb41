"""mlx-lm's options that mlx_kimi does not have, each with the reason and what to use. They have the same names in
Python and as flags. `docs/mlx-lm.md` lists them."""

import warnings

from mlx_kimi.errors import InputError

_USE_A_SAMPLER = "in Python, give sampler=mlx_lm.sample_utils.make_sampler(...)."
_NO_GROUPS = "kv_bits alone decides how the KV cache is stored."
_PLANNED_BY_BUDGET = "the plan sizes the prefix cache from the budget."
# Ignoring one of these would give another reply than was asked for.
REFUSED = {
    "adapter_path": "adapters are not loaded. Merge it into the model with mlx_lm.fuse.",
    "chat_template": "put the template in the model's folder, as chat_template.jinja.",
    "input_embeddings": "give token ids, and images as images.",
    "kv_bits": "give it to load, which plans the memory.",
    "max_kv_size": "the KV cache never drops tokens. To limit its memory, load with a smaller context.",
    "min_tokens_to_keep": _USE_A_SAMPLER,
    "model_config": "edit the model's config.json.",
    "return_logprobs": "use stream_batch with logprobs=True.",
    "revision": "fetch it with `mlx_kimi download --revision`, and give that folder.",
    "xtc_probability": _USE_A_SAMPLER,
}
# These affect only speed or memory, or ask for what is done anyway.
IGNORED = {
    "kv_group_size": _NO_GROUPS,
    "lazy": "experts are always read as they are needed, and the rest at once.",
    "log_level": "each request is logged, and --log-prompts adds its text.",
    "pipeline": "under mlx.launch, the Macs always share the experts.",
    "prefill_step_size": "the plan chooses it from the budget, to read each expert as few times as it can.",
    "prompt_cache_bytes": _PLANNED_BY_BUDGET,
    "prompt_concurrency": "prompts join the one batch, whose size is --batch.",
    "quantize_activations": "dtype sets the type of the activations.",
    "quantized_kv_start": _NO_GROUPS,
    "stream": "the model runs on MLX's default stream.",
    "trust_remote_code": "no code from a model's folder is needed or run.",
    "use_default_chat_template": "the model's own chat template is always used.",
    "xtc_threshold": "it belongs to xtc_probability.",
}


def explain(name: str, value: object, spelling: str | None = None) -> None:
    """Raises or warns about one of those options, unless its value asks for nothing."""
    if value is None or (isinstance(value, int | float | dict) and not value):
        return
    if name in IGNORED:
        warnings.warn(f"{spelling or name} has no effect: {IGNORED[name]}", stacklevel=3)
    elif (name, value) != ("min_tokens_to_keep", 1):  # which is always so
        raise InputError(f"{spelling or name} is not supported: {REFUSED[name]}", option=name)
