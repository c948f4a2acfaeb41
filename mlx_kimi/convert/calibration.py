"""Scaling the experts' columns by the size of their inputs, so that the encoder spends its accuracy where it counts.

A scale is used only where another weight can undo it exactly, so any engine runs the result:

    the inputs of gate and up, if the model has a latent projection: its rows are divided
    the inputs of down, if the activation is linear in up (SwiGLU is, SiTU is not): up's rows are divided
"""

import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.convert.weights import Expert
from mlx_kimi.engine.model import Model
from mlx_kimi.errors import CheckpointError, InputError, UnsupportedError
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import native
from mlx_kimi.loading.entry_points import load
from mlx_kimi.utils import durable

FILE = "calibration.npz"
TOKENS = 2048
_LATENT = re.compile(r"layers\.(\d+)\.block_sparse_moe\.routed_expert_down_proj\.weight$")
_OTHER_TOKENS = 16  # that stand in beside an expert's own, which may be few


def _scales(mean_squares: np.ndarray) -> np.ndarray:
    """Equal errors in the scaled columns cost least when a scale is the square root of its input's size."""
    relative = mean_squares / max(mean_squares.mean(), 1e-30)
    return (relative.clip(1 / 64, 256) ** 0.25).astype(np.float32)


class Calibration:
    """Without scales it changes nothing."""

    def __init__(self, scales: dict[str, np.ndarray] | None = None) -> None:
        self._scales = scales or {}

    def expert(self, layer: int, number: int, which: int, weights: np.ndarray) -> np.ndarray:
        inputs, hidden = self._scales.get(f"inputs.{layer}"), self._scales.get(f"hidden.{layer}")
        if inputs is not None and which < 2:
            weights = weights * inputs
        if hidden is not None and which > 0:
            weights = weights * hidden[number] if which == 2 else weights / hidden[number, :, None]
        return weights

    def trunk(self, name: str, rows: range, weights: np.ndarray) -> np.ndarray:
        match = _LATENT.search(name)
        inputs = self._scales.get(f"inputs.{match[1]}") if match else None
        return weights if inputs is None else weights / inputs[rows.start : rows.stop, None]

    @classmethod
    def read(cls, folder: Path) -> "Calibration":
        if not (folder / FILE).exists():
            return cls()
        try:
            return cls(dict(np.load(io.BytesIO(files.read_small(folder / FILE)))))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CheckpointError(f"{folder / FILE} is damaged ({error}). {files.AGAIN}") from error

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format_version": np.array(1), **self._scales}
        with durable.replacing(folder / FILE) as file:
            np.savez(file, **arrays)

    @classmethod
    def measure(cls, source: Path, text: str) -> "Calibration":
        """Runs the source on the start of `text`."""
        model, tokenizer = load(source, context=TOKENS)
        with model:
            ids, sums = tokenizer.encode(text[: 20 * TOKENS])[:TOKENS], dict[str, np.ndarray]()
            if len(ids) < 64:
                raise InputError(
                    f"The calibration text has {len(ids)} tokens. Give 64 at the least, and {TOKENS} if you can."
                )
            for module in model.network.modules():
                for experts in (child for child in module.values() if isinstance(child, StreamedExperts)):
                    latent = "routed_expert_down_proj" in module
                    experts.outputs = _recording(model, experts, latent, sums)  # type: ignore[method-assign]
            model.next_logits(ids, model.make_cache())
        if not sums:
            raise UnsupportedError(f"No weight of {source} can absorb a column scale. Leave out --calibrate.")
        return cls({key: np.apply_along_axis(_scales, -1, value) for key, value in sums.items()})


def _recording(model: Model, experts: StreamedExperts, latent: bool, sums: dict[str, np.ndarray]) -> Callable[..., Any]:
    """`experts.outputs`, which also adds the squares of the experts' inputs to `sums`."""
    outputs, bank, cap = experts.outputs, model.experts.store.banks[experts.layer], experts.activation.gate_cap

    def hidden_squares(number: int, x: np.ndarray) -> np.ndarray:
        expert = Expert(bank, number, model.kernels)
        gate, up = (x @ expert.matrix(which).T for which in range(2))
        return np.square((cap * np.tanh(gate / cap) if cap else gate) * (1 + np.tanh(gate / 2)) / 2 * up).sum(axis=0)

    def recorded(x: Any, routes: np.ndarray, **options: Any) -> Any:
        rows, new = native.floats(x), {}
        if latent:
            new["inputs"] = np.square(rows).sum(axis=0)
        if not (experts.activation.up_cap or experts.activation.limit):
            others = np.arange(len(rows)) % max(1, len(rows) // _OTHER_TOKENS) == 1
            new["hidden"] = np.array(
                [hidden_squares(n, rows[(routes == n).any(1) | others]) for n in range(bank.count)]
            )
        for kind, value in new.items():
            sums[f"{kind}.{bank.layer}"] = sums.get(f"{kind}.{bank.layer}", 0) + value
        return outputs(x, routes, **options)

    return recorded
