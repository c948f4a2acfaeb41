"""`load`: the one place where the parts are put together."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlx_kimi import checkpoint, kernels, text
from mlx_kimi.checkpoint import copies, hashes, hub, quantized_trunk
from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.engine.runner import Model, Origin
from mlx_kimi.engine.speculative import draft_models as drafting
from mlx_kimi.errors import DoesNotFitError, InputError
from mlx_kimi.experts import ExpertCache, ExpertStore
from mlx_kimi.experts.pool import SEGMENTS
from mlx_kimi.experts.readers import Readers
from mlx_kimi.kernels.cases import model_cases
from mlx_kimi.kernels.check import self_check
from mlx_kimi.kernels.tuning import Designs, fastest_designs
from mlx_kimi.loading import registry
from mlx_kimi.loading.vision import load_tower
from mlx_kimi.memplan import Machine, Options, Plan, claims
from mlx_kimi.memplan.budget import divide, divide_for_helper, refusal
from mlx_kimi.memplan.options import parse_dtype
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.quants import Dense
from mlx_kimi.ranks import start
from mlx_kimi.ranks.link import join
from mlx_kimi.utils import ipython, macos, memory
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import MB, Progress, format_size

Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
_SMALL = 200 * MB  # a model of which two copies do no harm
_LOADED = weakref.WeakValueDictionary[Path, Model]()  # the newest from each folder


@awake()
@macos.explaining_gpu_errors()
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
    mirror: Folders = (),
    draft: str | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    batch: int = 1,
    confirm: hub.Confirm = hub.ask_at_terminal,
    progress: Progress | None = None,
) -> tuple[Model, text.Tokenizer]:
    """Loads a model's trunk, and leaves its experts on disk.

    Under `mlx.launch` it returns on rank 0 alone. The others serve their experts until that closes, and then exit.

    Args:
        model: A safetensors checkpoint's folder, a container, a GGUF's folder or any of its files, a Hub id, or "demo".
        budget: The ceiling for the whole process, such as "46GiB". None: what is safe on this machine.
        context: Tokens of prompt and reply. None: at least 4096, and more while the expert cache loses little.
        expert_cache: A size, "min", or None for what the budget leaves.
        trunk_bits: "stored", 8, 6, 5 or 4. "auto" keeps the stored form if it fits well.
        dtype: Of the activations: "float32", "bfloat16" or "float16". "auto" is float32, but lets
            a product round its operands to 16 bits where that is faster.
        backend: "metal", "cpu" (C) or "ops" (plain MLX). "auto" is the fastest here.
        io: How experts are read: "direct" (uncached) or "mmap". "auto" maps only where that is safe and faster.
        verify: Whether to check each expert's checksum as it is read.
        kv_bits: 8, 16 or 32, for the latent cache of a Kimi model. None: that of `dtype`.
        vision: Leaves room for the vision tower now. Otherwise the first image may take it from the expert cache.
        mmproj: A GGUF's projector. None: one that fits, beside the model or one folder up.
        mirror: Folders with full or partial copies of the experts, on other drives.
        draft: "ngram" or "off": how replies are drafted, unless one says otherwise.
        draft_model: Instead, the folder or Hub id of a small model that mlx-lm runs.
        batch: Leaves room for so many replies of `batch_generate`, each with a full context.
        confirm: Asked before a download of more than 20 GB.
        progress: Called with the trunk's bytes read so far, and their total.
    """
    options = Options.parse(budget, context, expert_cache, trunk_bits, kv_bits, vision, draft, draft_model, batch)
    activations, folders = parse_dtype(dtype), _folders(mirror)
    chosen = kernels.select(backend, exact=activations == mx.float32 and dtype != "auto")
    settings = {"dtype": Dense(activations).name, "kv_bits": options.kv_bits}
    with ExitStack() as undo:
        if link := join():
            undo.callback(link.close)
        source = checkpoint.open_or_download(model, confirm, mmproj)
        blueprint = registry.blueprint(source, chosen, activations, options.kv_bits)
        share = start.take_share(link, source)
        footprint, store = blueprint.footprint().among(share.ranks), ExpertStore(blueprint.banks, io, verify)
        if verify and not source.has_checksums:
            warnings.warn(f"{source.folder} stores no checksums, so verify has nothing to check.", stacklevel=4)
        readers = Readers(source.folder, store, {folder: copies.open_mirror(source, folder) for folder in folders})
        undo.callback(readers.close)
        options = replace(options, mirrors=len(folders))

        if link and link.rank:
            pass_rows, designs = start.follow(link)
            sizes = partial(divide_for_helper, footprint, options=options, pass_rows=pass_rows)
            cache = _expert_cache(_claim(str(model), chosen, sizes, undo)[0], designs, blueprint, readers, share, undo)
            start.help_until_the_end(link, cache, blueprint.attach(cache))

        if vision:
            footprint.require_tower()
        tokenizer = text.open_tokenizer(source.origin, source.config, footprint.vocab_size)
        small = None if draft_model is None else drafting.DraftModel.open(draft_model, confirm)
        options = replace(options, draft_model_bytes=small.size if small else 0)
        _close_earlier_copy(source.origin)
        plan, claim = _claim(str(model), chosen, partial(divide, footprint, options=options), undo)
        designs = fastest_designs(chosen, footprint.layout, footprint.top_k, plan.expert_cache_bytes)
        cache = _expert_cache(plan, designs, blueprint, readers, share, undo)
        cache.helpers = link and start.lead(link, plan.pass_rows, designs)

        if plan.trunk_bits and blueprint.requantized(plan.trunk_bits):
            saved = quantized_trunk.with_saved(source, plan.trunk_bits, trunk_bits != "auto")
            if saved is not source:
                blueprint = registry.blueprint(saved, chosen, activations, options.kv_bits)
        network = blueprint.fill(plan.trunk_bits, cache, progress or (lambda done, total: None))
        origin = Origin(
            str(model),
            lambda: {"model": hashes.of_model(source), "trunk_bits": plan.trunk_bits, **settings},
            partial(load_tower, source, chosen, plan.trunk_bits),
            blueprint.require_finite,
        )
        loaded = _LOADED[source.origin.resolve()] = Model(network, cache, chosen, plan, claim, origin)
        loaded.draft = small.filled(chosen) if small else draft
        memory.trim()
        undo.pop_all()
    return loaded, tokenizer


def _folders(given: Folders) -> list[Path]:
    folders = [given] if isinstance(given, str | os.PathLike) else [] if given is None else given
    if not isinstance(folders, list | tuple) or not all(isinstance(own, str | os.PathLike) and own for own in folders):
        raise InputError(f"mirror must be a folder or a list of them, not {given!r}.")
    return list(dict.fromkeys(expanded(folder).absolute() for folder in folders))


def _claim(
    name: str, chosen: kernels.Kernels, sizes: Callable[[Machine], Sizes], undo: ExitStack
) -> tuple[Plan, claims.Holder]:
    """Plans for this machine as it is now, and tells other loads."""
    memory.trim()
    with claims.alone():
        plan = Plan(**vars(sizes(Machine.probe(chosen.backend))))
        _enforce(plan)
        claim = claims.Holder(name, plan.peak_bytes - plan.machine.held)
        undo.callback(claim.release)
    return plan, claim


def _expert_cache(
    plan: Plan, designs: Designs, blueprint: registry.Blueprint, readers: Readers, share: Share, undo: ExitStack
) -> ExpertCache:
    """The kernels are tried first, while its memory is free for their samples."""
    designs.apply(blueprint.kernels)
    use = replace(
        blueprint.kernel_use(plan.trunk_bits),
        unpacks_experts=designs.prefill == "unpack",
        segment_bytes=plan.expert_cache_bytes // SEGMENTS,
    )
    self_check(blueprint.kernels, model_cases(use))
    cache = ExpertCache(readers, plan.footprint.slot_sizes[: plan.slots].tolist(), share)
    undo.callback(cache.close)
    return cache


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
    memory.limit_buffer_cache(plan.buffer_cache_bytes)
    macos.wire_memory()
