"""Calibration: measuring on a text which columns of each matrix have large inputs, and so matter most.

For a 4-bit trunk matrix, those mean squares weight the errors in the search for its scales. The experts' vector
quantization cannot weight its errors, so their weights are scaled first, as in AWQ.

A column whose inputs are large is scaled up, so that the encoder reproduces it more accurately. A scale is used only
where another weight can undo it exactly, so any engine can run the result:

- The columns of gate and up are scaled if the model has a latent projection before its experts. The rows of that
  projection are divided by the same scales.
- The columns of down are scaled if the activation is linear in up, as SwiGLU is and K3's SiTU is not. The rows of up
  are divided by the same scales.
"""

import io
import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.weights import DOWN, GATE, UP, Expert
from mlx_kimi.engine.model import Model
from mlx_kimi.errors import CheckpointError, InputError, UnsupportedError
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import native
from mlx_kimi.loading.entry_points import load
from mlx_kimi.utils import durable

FILE = "calibration.npz"
TOKENS = 2048  # the most tokens of the calibration text that are used
_LATENT = re.compile(r"layers\.(\d+)\.block_sparse_moe\.routed_expert_down_proj\.weight$")
# Few tokens may be routed to an expert, so every expert is also measured on about this many evenly spaced tokens.
_EXTRA_TOKENS = 16


def _scales(mean_squares: np.ndarray) -> np.ndarray:
    """A scale for each column: the square root of its input's RMS, relative to the average input's.

    That choice minimizes the output's error when all scaled columns are quantized equally well.
    """
    relative = mean_squares / max(mean_squares.mean(), 1e-30)
    return (relative.clip(1 / 64, 256) ** 0.25).astype(np.float32)


class Calibration:
    """A model's calibration scales, which it applies to weights. With no scales, weights are returned unchanged.

    "inputs.N" scales the inputs of all experts in layer N. "hidden.N" has a row of scales for each expert's down.
    "trunk.NAME" has the mean square of each input of that trunk matrix.
    """

    def __init__(self, scales: dict[str, np.ndarray] | None = None) -> None:
        self._scales = scales or {}

    def importance(self, name: str) -> np.ndarray | None:
        return self._scales.get(f"trunk.{name}")

    def scale_expert(self, layer: int, expert_id: int, projection: int, weights: np.ndarray) -> np.ndarray:
        """Apply the scales to an expert's GATE, UP or DOWN matrix."""
        inputs = self._scales.get(f"inputs.{layer}")
        hidden = self._scales.get(f"hidden.{layer}")
        if inputs is not None and projection in (GATE, UP):
            weights = weights * inputs
        if hidden is not None and projection == UP:
            weights = weights / hidden[expert_id, :, None]
        if hidden is not None and projection == DOWN:
            weights = weights * hidden[expert_id]
        return weights

    def scale_trunk(self, name: str, rows: range, weights: np.ndarray) -> np.ndarray:
        """Divide these rows of a latent projection by the experts' input scales. Other tensors are left unchanged."""
        match = _LATENT.search(name)
        inputs = self._scales.get(f"inputs.{match[1]}") if match else None
        return weights if inputs is None else weights / inputs[rows.start : rows.stop, None]

    @classmethod
    def read(cls, folder: Path) -> "Calibration":
        """Read the scales that were saved in `folder`. The result has none if the model was not calibrated."""
        if not (folder / FILE).exists():
            return cls()
        try:
            return cls(dict(np.load(io.BytesIO(files.read_small(folder / FILE)))))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CheckpointError(f"{folder / FILE} is damaged ({error}). {files.REDOWNLOAD}") from error

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {"format_version": np.array(1), **self._scales}
        with durable.replacing(folder / FILE) as file:
            np.savez(file, **arrays)

    @classmethod
    def measure(cls, source: Path, settings: Settings, linear_paths: dict[str, str]) -> "Calibration":
        """Run the source model on the start of the calibration text. `linear_paths` is its blueprint's."""
        text = settings.calibrate or ""
        model, tokenizer = load(source, context=TOKENS)
        with model:
            ids = tokenizer.encode(text[: 20 * TOKENS])[:TOKENS]
            sums: dict[str, np.ndarray] = {}
            if len(ids) < 64:
                raise InputError(
                    f"The calibration text has {len(ids)} tokens. Give 64 at the least, and {TOKENS} if you can."
                )
            inputs = _recording_inputs(model, linear_paths) if settings.bits == 4 else {}
            for module in model.network.modules() if settings.vq and not settings.trunk_only else ():
                for experts in (child for child in module.values() if isinstance(child, StreamedExperts)):
                    latent = "routed_expert_down_proj" in module
                    experts.outputs = _recording(model, experts, latent, sums)  # type: ignore[method-assign]
            cache = model.make_cache()
            for start in range(0, len(ids), model.plan.block_rows):  # a sweep would not call `outputs`
                model.next_logits(ids[start : start + model.plan.block_rows], cache)
        if not sums and not inputs:
            raise UnsupportedError(f"No weight of {source} can absorb a column scale. Leave out --calibrate.")
        scales = {key: np.apply_along_axis(_scales, -1, value) for key, value in sums.items()}
        return cls(scales | {f"trunk.{name}": value / len(ids) for name, value in inputs.items()})


def _recording_inputs(model: Model, linear_paths: dict[str, str]) -> dict[str, np.ndarray]:
    """Wraps the model's matrix products. Returns a dict to which they add their squared inputs, by the matrix's name.

    A product for each head is left out, since its columns have other inputs in every head.
    """
    modules = dict(model.network.named_modules())
    names = {id(modules[path].matrix): name for path, name in linear_paths.items()}
    sums: dict[str, np.ndarray] = {}

    def recorded(product: Callable[..., Any], x: Any, *arguments: Any) -> Any:
        squares = np.square(native.floats(x).reshape(-1, x.shape[-1])).sum(axis=0)
        for matrix in arguments[0] if isinstance(arguments[0], list) else arguments:
            if name := names.get(id(matrix)):
                sums[name] = sums.get(name, 0) + squares
        return product(x, *arguments)

    for operation in ("linear", "linears", "gated_linear"):
        setattr(model.kernels, operation, partial(recorded, getattr(model.kernels, operation)))
    return sums


def _recording(model: Model, experts: StreamedExperts, latent: bool, sums: dict[str, np.ndarray]) -> Callable[..., Any]:
    """Wrap `experts.outputs` so that each call also adds the squared activations that need scales to `sums`."""
    outputs = experts.outputs
    bank = model.experts.store.banks[experts.layer]
    cap = experts.activation.gate_cap

    def hidden_squares(expert_id: int, x: np.ndarray) -> np.ndarray:
        """The squared inputs of one expert's down projection, summed over the rows of `x`."""
        expert = Expert(bank, expert_id, model.kernels)
        gate = x @ expert.matrix(GATE).T
        up = x @ expert.matrix(UP).T
        capped = cap * np.tanh(gate / cap) if cap else gate
        return np.square(capped * (1 + np.tanh(gate / 2)) / 2 * up).sum(axis=0)  # sigmoid(g) = (1 + tanh(g / 2)) / 2

    def recorded(x: Any, routes: np.ndarray, **options: Any) -> Any:
        rows = native.floats(x)
        squares = {}
        if latent:
            squares["inputs"] = np.square(rows).sum(axis=0)
        is_linear_in_up = not (experts.activation.up_cap or experts.activation.limit or experts.custom_hidden)
        if is_linear_in_up:
            extra = np.arange(len(rows)) % max(1, len(rows) // _EXTRA_TOKENS) == 1
            squares["hidden"] = np.array(
                [hidden_squares(i, rows[(routes == i).any(1) | extra]) for i in range(bank.count)]
            )
        for kind, value in squares.items():
            sums[f"{kind}.{bank.layer}"] = sums.get(f"{kind}.{bank.layer}", 0) + value
        return outputs(x, routes, **options)

    return recorded
