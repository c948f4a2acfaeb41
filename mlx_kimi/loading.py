"""`load`: the one place where the parts are put together."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import mlx.core as mx

from mlx_kimi import assembly, checkpoint, kernels, memory, text
from mlx_kimi.checkpoint import Checkpoint, hub
from mlx_kimi.errors import CheckpointError, DoesNotFitError, InputError
from mlx_kimi.experts import ExpertCache, ExpertStore
from mlx_kimi.kernels.check import self_check
from mlx_kimi.kernels.tuning import choose_design
from mlx_kimi.memplan import Machine, Options, Plan, make_plan
from mlx_kimi.memplan.budget import refusal
from mlx_kimi.memplan.plan import BUFFER_CACHE
from mlx_kimi.runner import Model, Progress
from mlx_kimi.units import format_size

DTYPES = {"auto": mx.float32, "float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}


def load(
    model: str | os.PathLike[str],
    budget: str | int | None = None,
    context: str | int | None = None,
    expert_cache: str | int | None = None,
    trunk_bits: str | int = "auto",
    dtype: str = "auto",
    backend: str = "auto",
    io: str = "auto",
    verify: bool = False,
    *,
    confirm: hub.Confirm = hub.ask_at_terminal,
    progress: Progress | None = None,
) -> tuple[Model, text.Tokenizer]:
    """Loads a model's trunk, and leaves its experts on disk.

    Args:
        model: A safetensors checkpoint's folder, a WASTE container, or a Hub id.
        budget: The ceiling for the whole process, such as "46GiB". None: what is safe on this machine.
        context: Tokens of prompt and reply. None: at least 4096, and more while the expert cache loses little.
        expert_cache: A size, "min", or None for what the budget leaves.
        trunk_bits: "stored", 8, 6, 5 or 4. "auto" keeps the stored form if it fits well.
        dtype: Of the activations: "float32", "bfloat16" or "float16". "auto" is float32.
        backend: "metal", "cpu" (C) or "ops" (plain MLX). "auto" is the fastest here.
        io: How experts are read: "direct" (uncached) or "mmap". "auto" maps only where that is safe and faster.
        verify: Whether to check each expert's checksum as it is read.
        confirm: Asked before a download of more than 20 GB.
        progress: Called with the trunk's bytes read so far, and their total.
    """
    options, chosen = Options.parse(budget, context, expert_cache, trunk_bits), kernels.select(backend)
    activations = parse_dtype(dtype)
    source = _open(model, confirm)
    blueprint = assembly.blueprint(source, chosen, activations)
    store = ExpertStore(blueprint.banks, io, verify)
    if verify and not source.has_checksums:
        warnings.warn(f"{source.folder} stores no checksums, so verify has nothing to check.", stacklevel=2)
    tokenizer = text.open_tokenizer(source.folder, source.config, blueprint.vocab_size)

    memory.trim()
    plan = make_plan(blueprint.demands(), Machine.probe(chosen.backend), options)
    _enforce(plan)
    forms = list({bank.form for bank in store.banks.values()})
    if forms:
        choose_design(chosen, forms[0], plan.demands.top_k)
    self_check(chosen, blueprint.matrix_encodings(plan.trunk_bits), forms)
    cache = ExpertCache(store, plan.slots)
    try:
        network = blueprint.fill(plan.trunk_bits, cache, progress or (lambda done, total: None))
    except BaseException:
        cache.close()
        raise
    memory.trim()
    return Model(network, cache, chosen, plan, blueprint.vocab_size), tokenizer


def load_tokenizer(model: str | os.PathLike[str]) -> text.Tokenizer:
    """A model's tokenizer and chat format. Needs no weights."""
    folder = checkpoint.local_folder(model)
    if folder is None:
        folder = hub.cached(str(model), hub.TEXT_FILES) or hub.download(str(model), hub.TEXT_FILES, hub.ask_at_terminal)
    return text.open_tokenizer(folder, checkpoint.read_config(folder))


def parse_dtype(dtype: object) -> mx.Dtype:
    name = str(dtype).removeprefix("mlx.core.")
    if name not in DTYPES:
        raise InputError(f"dtype {dtype!r} is unknown. Choose from {', '.join(DTYPES)}.")
    return DTYPES[name]


def _open(model: str | os.PathLike[str], confirm: hub.Confirm) -> Checkpoint:
    """A Hub model that is whole in the cache is used without asking the Hub."""
    folder: Path | None = checkpoint.local_folder(model)
    if folder is not None:
        return checkpoint.open_folder(folder)
    if folder := hub.cached(str(model), hub.MODEL_FILES):
        with contextlib.suppress(CheckpointError):  # an unfinished download
            return checkpoint.open_folder(folder)
    return checkpoint.open_folder(hub.download(str(model), hub.MODEL_FILES, confirm))


def _enforce(plan: Plan) -> None:
    if not plan.fits:
        raise DoesNotFitError(refusal(plan))
    if plan.budget_bytes > plan.machine.safe_budget:
        warnings.warn(
            f"The budget of {format_size(plan.budget_bytes)} is above the {format_size(plan.machine.safe_budget)} "
            "that is safe here. If the system starts paging, the model will be many times slower.",
            stacklevel=3,
        )
    mx.set_cache_limit(BUFFER_CACHE[plan.machine.backend])
    if sys.platform == "darwin":  # memory that is not wired is paged out between tokens
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
