"""Divides a memory budget among the parts of a loaded model.

The trunk (all weights but the routed experts) comes first. The "floor" is the smallest plan that runs that trunk. Of
the memory above the floor, fixed shares may go to a longer context, to longer blocks and to the prefix cache. The
expert cache gets the rest, and a long prompt may borrow most of that. Only the last step looks at the `expert_cache`
option, so the option does not change a model's arithmetic.
"""

from bisect import bisect_right
from dataclasses import replace
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.machine import SAFE_SHARE, Machine
from mlx_kimi.memplan.options import MAX_CONTEXT, MIN_CONTEXT, TRUNK_BITS, Options
from mlx_kimi.memplan.sizes import MAX_PREFIX_ENTRIES, MAX_REQUEST_BYTES, MIN_REQUEST_BYTES, MIN_ROWS, Sizes
from mlx_kimi.utils.units import format_size

AGENT_CONTEXT = 32768  # Coding agents need this much, so the default context reaches it unless that is very costly.
MAX_PASS_ROWS = 131072  # Beyond this, reading the experts again is a tiny part of a pass, and an interrupt loses more.
AUTO_BATCH = 8  # the largest that batch="auto" chooses
SHORT_SEQUENCE = 1024  # It has room for at least this many tokens of each sequence.
IMAGE_TOKENS = 4096  # the size of the image that the `vision` option reserves memory for
TRUNK_SHARE = 2 / 3  # With trunk_bits="auto", a trunk that takes more of the budget than this is quantized.

# The shares of the memory above the floor that may go to something other than the expert cache.
CONTEXT_SHARE = 1 / 20  # to a longer default context
AGENT_CONTEXT_SHARE = 1 / 5  # to a default context of AGENT_CONTEXT
PREFIX_CACHE_SHARE = 1 / 8
REQUEST_SHARE = 1 / 16  # of what would otherwise be the expert cache, as is the next
BATCH_SHARE = 1 / 11
# The share for longer blocks, and their most rows. In a sweep, longer blocks only make a GPU's products a little more
# efficient. Without sweeps a block is a whole forward pass, and each further pass of a prompt reads the experts again.
SWEEP_BLOCKS = 1 / 20, 2048
PASS_BLOCKS = 1 / 6, 16384

LENT_SHARE = 7 / 8  # A sweep may borrow this much of the largest expert cache that fits. Experts stream in the rest.


def divide(footprint: ModelFootprint, machine: Machine, options: Options) -> Sizes:
    """Divides the budget, and returns the size of each part. The result may not fit: check its `fits`."""
    context = options.context or MIN_CONTEXT
    budget = options.budget or machine.safe_budget
    floor = Sizes(
        footprint,
        machine,
        options,
        budget_bytes=budget,
        context=context,
        trunk_bits=None,
        pass_rows=min(MIN_ROWS, context),
        block_rows=min(MIN_ROWS, context),
        slots=footprint.min_slots,
        image_tokens=min(IMAGE_TOKENS, context) if options.vision else 0,
        batch=1 if options.batch == "auto" else options.batch,
        request_bytes=MIN_REQUEST_BYTES if options.is_server else 0,
    )
    floor = _choose_trunk_bits(floor)
    spare = max(0, budget - floor.peak_bytes)
    block_share, max_block_rows = SWEEP_BLOCKS if footprint.costs.per_sweep_row else PASS_BLOCKS

    sizes = floor
    for_context = 0
    if options.context is None:
        # If every expert fits with memory left over, a quarter of that surplus may go to the context too.
        for_experts = (1 - CONTEXT_SHARE - block_share - PREFIX_CACHE_SHARE) * spare
        surplus = max(0, for_experts - footprint.cache_bytes(footprint.max_slots))
        max_context = min(footprint.longest_context or AGENT_CONTEXT, MAX_CONTEXT)
        allowance = max(CONTEXT_SHARE * spare + surplus / 4, _agent_context_allowance(floor, max_context, spare))
        sizes, for_context = _grow(floor, ["context"], max_context, allowance)
    max_rows = min(sizes.context, max_block_rows)
    sizes, for_rows = _grow(sizes, ["block_rows", "pass_rows"], max_rows, block_share * spare)
    for_prefix_cache = min(int(PREFIX_CACHE_SHARE * spare), MAX_PREFIX_ENTRIES * footprint.prefix_entry_bytes)
    sizes = replace(sizes, prefix_entries=for_prefix_cache // footprint.prefix_entry_bytes)
    remaining = spare - for_context - for_rows - for_prefix_cache
    if options.is_server:
        sizes, for_requests = _with_requests(sizes, remaining)
        remaining -= for_requests
    if options.batch == "auto":
        sizes, for_batch = _with_batch(sizes, remaining)
        remaining -= for_batch
    sizes = _with_expert_cache(sizes, remaining)
    return replace(sizes, pass_rows=longest_pass(sizes))


def divide_for_helper(
    footprint: ModelFootprint, machine: Machine, options: Options, block_rows: int, pass_rows: int
) -> Sizes:
    """Divides the budget of a helper: a machine other than the first, which only runs its share of the experts.

    A helper needs room for a block of rows. All its other memory is expert cache, which it lends to a sweep as the
    first machine does. The result's `pass_rows` is less than the given one if even that is not enough.
    """
    budget = options.budget or machine.safe_budget
    floor = Sizes(
        footprint.for_helper(),
        machine,
        Options(options.budget, expert_cache=options.expert_cache, mirrors=options.mirrors),
        budget_bytes=budget,
        context=pass_rows,
        trunk_bits=None,
        pass_rows=block_rows,
        block_rows=block_rows,
        slots=footprint.min_slots,
    )
    sizes = _with_expert_cache(floor, max(0, budget - floor.peak_bytes))
    return replace(sizes, pass_rows=longest_pass(sizes))


def longest_pass(sizes: Sizes) -> int:
    """Returns the most rows that a forward pass can have in this budget. The expert cache's size plays no part."""
    if not sizes.footprint.costs.per_sweep_row:
        return sizes.block_rows
    without_cache = replace(sizes, slots=sizes.footprint.min_slots, pass_rows=sizes.block_rows)
    room = LENT_SHARE * max(0, sizes.budget_bytes - without_cache.peak_bytes)
    limit = max(sizes.block_rows, min(sizes.context, MAX_PASS_ROWS))
    lengths = [*range(sizes.block_rows, limit, MIN_ROWS), limit]
    return lengths[bisect_right(lengths, room, key=without_cache.sweep_bytes) - 1]


def _agent_context_allowance(floor: Sizes, max_context: int, spare: int) -> float:
    """Returns what AGENT_CONTEXT costs, if that is within its share of the `spare` bytes.

    With fewer spare bytes the allowance falls to nothing over a short range. If it fell at once, a larger budget could
    give a smaller expert cache.
    """
    cost = replace(floor, context=min(max_context, AGENT_CONTEXT)).peak_bytes - floor.peak_bytes
    return cost - 0.7 * max(0, cost / AGENT_CONTEXT_SHARE - spare)


def _with_requests(sizes: Sizes, remaining_bytes: int) -> tuple[Sizes, int]:
    """Gives a server's requests a little of the expert cache's bytes, or half of those that it cannot use."""
    surplus = remaining_bytes - sizes.footprint.cache_bytes(sizes.footprint.max_slots)
    size = min(MAX_REQUEST_BYTES, sizes.request_bytes + int(max(REQUEST_SHARE * remaining_bytes, surplus / 2)))
    return replace(sizes, request_bytes=size), size - sizes.request_bytes


def _with_batch(sizes: Sizes, remaining_bytes: int) -> tuple[Sizes, int]:
    """Chooses a batch that takes little of the bytes that the expert cache would get. Returns those that it takes.

    Its sequences share that memory, so it need not hold a full context for each.
    """
    surplus = max(0, remaining_bytes - sizes.footprint.cache_bytes(sizes.footprint.max_slots))
    allowance = int(max(BATCH_SHARE * remaining_bytes, surplus))
    affordable = 1 + allowance // sizes.sequence_bytes(min(sizes.context, SHORT_SEQUENCE))
    largest = replace(sizes, batch=AUTO_BATCH, batch_limit=allowance)
    return replace(largest, batch=min(AUTO_BATCH, affordable)), largest.batch_bytes


def _with_expert_cache(sizes: Sizes, remaining_bytes: int) -> Sizes:
    """Grows the smallest expert cache by `remaining_bytes`, or to the `expert_cache` option as far as that fits."""
    footprint = sizes.footprint
    requested = sizes.options.expert_cache
    if requested is None:
        return replace(sizes, slots=footprint.slots_in(sizes.expert_cache_bytes + remaining_bytes))
    if requested == "min":
        return sizes
    if footprint.slots_in(requested) < footprint.min_slots:
        raise InputError(
            f"An expert_cache of {format_size(requested)} is too small: this model needs "
            f'{format_size(sizes.expert_cache_bytes)} for {footprint.min_slots} experts. Give more, or "min".'
        )
    largest = sizes.expert_cache_bytes + max(0, sizes.budget_bytes - sizes.peak_bytes)
    return replace(sizes, slots=footprint.slots_in(min(requested, largest)))


def reduced_cache_notice(sizes: Sizes) -> str | None:
    """Returns a warning if a plan that fits has a smaller expert cache than its options asked for."""
    footprint, requested = sizes.footprint, sizes.options.expert_cache
    if not isinstance(requested, int) or sizes.slots >= footprint.slots_in(requested) or not sizes.fits:
        return None
    return (
        f"The expert cache was reduced from {format_size(requested)} to {format_size(sizes.expert_cache_bytes)}, which "
        f"is what the budget of {format_size(sizes.budget_bytes)} leaves beside the rest of the model. For more, give "
        f"a larger budget, a context shorter than {sizes.context:,} tokens, or fewer trunk_bits."
    )


def _choose_trunk_bits(floor: Sizes) -> Sizes:
    """Applies the `trunk_bits` option. "auto" takes the most bits that fit within TRUNK_SHARE, or else the fewest."""
    requested = floor.options.trunk_bits
    if requested == "stored":
        return floor
    candidates = (None, *TRUNK_BITS) if requested == "auto" else (requested,)
    for bits in candidates:
        choice = replace(floor, trunk_bits=bits)
        if choice.trunk_bytes == floor.trunk_bytes:  # No matrix would be quantized, so the trunk stays as stored.
            choice = floor
        if choice.fits and choice.trunk_bytes <= TRUNK_SHARE * choice.budget_bytes:
            break
    return choice


def _grow(sizes: Sizes, fields: list[str], limit: int, allowance: float) -> tuple[Sizes, int]:
    """Raises equal fields of `sizes` towards `limit`, in multiples of their value, using at most `allowance` bytes.

    Returns the new sizes, and the bytes to take from the expert cache. Unless `limit` is reached, that is the whole
    allowance, used or not. Otherwise a slightly larger budget could pay for one more step, and shrink the cache.
    """
    step = getattr(sizes, fields[0])
    peak_before = sizes.peak_bytes
    values = [*range(step, limit, step), max(limit, step)]

    def with_value(value: Any) -> Sizes:
        return replace(sizes, **dict.fromkeys(fields, value))

    num_affordable = bisect_right(values, peak_before + allowance, key=lambda value: with_value(value).peak_bytes)
    cost_of_limit = with_value(values[-1]).peak_bytes - peak_before
    return with_value(values[num_affordable - 1]), min(int(allowance), cost_of_limit)


def refusal(sizes: Sizes) -> str:
    """Returns the error message for a plan that does not fit: what the model needs, and what would make it fit."""
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.lines.items() if size)
    return (
        f"The model does not fit in memory: it needs {format_size(sizes.peak_bytes)} ({parts}), and the budget is "
        f"{format_size(sizes.budget_bytes)}. The trunk is all weights but the routed experts."
        f"{sizes.machine.holders()} {ways_to_fit(sizes)}"
    )


def ways_to_fit(sizes: Sizes) -> str:
    """Returns a sentence that lists the changes, each enough alone, that would make a plan fit."""
    footprint, options = sizes.footprint, sizes.options
    costs_at_8_bits = footprint.costs._replace(per_token=footprint.costs.per_token_at_8_bits)
    smaller_batches = range(sizes.batch - 1, 0, -1)
    shorter_contexts = [context for context in (2**19, 2**17, 2**15, 4096, 1024, 256) if context < sizes.context]
    # One dictionary for each option, from the mildest change of that option to the harshest.
    changes_by_option = [
        {f"the option batch {batch}": replace(sizes, batch=batch) for batch in smaller_batches},
        {"speculative decoding turned off": replace(sizes, options=replace(options, drafts=False))},
        {"the option kv_bits 8": replace(sizes, footprint=replace(footprint, costs=costs_at_8_bits))},
        {f"the option trunk_bits {bits}": replace(sizes, trunk_bits=bits) for bits in TRUNK_BITS},
        {
            f"the option context {context}": replace(sizes, context=context, pass_rows=min(sizes.pass_rows, context))
            for context in shorter_contexts
        },
    ]
    ways = []
    for changes in changes_by_option:
        mildest = next((change for change, changed in changes.items() if changed.fits), None)
        if mildest:
            ways.append(mildest)
    if sizes.peak_bytes > SAFE_SHARE * sizes.machine.ram:
        ways.append(f"a machine that has {format_size(sizes.peak_bytes / SAFE_SHARE)} of memory")
    else:
        is_safe = sizes.peak_bytes <= sizes.machine.safe_budget
        ways.append(f"a budget of {format_size(sizes.peak_bytes * 1.01)}{'' if is_safe else ' and no other programs'}")
    return f"The model would fit with {', or with '.join(ways)}. `mlx_kimi models` lists those that fit as they are."
