"""The public functions `load` and `plan`. Each gathers its arguments into `LoadOptions` and passes them on."""

from collections.abc import Sequence

from mlx_kimi.checkpoint import hub
from mlx_kimi.engine.model import Model
from mlx_kimi.loading.load import load_model
from mlx_kimi.loading.mlx_lm_arguments import taking_mlx_lm_arguments
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.loading.planning import make_plan
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.text import Tokenizer
from mlx_kimi.utils.units import Progress


@taking_mlx_lm_arguments
def load(
    model: PathLike,
    budget: str | int | None = None,
    context: str | int | None = None,
    expert_cache: str | int | None = None,
    trunk_bits: str | int = "auto",
    dtype: str = "auto",
    backend: str = "auto",
    io: str = "auto",
    verify: bool = False,
    *,
    kv_bits: str | int | None = None,
    vision: bool = False,
    mmproj: PathLike | None = None,
    mirror: PathLike | Sequence[PathLike] | None = (),
    draft: str | None = None,
    draft_model: PathLike | None = None,
    batch: int | str = 1,
    experts_per_token: int | None = None,
    prefer_cached: float | None = None,
    confirm: hub.Confirm = hub.ask_at_terminal,
    progress: Progress | None = None,
) -> tuple[Model, Tokenizer]:
    """Loads a model and its tokenizer. The routed experts stay on disk, and the rest, the trunk, goes into memory.

    Under `mlx.launch` it returns only on rank 0. The other ranks serve their experts until rank 0 closes the model.
    It also takes the keyword arguments of `mlx_lm.load`, and each works or says what to use.

    Args:
        model: A safetensors checkpoint's folder, a container, a GGUF's folder or any of its files, a name from
            `models`, a Hub id, "owner/name:BUILD" for one of a repository's GGUF builds, or "demo".
        budget: The most memory that the whole process may use, such as "46GiB". None means what is safe here.
        context: The most tokens of prompt and reply. None means 32k or more, or as few as 4096 if memory is short.
        expert_cache: The memory for cached experts: a size, "min", or None for all that the budget leaves. A size
            that does not fit is reduced, with a warning.
        trunk_bits: Quantizes the trunk to 8, 6, 5 or 4 bits as it loads. "stored" never does, and "auto" does only if
            the trunk does not fit well as it is stored.
        dtype: The type of the activations: "float32", "bfloat16" or "float16". "auto" is float32, but lets a matrix
            product round its operands to 16 bits where that is faster.
        backend: "metal", "cpu" (C kernels) or "ops" (plain MLX). "auto" is the fastest that this machine has.
        io: How experts are read: "direct" (past the file cache) or "mmap". "auto" maps only if that is safe and faster.
        verify: Whether to check each expert's checksum as it is read.
        kv_bits: 8, 16 or 32 bits for each value in a Kimi model's KV cache. None means as many as `dtype` has.
        vision: Reserves memory for the vision encoder now. Otherwise the first image may shrink the expert cache.
        mmproj: A GGUF's vision file. None looks for one that fits, beside the model and one folder up.
        mirror: Folders on other drives with full or partial copies of the experts, to read from at the same time.
        draft: "ngram" turns speculative decoding on, for every request that does not say otherwise.
        draft_model: Turns it on with a small model that mlx-lm runs, given by its folder or Hub id.
        batch: Reserves memory for this many replies of `batch_generate` at once, each with a full context.
            "auto" reserves what costs the expert cache little, for up to eight replies that share it.
        experts_per_token: Uses only this many of each token's best experts in a layer, which loses accuracy.
        prefer_cached: From 0 to 1. While decoding, a cached expert replaces one on disk if its router score is within
            this share of that one's, which loses accuracy. `evaluate` measures both, and a request can set either.
        confirm: Called with a question before a download of more than 20 GB. It returns whether to go on.
        progress: Called with the trunk's bytes read so far, and their total.
    """
    return load_model(model, LoadOptions.pick(locals()), confirm, progress)


def plan(
    model: PathLike,
    *,
    ram: str | int | None = None,
    mac: str | None = None,
    disk_speed: str | float | Sequence[str | float] | None = None,
    machines: int = 1,
    experts: str | None = None,
    trunk_bits: str | int = "auto",
    context: str | int | None = None,
    kv_bits: str | int | None = None,
    budget: str | int | None = None,
    expert_cache: str | int | None = None,
    vision: bool = False,
    mmproj: PathLike | None = None,
    dtype: str = "auto",
    draft: str | None = None,
    draft_model: PathLike | None = None,
    batch: int | str = 1,
    experts_per_token: int | None = None,
    prefer_cached: float | None = None,
    trace: PathLike | None = None,
    prompt_tokens: str | int | None = None,
) -> Plan:
    """Works out a model's memory and forecasts its speed, on this machine or on a Mac, without loading it.

    The options that `load` has mean the same here.

    Args:
        model: A name from `models`, such as "kimi-k3"; a path; or a Hub id, of which only the headers are fetched.
        ram: Plans for an idle Mac with this much memory. "64GB" is read as Apple means it, which is 64 GiB.
        mac: Plans for an idle Mac with this chip, such as "M4 Max". With `ram` alone, the chip is an M5 Pro.
        disk_speed: The read speed of the model's drive, in GB/s or with a unit. None measures it, or takes what is
            usual for that Mac. In a list, each speed after the first is that of a drive with a full mirror.
        machines: The number of such machines that share the experts. The plan's sizes are those of the first.
        experts: Plans as if the experts were converted to "mxfp4", "vq3r", "vq4p", "vq2r", "q2_k", "affine4" and so on.
        trace: A file of routing decisions from `generate --trace`, to forecast the cache's hit rate from.
        prompt_tokens: Forecasts the wait for a prompt of this length. Without `context`, the plan's grows to hold it.
    """
    options = LoadOptions.pick(locals())
    return make_plan(
        model,
        options,
        ram=ram,
        mac=mac,
        disk_speed=disk_speed,
        machines=machines,
        experts=experts,
        trace=trace,
        prompt_tokens=prompt_tokens,
    )
