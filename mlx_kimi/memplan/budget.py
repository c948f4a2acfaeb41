"""Dividing a budget: the trunk first, then the context and the rows of a pass. The expert cache gets the rest.

Only the last step looks at `expert_cache`, so that option does not change a model's arithmetic.
"""

import math
from bisect import bisect_right
from dataclasses import replace
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.machine import SAFE_SHARE, Machine
from mlx_kimi.memplan.options import TRUNK_BITS, Options
from mlx_kimi.memplan.sizes import MAX_PREFIX_ENTRIES, MIN_ROWS, Sizes
from mlx_kimi.utils.units import GiB, format_size

MIN_CONTEXT, MAX_CONTEXT = 4096, 262144  # by default
MAX_ROWS = 16384
TRUNK_SHARE = 2 / 3  # of the budget: a wider trunk does not "fit well"
CONTEXT_SHARE = 1 / 20  # of the memory above the floor, for a longer default context
ROWS_SHARE = 1 / 6  # and for longer passes: each further pass of a prompt reads the experts again
PREFIX_CACHE_SHARE = 1 / 8
IMAGE_TOKENS = 4096  # that `vision` leaves room for


def divide(footprint: ModelFootprint, machine: Machine, options: Options) -> Sizes:
    context, budget = options.context or MIN_CONTEXT, options.budget or machine.safe_budget
    floor = Sizes(footprint, machine, options, budget, context, None, min(MIN_ROWS, context), footprint.min_slots)
    sizes = floor = _choose_trunk(replace(floor, image_tokens=min(IMAGE_TOKENS, context) if options.vision else 0))
    spare, for_context = max(0, budget - floor.peak_bytes), 0
    if options.context is None:
        # Where every expert fits with room to spare, some of that room is free for the context too.
        unneeded = max(
            0,
            (1 - CONTEXT_SHARE - ROWS_SHARE - PREFIX_CACHE_SHARE) * spare - footprint.cache_bytes(footprint.max_slots),
        )
        longest = min(footprint.longest_context, MAX_CONTEXT)
        sizes, for_context = _grow(sizes, "context", longest, CONTEXT_SHARE * spare + unneeded / 4)
    sizes, for_rows = _grow(sizes, "pass_rows", min(sizes.context, MAX_ROWS), ROWS_SHARE * spare)
    for_prefix_cache = min(int(PREFIX_CACHE_SHARE * spare), MAX_PREFIX_ENTRIES * footprint.prefix_entry_bytes)
    sizes = replace(sizes, prefix_entries=for_prefix_cache // footprint.prefix_entry_bytes)
    return _with_cache(sizes, floor, spare - for_context - for_rows - for_prefix_cache)


def divide_for_helper(footprint: ModelFootprint, machine: Machine, options: Options, pass_rows: int) -> Sizes:
    """For a rank other than the first. Beside the rows that it is sent, all its memory is expert cache."""
    own = Options(options.budget, expert_cache=options.expert_cache, mirrors=options.mirrors)
    budget = options.budget or machine.safe_budget
    floor = Sizes(footprint.of_helper(), machine, own, budget, pass_rows, None, pass_rows, footprint.min_slots)
    return _with_cache(floor, floor, max(0, budget - floor.peak_bytes))


def _with_cache(sizes: Sizes, floor: Sizes, left: int) -> Sizes:
    footprint, asked = sizes.footprint, sizes.options.expert_cache
    if asked is None:
        return replace(sizes, slots=footprint.slots_in(floor.expert_cache_bytes + left))
    if asked == "min":
        return sizes
    slots = footprint.slots_in(asked)
    if slots < footprint.min_slots:
        raise InputError(
            f"An expert_cache of {format_size(asked)} is too small: this model needs "
            f'{format_size(floor.expert_cache_bytes)} for {footprint.min_slots} experts. Give more, or "min".'
        )
    sizes = replace(sizes, slots=slots)
    return sizes if sizes.fits else replace(floor, slots=slots)


def _choose_trunk(floor: Sizes) -> Sizes:
    asked = floor.options.trunk_bits
    widths = (None, *TRUNK_BITS) if asked == "auto" else (None,) if asked == "stored" else (asked,)
    choices = [replace(floor, trunk_bits=bits) for bits in widths]
    choices = [floor if choice.trunk_bytes == floor.trunk_bytes else choice for choice in choices]  # nothing narrowed
    return next((c for c in choices if c.fits and c.trunk_bytes <= TRUNK_SHARE * c.budget_bytes), choices[-1])


def _grow(sizes: Sizes, name: str, most: int, allowance: float) -> tuple[Sizes, int]:
    """Raises a size as far as the allowance pays for, in steps of its least. Gives what the cache loses by that.

    Until `most` is reached it loses the whole allowance, so that no step makes more memory give less cache.
    """
    step, before = getattr(sizes, name), sizes.peak_bytes
    values = [*range(step, most, step), max(most, step)]

    def raised(value: Any) -> Sizes:
        return replace(sizes, **{name: value})

    affordable = bisect_right(values, before + allowance, key=lambda value: raised(value).peak_bytes)
    return raised(values[affordable - 1]), min(int(allowance), raised(values[-1]).peak_bytes - before)


def refusal(sizes: Sizes) -> str:
    """Why a plan does not fit, and what would help."""
    lines = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.lines.items() if size)
    return (
        f"The model does not fit: it needs {format_size(sizes.peak_bytes)} ({lines}), and the budget is "
        f"{format_size(sizes.budget_bytes)}.{sizes.machine.holders()} {remedies(sizes)}"
    )


def remedies(sizes: Sizes) -> str:
    costs, machine = sizes.footprint.costs, sizes.machine
    narrow = replace(sizes.footprint, costs=costs._replace(per_token=costs.per_token_at_8_bits))
    shorter = (n for n in (2**19, 2**17, 2**15, 4096, 1024, 256) if n < sizes.context)
    kinds = [
        {"expert_cache min": replace(sizes, slots=sizes.footprint.min_slots)},
        {
            f"batch {n}": replace(sizes, options=replace(sizes.options, batch=n))
            for n in range(sizes.options.batch - 1, 0, -1)
        },
        {"no drafts": replace(sizes, options=replace(sizes.options, drafts=False))},
        {"kv_bits 8": replace(sizes, footprint=narrow)},
        {f"trunk_bits {bits}": replace(sizes, trunk_bits=bits) for bits in TRUNK_BITS},
        {f"context {n}": replace(sizes, context=n, pass_rows=min(sizes.pass_rows, n)) for n in shorter},
    ]
    mildest = (next((name for name, changed in kind.items() if changed.fits), None) for kind in kinds)
    ways = [*filter(None, mildest), f"a budget of {format_size(sizes.peak_bytes * 1.01)}"]
    if sizes.peak_bytes > machine.safe_budget:
        ways[-1] += f", which is safe on an idle machine with {math.ceil(sizes.peak_bytes / SAFE_SHARE / GiB)} GiB"
    return f"It would fit with {', or '.join(ways)}."
