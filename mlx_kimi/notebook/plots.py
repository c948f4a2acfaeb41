"""Plots of a plan and of a model's use of its experts. Each gives a matplotlib figure."""

import io
from dataclasses import replace
from typing import Any

import numpy as np

from mlx_kimi.engine.model import Model
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.utils.units import GB, format_size


def _axes(title: str) -> Any:
    """Outside pyplot, which would show the figure a second time and keep it for ever."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("Plots need matplotlib. Install mlx-kimi[plots].") from error

    class Shown(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(file := io.BytesIO(), format="png")
            return file.getvalue()

    axes = Shown(figsize=(7.5, 3.2), layout="constrained").subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plan_of(subject: Plan | Model) -> Plan:
    return subject if isinstance(subject, Plan) else subject.plan


def plot_memory(subject: Plan | Model) -> Any:
    """Memory by part."""
    plan = _plan_of(subject)
    parts = {name: size for name, size in plan.lines.items() if size}
    axes = _axes(f"Memory: {format_size(plan.peak_bytes)} of a budget of {format_size(plan.budget_bytes)}")
    axes.bar_label(
        axes.barh(list(parts), [size / GB for size in parts.values()]),
        list(map(format_size, parts.values())),
        padding=3,
    )
    axes.set(xlabel="GB", xmargin=0.15)
    axes.invert_yaxis()
    return axes.figure


def plot_speed(subject: Plan | Model) -> Any:
    """Forecast decoding speed against the budget, at the plan's trunk width, up to where the machine would page."""
    plan = _plan_of(subject)
    machine, options = plan.machine, replace(plan.options, trunk_bits=plan.trunk_bits or "stored", expert_cache=None)
    if plan.floor_bytes > machine.safe_budget:
        raise InputError(
            f"The model needs {format_size(plan.floor_bytes)}, which is more than is safe on {machine.name}."
        )
    budgets = np.linspace(plan.floor_bytes, machine.safe_budget, 24).astype(int)
    forecasts = [Plan.make(plan.footprint, machine, replace(options, budget=int(size))).forecast for size in budgets]
    axes = _axes(f"Forecast for {machine.name}")
    axes.plot(budgets / GB, [f.decode_tps for f in forecasts], label="decoding")
    axes.fill_between(budgets / GB, *np.array([f.decode_tps_range for f in forecasts]).T, alpha=0.2, label="its range")
    axes.axvspan(
        machine.safe_budget / GB, machine.ram / GB, color="tab:red", alpha=0.15, label="paging cliff: many times slower"
    )
    axes.axvline(machine.safe_budget / GB, color="tab:red")
    axes.set(xlabel="budget, GB", ylabel="tokens a second", ylim=0, xmargin=0)
    axes.legend(loc="lower right")
    return axes.figure


def plot_expert_use(model: Model) -> Any:
    """How often each layer chose each expert since the load."""
    uses = model.experts.uses
    counts, axes = np.zeros((len(uses), max(map(len, uses.values())))), _axes("Expert use by layer")
    for row, own in zip(counts, uses.values(), strict=True):
        row[: len(own)] = own
    axes.figure.colorbar(axes.imshow(counts, aspect="auto", interpolation="nearest"), label="tokens")
    rows = range(0, len(uses), -(-len(uses) // 12))
    axes.set(xlabel="expert", ylabel="layer", yticks=rows, yticklabels=list(uses)[:: rows.step])
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes.figure
