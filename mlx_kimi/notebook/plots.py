"""Plots of a plan and of a model's use of its experts. Each function returns a matplotlib figure."""

import io
from dataclasses import replace
from typing import Any

import numpy as np

from mlx_kimi.engine.model import Model
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.utils.units import GB, ceil_div, format_size


def _new_axes(title: str) -> Any:
    """Returns the axes of a new figure. It avoids pyplot, which would show the figure twice and never free it."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("Plots need matplotlib. Install mlx-kimi[plots].") from error

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            file = io.BytesIO()
            self.savefig(file, format="png")
            return file.getvalue()

    axes = NotebookFigure(figsize=(7.5, 3.2), layout="constrained").subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plan_of(subject: Plan | Model) -> Plan:
    return subject if isinstance(subject, Plan) else subject.plan


def plot_memory(subject: Plan | Model) -> Any:
    """Returns a bar chart of the memory that each part of a plan takes. For a model, it uses the model's plan."""
    plan = _plan_of(subject)
    parts = {name: size for name, size in plan.lines.items() if size}
    axes = _new_axes(f"Memory: {format_size(plan.peak_bytes)} of a budget of {format_size(plan.budget_bytes)}")
    bars = axes.barh(list(parts), [size / GB for size in parts.values()])
    axes.bar_label(bars, [format_size(size) for size in parts.values()], padding=3)
    axes.set(xlabel="GB", xmargin=0.15)
    axes.invert_yaxis()
    return axes.figure


def plot_speed(subject: Plan | Model) -> Any:
    """Returns a plot of the forecast decoding speed against the memory budget, for a plan or a model's plan.

    It runs from the smallest budget that works to the largest that is safe from paging, with `trunk_bits` as planned.
    """
    plan = _plan_of(subject)
    machine = plan.machine
    options = replace(plan.options, trunk_bits=plan.trunk_bits or "stored", expert_cache=None)
    if plan.floor_bytes > machine.safe_budget:
        raise InputError(
            f"The model needs {format_size(plan.floor_bytes)}, which is more than is safe on {machine.name}."
        )
    budgets = np.linspace(plan.floor_bytes, machine.safe_budget, 24).astype(int)
    forecasts = [Plan.make(plan.footprint, machine, replace(options, budget=int(size))).forecast for size in budgets]
    axes = _new_axes(f"Forecast for {machine.name}")
    axes.plot(budgets / GB, [forecast.decode_tps for forecast in forecasts], label="speed of writing a reply")
    slowest, fastest = np.array([forecast.decode_tps_range for forecast in forecasts]).T
    axes.fill_between(budgets / GB, slowest, fastest, alpha=0.2, label="range of the forecast")
    unsafe = "the system pages: many times slower"
    axes.axvspan(machine.safe_budget / GB, machine.ram / GB, color="tab:red", alpha=0.15, label=unsafe)
    axes.axvline(machine.safe_budget / GB, color="tab:red")
    axes.set(xlabel="memory budget, GB", ylabel="tokens a second", ylim=0, xmargin=0)
    axes.legend(loc="lower right")
    return axes.figure


def plot_expert_use(model: Model) -> Any:
    """Returns a heat map of how many tokens have chosen each expert of each layer since the model was loaded."""
    uses = model.experts.uses
    counts = np.zeros((len(uses), max(map(len, uses.values()))))
    for row, layer_counts in zip(counts, uses.values(), strict=True):
        row[: len(layer_counts)] = layer_counts
    axes = _new_axes("Expert use by layer")
    axes.figure.colorbar(axes.imshow(counts, aspect="auto", interpolation="nearest"), label="tokens")
    tick_step = ceil_div(len(uses), 12)  # Label at most 12 layers.
    axes.set(
        xlabel="expert", ylabel="layer", yticks=range(0, len(uses), tick_step), yticklabels=list(uses)[::tick_step]
    )
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes.figure
