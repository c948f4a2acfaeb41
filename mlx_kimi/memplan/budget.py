"""Dividing a budget: the trunk first, then the context, then the rows of a pass. The expert cache gets the rest.

Only the last step looks at `expert_cache`, so that option cannot change a model's arithmetic.
"""

from dataclasses import replace

from mlx_kimi.errors import InputError
from mlx_kimi.memplan.demands import Demands
from mlx_kimi.memplan.machine import Machine
from mlx_kimi.memplan.options import TRUNK_BITS, Options
from mlx_kimi.memplan.plan import LEAST_ROWS, Plan
from mlx_kimi.units import format_size

LEAST_CONTEXT = 4096
MOST_ROWS = 32768
TRUNK_SHARE = 2 / 3  # of the budget: a wider trunk does not "fit well"
CONTEXT_SHARE = 1 / 20  # of the expert cache, that a longer default context may take
ROWS_SHARE = 1 / 5  # and that longer passes may take: each further pass of a prompt reads the experts again


def make_plan(demands: Demands, machine: Machine, options: Options) -> Plan:
    context = options.context or LEAST_CONTEXT
    budget = options.budget or machine.safe_budget
    floor = Plan(demands, machine, budget, context, None, min(LEAST_ROWS, context), demands.least_slots)
    plan = floor = _choose_trunk(floor, options)
    if options.context is None:
        plan = _grow(plan, "context", demands.longest_context, CONTEXT_SHARE)
    plan = _grow(plan, "pass_rows", min(plan.context, MOST_ROWS), ROWS_SHARE)
    if options.expert_cache is None:
        spare = max(0, budget - plan.peak_bytes)
        return replace(plan, slots=min(plan.slots + spare // demands.slot_bytes, demands.most_slots))
    if options.expert_cache == "min":
        return plan
    slots = min(options.expert_cache // demands.slot_bytes, demands.most_slots)
    if slots < demands.least_slots:
        raise InputError(
            f"An expert_cache of {format_size(options.expert_cache)} is too small: this model needs "
            f'{format_size(floor.expert_cache_bytes)} for {demands.least_slots} experts. Give more, or "min".'
        )
    plan = replace(plan, slots=slots)
    return plan if plan.fits else replace(floor, slots=slots)


def _choose_trunk(floor: Plan, options: Options) -> Plan:
    widths = {"auto": (None, *TRUNK_BITS), "stored": (None,)}.get(str(options.trunk_bits)) or (int(options.trunk_bits),)
    plans = [replace(floor, trunk_bits=bits) for bits in widths]
    plans = [floor if plan.trunk_bytes == floor.trunk_bytes else plan for plan in plans]  # nothing was narrowed
    return next(
        (plan for plan in plans if plan.fits and plan.trunk_bytes <= TRUNK_SHARE * plan.budget_bytes),
        plans[-1],
    )


def _grow(plan: Plan, name: str, most: int, share: float) -> Plan:
    """Doubles a size while that takes no more than `share` of the spare memory, or only what no expert needs."""
    spare = plan.budget_bytes - plan.peak_bytes
    unneeded = spare - (plan.demands.most_slots - plan.slots) * plan.demands.slot_bytes
    limit = plan.peak_bytes + max(share * spare, unneeded / 2)
    while getattr(plan, name) < most:
        larger = replace(plan, **{name: min(2 * getattr(plan, name), most)})
        if larger.peak_bytes > limit:
            break
        plan = larger
    return plan


def refusal(plan: Plan) -> str:
    """Why a plan does not fit, and what would help."""
    lines = ", ".join(f"{name} {format_size(size)}" for name, size in plan.lines.items() if size)
    changes = {
        "expert_cache min": replace(plan, slots=plan.demands.least_slots),
        **{f"trunk_bits {bits}": replace(plan, trunk_bits=bits) for bits in TRUNK_BITS},
        **{f"context {n}": replace(plan, context=n, pass_rows=min(plan.pass_rows, n)) for n in (4096, 1024, 256)},
    }
    helpful = {name.split()[0]: name for name, changed in reversed(changes.items()) if changed.fits}
    ways = [*helpful.values(), f"a budget of {format_size(plan.peak_bytes * 1.01)}"]
    if plan.peak_bytes > plan.machine.safe_budget:
        ways[-1] += f" on a machine with more free memory (here {format_size(plan.machine.safe_budget)} is safe)"
    return (
        f"The model does not fit: it needs {format_size(plan.peak_bytes)} ({lines}), and the budget is "
        f"{format_size(plan.budget_bytes)}. It would fit with {', or '.join(ways)}."
    )
