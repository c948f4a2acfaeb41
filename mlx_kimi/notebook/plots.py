"""Plots of a plan, of a model's use of its experts, of a recording and of an evaluation, as matplotlib figures."""

import io
import re
from dataclasses import replace
from typing import Any

import numpy as np

from mlx_kimi.api.record import Recording
from mlx_kimi.engine.model import Model
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.memplan.plan import Plan
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import GB, ceil_div, format_size

_LINE_CHARACTERS = 80


def _new_figure(height: float) -> Any:
    """Returns an empty figure. It avoids pyplot, which would show the figure twice and never free it."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("Plots need matplotlib. Install mlx-kimi[plots].") from error

    class NotebookFigure(Figure):
        def _repr_png_(self) -> bytes:
            file = io.BytesIO()
            self.savefig(file, format="png")
            return file.getvalue()

    return NotebookFigure(figsize=(7.5, height), layout="constrained")


def _new_axes(title: str) -> Any:
    axes = _new_figure(3.2).subplots()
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


def plot_trade_offs(evaluation: dict[str, Any]) -> Any:
    """Returns a plot of each lossy setting's speed against its loss, from `evaluate` with `trade_offs=True`."""
    if not (isinstance(evaluation, dict) and "settings" in evaluation):
        raise InputError("Give what evaluate returns with trade_offs=True.")
    axes = _new_axes("Speed against accuracy")
    exact, *lossy = evaluation["settings"]
    for name in Routing.names():
        rows = sorted((row for row in lossy if row[name]), key=lambda row: row["kl_divergence"])
        points = [(row["kl_divergence"], row["decode_tps"]) for row in [exact, *rows]]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
        for row, point in zip(rows, points[1:], strict=True):
            axes.annotate(f"{row[name]:g}", point, xytext=(4, -10), textcoords="offset points")
    axes.set(xlabel="KL divergence from exact routing, measured", ylabel="tokens a second, forecast")
    axes.legend(frameon=False)
    return axes.figure


def plot_text(recording: Recording) -> Any:
    """Returns a recording's text twice: coloured by each token's surprise, and by its reads of experts from disk."""
    pieces = [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", piece.replace("\n", "↵")) for piece in recording.pieces]
    places = []
    line = column = 0
    for piece in pieces:
        if column + len(piece) > _LINE_CHARACTERS:
            line, column = line + 1, 0
        places.append((column, line))
        line, column = (line + 1, 0) if piece.endswith("↵") else (line, column + len(piece))
    num_lines = max(places[-1][1] + 1, 4)
    figure = _new_figure(2 * (0.55 + 0.2 * num_lines))
    panels = [
        ("Surprise: how unlikely each token was", -recording.logprobs / np.log(2), "Oranges", "bits"),
        (
            "Cache misses: the experts that each token read from disk",
            recording.misses.sum(axis=(1, 2)),
            "Blues",
            "reads",
        ),
    ]
    for axes, (title, values, colours, unit) in zip(figure.subplots(2), panels, strict=True):
        cells = np.full((num_lines, _LINE_CHARACTERS), np.nan)
        for piece, (column, line), value in zip(pieces, places, values, strict=True):
            cells[line, column : column + len(piece)] = value
            axes.text(column, line + 0.55, piece, family="monospace", size=9.5, va="center", parse_math=False)
        top = max(1, np.nan_to_num(values).max())
        mesh = axes.pcolormesh(cells, cmap=colours, vmin=0, vmax=top, alpha=0.65)
        figure.colorbar(mesh, ax=axes, label=unit, aspect=2 * num_lines, pad=0.02)
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.set_axis_off()
    return figure
