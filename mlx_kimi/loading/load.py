"""Loading a model: the one place where the checkpoint, the plan, the expert cache and the network are put together."""

import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_kimi import checkpoint, kernels, text
from mlx_kimi.checkpoint import Checkpoint, copies, hashes, hub, quantized_trunk
from mlx_kimi.checkpoint.hub import outline
from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.checkpoint.watch import FileWatch
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.runner import Weights
from mlx_kimi.engine.speculative.draft_models import DraftModel
from mlx_kimi.errors import DoesNotFitError
from mlx_kimi.experts import ExpertCache, ExpertStore
from mlx_kimi.experts.pool import SEGMENTS
from mlx_kimi.experts.readers import Readers
from mlx_kimi.kernels.cases import model_cases
from mlx_kimi.kernels.check import self_check
from mlx_kimi.kernels.tuning import Designs, fastest_designs
from mlx_kimi.loading import catalogue, registry
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.loading.fetching import open_model
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.loading.vision import load_vision_encoder
from mlx_kimi.memplan import claims
from mlx_kimi.memplan.budget import divide, divide_for_helper, reduced_cache_notice, refusal
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.ranks import start
from mlx_kimi.ranks.link import join
from mlx_kimi.utils import ipython, macos, memory
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.mlx_limits import Limits
from mlx_kimi.utils.units import MB, Progress, format_size

HARMLESS_COPY_BYTES = 200 * MB  # a notebook may keep two copies of a model that is no larger
_newest_by_path = weakref.WeakValueDictionary[Path, Model]()


@awake()
@ipython.brief_interrupt()
@macos.explaining_gpu_errors()
def load_model(
    model: PathLike,
    options: LoadOptions,
    confirm: hub.Confirm = hub.ask_at_terminal,
    progress: Progress | None = None,
    is_server: bool = False,
) -> tuple[Model, text.Tokenizer]:
    """Does the work of `load`. If any stage fails, all that the earlier stages took is given back."""
    name = str(model)
    chosen_kernels = kernels.select(options.backend, exact=options.dtype == "float32")
    make_blueprint = partial(
        registry.blueprint, kernels=chosen_kernels, dtype=getattr(mx, options.activation_dtype), kv_bits=options.kv_bits
    )
    with ExitStack() as undo:
        # Open the files. So far only their headers are read.
        if link := join():
            undo.callback(link.close)
        source = open_model(model, options, confirm)
        blueprint = make_blueprint(source)
        share = start.take_share(link, source)
        footprint = blueprint.footprint().among(share.ranks)
        footprint.require_routing(options)
        readers = _start_readers(source, blueprint, options)
        undo.callback(readers.close)
        wanted = replace(options.for_planner(), is_server=is_server)

        # Under mlx.launch, every rank but the first only serves its experts, and never returns from here.
        if link and link.rank:
            block_rows, pass_rows, designs = start.follow(link)
            divide_memory = partial(
                divide_for_helper, footprint, options=wanted, block_rows=block_rows, pass_rows=pass_rows
            )
            plan, _ = _claim_memory(name, chosen_kernels.backend, divide_memory, undo)
            expert_cache = _make_expert_cache(plan, designs, blueprint, readers, share, undo)
            layers = blueprint.fill_experts(expert_cache)
            start.serve_until_rank_zero_ends(link, expert_cache, layers, plan.pass_rows, plan.slots_during)

        # Plan the memory, and allocate the expert cache.
        if options.vision:
            footprint.require_vision()
        tokenizer = text.open_tokenizer(source.origin, source.config, footprint.vocab_size)
        draft_model = None if options.draft_model is None else DraftModel.open(options.draft_model, confirm)
        wanted = replace(wanted, draft_model_bytes=draft_model.nbytes if draft_model else 0)
        divide_memory = partial(divide, footprint, options=wanted)
        _close_earlier_copy(source.origin, divide_memory)
        plan, claim = _claim_memory(name, chosen_kernels.backend, divide_memory, undo)
        if plan.trunk_bits and blueprint.requantized(plan.trunk_bits):
            blueprint, plan = _prepare_quantized_trunk(blueprint, plan, make_blueprint)
        designs = fastest_designs(chosen_kernels, footprint.layout, footprint.top_k, plan.expert_cache_bytes)
        expert_cache = _make_expert_cache(plan, designs, blueprint, readers, share, undo)
        if link:
            expert_cache.helpers, pass_rows = start.lead(link, plan.block_rows, plan.pass_rows, designs)
            plan = replace(plan, pass_rows=pass_rows)

        # Read the trunk.
        network = blueprint.fill(plan.trunk_bits, expert_cache, progress or (lambda done, total: None))
        if draft_model:
            draft_model.read_weights(chosen_kernels)
        watch = readers.store.watch
        watch.require_unchanged()

        load_vision = partial(_read_later, watch, load_vision_encoder, source, chosen_kernels, plan.trunk_bits)
        loaded = Model(
            name,
            Weights(network, load_vision, blueprint.require_finite),
            expert_cache,
            chosen_kernels,
            plan,
            claim,
            identity=cache(partial(_read_later, watch, _identity, source, plan.trunk_bits, options)),
            default_drafter=draft_model or options.draft,
        )
        _newest_by_path[source.origin.resolve()] = loaded
        memory.trim()
        undo.pop_all()
    return loaded, tokenizer


def load_tokenizer(model: PathLike) -> text.Tokenizer:
    """Returns a model's tokenizer, with its chat template. It needs none of the weights."""
    model = catalogue.resolved(model)
    folder = checkpoint.local_path(model)
    if folder is None and not hub.is_id(str(model)):  # A GGUF's tokenizer is in its header.
        with outline.fetched(str(model)) as path:
            return text.open_tokenizer(path, checkpoint.read_config(path))
    if folder is None:
        repo = str(model)
        folder = hub.cached(repo, hub.TEXT_FILES) or hub.download_to_cache(repo, hub.TEXT_FILES, hub.ask_at_terminal)
    folder = checkpoint.text_path(folder)
    return text.open_tokenizer(folder, checkpoint.read_config(folder))


def _start_readers(source: Checkpoint, blueprint: Blueprint, options: LoadOptions) -> Readers:
    """Starts the threads that read experts, from the model's drive and from each mirror."""
    if options.verify and not source.has_checksums:
        warnings.warn(f"{source.folder} stores no checksums, so verify has nothing to check.", stacklevel=2)
    mirrors = {folder: copies.open_mirror(source, folder) for folder in options.mirror}
    store = ExpertStore(blueprint.banks, options.io, options.verify, FileWatch(source.files()))
    return Readers(source.folder, store, mirrors)


def _claim_memory(
    name: str, backend: str, divide_memory: Callable[[Machine], Sizes], undo: ExitStack
) -> tuple[Plan, ExitStack]:
    """Makes a plan for this machine as it is now, and records its memory so that other loads do not count on it.

    Closing the returned stack undoes that.
    """
    memory.trim()
    with claims.alone():
        plan = Plan(**vars(divide_memory(Machine.probe(backend))))
        if not plan.fits:
            raise DoesNotFitError(refusal(plan))
        if plan.budget_bytes > plan.machine.safe_budget:
            warnings.warn(
                f"The budget of {format_size(plan.budget_bytes)} is above the {format_size(plan.machine.safe_budget)} "
                f"that is safe here.{plan.machine.holders()} Paging would make the model many times slower.",
                stacklevel=2,
            )
        if notice := reduced_cache_notice(plan):
            warnings.warn(notice, stacklevel=2)
        claim = undo.enter_context(ExitStack())
        claim.callback(Limits(plan.buffer_cache_bytes).release)
        claim.callback(claims.Holder(name, plan.peak_bytes - plan.machine.held).release)
    return plan, claim


def _prepare_quantized_trunk(
    blueprint: Blueprint, plan: Plan, make_blueprint: Callable[[Checkpoint], Blueprint]
) -> tuple[Blueprint, Plan]:
    """Uses the trunk that `convert --trunk-only` has saved at the planned width, if any, which saves quantizing it."""
    bits = plan.trunk_bits
    assert bits
    source, manifest = quantized_trunk.with_saved(blueprint.checkpoint, bits, plan.options.trunk_bits != "auto")
    if source is not blueprint.checkpoint:
        blueprint = make_blueprint(source)
        saved = replace(plan.footprint, weights=blueprint.footprint().weights)
        if saved.trunk_bytes(bits) > plan.trunk_bytes:  # as one from method 1 is, by its output head
            plan = Plan.make(saved, plan.machine, replace(plan.options, trunk_bits=bits))
            if not plan.fits:
                raise DoesNotFitError(refusal(plan))
    if bits == 4:
        versions = blueprint.kernels.network_arithmetic, quantized_trunk.arithmetic(manifest)
        blueprint.kernels.network_arithmetic = " ".join(filter(None, versions))
    return blueprint, plan


def _make_expert_cache(
    plan: Plan, designs: Designs, blueprint: Blueprint, readers: Readers, share: Share, undo: ExitStack
) -> ExpertCache:
    """Checks the kernels, while the cache's memory is still free for their test data, and then allocates the cache."""
    designs.apply(blueprint.kernels)
    use = replace(
        blueprint.kernel_use(plan.trunk_bits),
        unpacks_experts=designs.prefill == "unpack",
        segment_bytes=plan.expert_cache_bytes // SEGMENTS,
    )
    self_check(blueprint.kernels, model_cases(use))
    expert_cache = ExpertCache(readers, plan.footprint.slot_sizes[: plan.slots].tolist(), share)
    undo.callback(expert_cache.close)
    return expert_cache


def _read_later(watch: FileWatch, read: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that reads the model's files after the load, and raises if they have changed meanwhile."""
    watch.require_unchanged()
    return read(*arguments)


def _identity(source: Checkpoint, trunk_bits: int | None, options: LoadOptions) -> dict[str, Any]:
    """Returns all that saved state depends on. Hashing the model reads its files, so this waits until it is needed."""
    return {
        "model": hashes.of_model(source),
        "trunk_bits": trunk_bits,
        "dtype": options.activation_dtype,
        "kv_bits": options.kv_bits,
    }


def _close_earlier_copy(path: Path, divide_memory: Callable[[Machine], Sizes]) -> None:
    """In a notebook, closes the model that an earlier run of the cell loaded, whose variable still keeps it alive."""
    earlier = _newest_by_path.get(path.resolve())
    if earlier is None or not earlier.runner.is_open or ipython.cell_number() is None:
        return
    if earlier.plan.trunk_bytes + earlier.plan.expert_cache_bytes > HARMLESS_COPY_BYTES:
        sizes = divide_memory(earlier.plan.machine)  # the machine as it was without that copy
        if not sizes.fits:
            raise DoesNotFitError(f"{refusal(sizes)} The copy that was loaded before is still open.")
        earlier.close()
        print(f"Closed the copy of {earlier.name} that was loaded before, to free its memory.", file=sys.stderr)
