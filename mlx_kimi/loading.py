"""`load`: the one place where the parts are put together."""

import functools
import os
import sys
import warnings
import weakref
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlx_kimi import assembly, checkpoint, ipython, kernels, memory, text
from mlx_kimi.assembly.vision import load_tower
from mlx_kimi.awake import awake
from mlx_kimi.checkpoint import hashes, hub, narrowed
from mlx_kimi.errors import DoesNotFitError
from mlx_kimi.experts import ExpertCache, ExpertStore
from mlx_kimi.kernels.check import self_check
from mlx_kimi.kernels.tuning import tune
from mlx_kimi.memplan import Machine, Options, Plan, claims
from mlx_kimi.memplan.budget import refusal
from mlx_kimi.memplan.options import parse_dtype
from mlx_kimi.quants import Dense
from mlx_kimi.runner import Model, Origin, Progress
from mlx_kimi.units import MB, format_size

_SMALL = 200 * MB  # a model of which two copies do no harm
_LOADED = weakref.WeakValueDictionary[Path, Model]()  # the newest from each folder


@awake()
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
    kv_bits: str | int | None = None,
    vision: bool = False,
    mmproj: str | os.PathLike[str] | None = None,
    confirm: hub.Confirm = hub.ask_at_terminal,
    progress: Progress | None = None,
) -> tuple[Model, text.Tokenizer]:
    """Loads a model's trunk, and leaves its experts on disk.

    Args:
        model: A safetensors checkpoint's folder, a container, a GGUF's folder or any of its files, a Hub id, or "demo".
        budget: The ceiling for the whole process, such as "46GiB". None: what is safe on this machine.
        context: Tokens of prompt and reply. None: at least 4096, and more while the expert cache loses little.
        expert_cache: A size, "min", or None for what the budget leaves.
        trunk_bits: "stored", 8, 6, 5 or 4. "auto" keeps the stored form if it fits well.
        dtype: Of the activations: "float32", "bfloat16" or "float16". "auto" is float32, but lets
            GGUF experts on a CPU round their inputs to 16 bits.
        backend: "metal", "cpu" (C) or "ops" (plain MLX). "auto" is the fastest here.
        io: How experts are read: "direct" (uncached) or "mmap". "auto" maps only where that is safe and faster.
        verify: Whether to check each expert's checksum as it is read.
        kv_bits: 8, 16 or 32, for the latent cache of a Kimi model. None: that of `dtype`.
        vision: Leaves room for the vision tower now. Otherwise the first image may take it from the expert cache.
        mmproj: A GGUF's projector. None: one that fits, beside the model or one folder up.
        confirm: Asked before a download of more than 20 GB.
        progress: Called with the trunk's bytes read so far, and their total.
    """
    options, activations = Options.parse(budget, context, expert_cache, trunk_bits, kv_bits), parse_dtype(dtype)
    options = replace(options, vision=vision)
    chosen = kernels.select(backend, exact=activations == mx.float32 and dtype != "auto")
    source = checkpoint.open_or_download(model, confirm, mmproj)
    blueprint = assembly.blueprint(source, chosen, activations, options.kv_bits)
    for bank in blueprint.banks.values():
        bank.probe()
    store, demands = ExpertStore(blueprint.banks, io, verify), blueprint.demands()
    if vision:
        demands.require_tower()
    if verify and not source.has_checksums:
        warnings.warn(f"{source.folder} stores no checksums, so verify has nothing to check.", stacklevel=2)
    tokenizer = text.open_tokenizer(source.origin, source.config, demands.vocab_size)

    _close_earlier_copy(source.origin)
    memory.trim()
    with ExitStack() as undo:
        with claims.alone():
            plan = Plan.make(demands, Machine.probe(chosen.backend), options)
            _enforce(plan)
            claim = claims.Holder(str(model), plan.peak_bytes - plan.machine.held)
            undo.callback(claim.release)
        tune(chosen, demands.main_matrix(plan.trunk_bits), demands.form, demands.top_k)
        self_check(
            chosen, blueprint.matrix_encodings(plan.trunk_bits), list({bank.form for bank in store.banks.values()})
        )
        cache = ExpertCache(store, demands.slot_sizes[: plan.slots].tolist())
        undo.callback(cache.close)
        if plan.trunk_bits and blueprint.narrowing(plan.trunk_bits):
            saved = narrowed.with_saved(source, plan.trunk_bits, trunk_bits != "auto")
            blueprint = (
                blueprint if saved is source else assembly.blueprint(saved, chosen, activations, options.kv_bits)
            )
        network = blueprint.fill(plan.trunk_bits, cache, progress or (lambda done, total: None))
        undo.pop_all()
    memory.trim()
    settings = {"trunk_bits": plan.trunk_bits, "dtype": Dense(activations).name, "kv_bits": options.kv_bits}
    identity = functools.cache(lambda: {"model": hashes.of_model(source), **settings})
    origin = Origin(str(model), identity, functools.partial(load_tower, source, chosen, plan.trunk_bits))
    loaded = _LOADED[source.origin.resolve()] = Model(network, cache, chosen, plan, claim, origin)
    return loaded, tokenizer


def load_tokenizer(model: str | os.PathLike[str]) -> text.Tokenizer:
    """A model's tokenizer and chat format. Needs no weights."""
    folder = checkpoint.local_path(model)
    if folder is None:
        folder = hub.cached(str(model), hub.TEXT_FILES) or hub.download(str(model), hub.TEXT_FILES, hub.ask_at_terminal)
    folder = checkpoint.text_path(folder)
    return text.open_tokenizer(folder, checkpoint.read_config(folder))


def _close_earlier_copy(folder: Path) -> None:
    """In a notebook, where running a cell again loads the new model while the old one still has its name."""
    earlier = _LOADED.get(folder.resolve())
    if earlier is None or "network" not in earlier or ipython.cell_number() is None:
        return
    if earlier.plan.trunk_bytes + earlier.plan.expert_cache_bytes > _SMALL:
        earlier.close()
        print(f"Closed the copy of {earlier.name} that was loaded before, to free its memory.", file=sys.stderr)


def _enforce(plan: Plan) -> None:
    if not plan.fits:
        raise DoesNotFitError(refusal(plan))
    if plan.budget_bytes > plan.machine.safe_budget:
        warnings.warn(
            f"The budget of {format_size(plan.budget_bytes)} is above the {format_size(plan.machine.safe_budget)} "
            f"that is safe here.{plan.machine.holders()} Paging would make the model many times slower.",
            stacklevel=3,
        )
    mx.set_cache_limit(plan.buffer_cache_bytes)
    if sys.platform == "darwin":  # memory that is not wired is paged out between tokens
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
