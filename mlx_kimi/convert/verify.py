"""Verifying a model by reading all of its weights, and reporting every damaged file, tensor and expert."""

import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi import checkpoint, kernels, text
from mlx_kimi.checkpoint import Bank, Checkpoint, Tensor, files, hashes, salvage, trunk, waste
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.weights import PROJECTIONS, Expert, relative_error, row_blocks, sum_of_squares
from mlx_kimi.errors import CheckpointError
from mlx_kimi.kernels.cases import conversion_cases
from mlx_kimi.kernels.check import self_check
from mlx_kimi.loading import registry
from mlx_kimi.quants import Dense
from mlx_kimi.text.tokenizer import IdsOnly
from mlx_kimi.utils import macos
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress

# Weights that differ from the source's by more than this were not made from it. The coarsest encoding has a relative
# error of 0.35, and unrelated weights have 1.4.
MAX_RELATIVE_ERROR = 0.6


@awake()
@macos.explaining_gpu_errors()
def verify(model: str, source: str | None, on_problem: Callable[[str], None], progress: Progress) -> dict[str, Any]:
    """Check a whole model, compare it with `source` if that is given, and return the report that `--json` prints.

    `on_problem` is called with each problem as soon as it is found. If some files cannot be opened, the rest are still
    read, but are not compared with the source.
    """
    chosen = kernels.select("auto")
    path = checkpoint.local_path(model)
    original = None if source is None else checkpoint.require_local(source)
    problems: list[str] = []

    def on_fault(error: CheckpointError) -> None:
        if (problem := str(error).removesuffix(f" {files.REDOWNLOAD}")) not in problems:
            problems.append(problem)
            on_problem(problem)

    try:
        target = checkpoint.require_local(model)
    except CheckpointError as error:
        on_fault(error)
        target, original = salvage.sound_part(path or Path(model), on_fault), None
    else:
        target.require_whole()
        vocab_size = None
        with files.reporting(on_fault):
            vocab_size = registry.blueprint(target, chosen, mx.float32).vocab_size
        with files.reporting(on_fault):
            if isinstance(tokenizer := text.open_tokenizer(target.origin, target.config, vocab_size), IdsOnly):
                warnings.warn(tokenizer.reason, stacklevel=2)
    self_check(chosen, conversion_cases([*target.encodings(), *(original.encodings() if original else ())]))
    verifier = _Verifier(target, original, chosen, on_fault, progress)
    hashed_files = verifier.check_file_hashes()
    for checksum in target.checksums():
        with files.reporting(on_fault):
            hashes.require_checksum(checksum)
    errors = {"trunk": verifier.check_trunk()}
    for layer, bank in sorted(target.banks.items()):
        errors[f"layer {layer}"] = verifier.check_experts(bank)
    return {
        "format_version": 1,
        "ok": not problems,
        "problems": problems,
        "tensors": len(target.trunk) + len(target.vision),
        "experts": sum(bank.count for bank in target.banks.values()),
        "checksums": {"files": hashed_files, "experts": target.has_checksums, "trunk": bool(target.checksums())},
        "errors": {part: error for part, error in errors.items() if error is not None},
    }


class _Verifier:
    """Runs the checks on one model, and reports the problems that they find without stopping at the first."""

    def __init__(
        self,
        model: Checkpoint,
        source: Checkpoint | None,
        chosen: kernels.Kernels,
        on_fault: files.OnFault,
        progress: Progress,
    ) -> None:
        self.model = model
        self.source = source
        self.kernels = chosen
        self._on_fault = on_fault
        self._progress = progress
        self._tensors = model.trunk | model.vision
        self._calibration = Calibration.read(model.folder)
        self._hashes = hashes.published(model.folder)
        hashed_paths = [model.folder / name for name in self._hashes]
        self._done_bytes = 0
        self._total_bytes = (
            sum(extent.size for tensor in self._tensors.values() for extent in tensor.extents)
            + sum(bank.count * bank.layout.nbytes for bank in model.banks.values())
            + sum(path.stat().st_size for path in hashed_paths if path.exists())
        )

    def check_file_hashes(self) -> int:
        """Check each file that has a hash from the Hub, and return the number of such files."""
        for name, expected in sorted(self._hashes.items()):
            with files.reporting(self._on_fault):
                if not hashes.matches(self.model.folder / name, expected, self._advance):
                    self._report(f"{self.model.folder / name} does not match the Hub's hash.")
        return len(self._hashes)

    def check_trunk(self) -> float | None:
        """Read every trunk and vision tensor. Returns their relative error against the source, if there is a source."""
        sums = np.zeros(2)
        originals = self.source.trunk | self.source.vision if self.source else {}
        for name, tensor in self._tensors.items():
            with files.reporting(self._on_fault):
                if self._is_blank(name, tensor):
                    raise CheckpointError(f"{tensor.extents[0].path}: {name} is all zeros.")
                original = originals.get(name)
                rearranged = tensor.restore or name.endswith(("k_b_proj.weight", "v_b_proj.weight"))
                if self.source is None or rearranged:
                    # There is nothing to compare with, but reading the weights checks that they are finite.
                    for _ in row_blocks(name, tensor, self.kernels):
                        pass
                elif original is None or math.prod(original.shape) != math.prod(tensor.shape):
                    self._report(f"{self.source.folder} has no {name} of this size.")
                else:
                    sums += self._compare(name, self._trunk_pairs(name, tensor, original))
            self._advance(sum(extent.size for extent in tensor.extents))
        return _relative_error_or_none(sums)

    def check_experts(self, bank: Bank) -> float | None:
        """Read one layer's experts. Returns their relative error against the source, if they could be compared."""
        sums = np.zeros(2)
        original = self.source.banks.get(bank.layer) if self.source else None
        if self.source and (not original or _dimensions(original) != _dimensions(bank)):
            self._report(f"{self.source.folder} has no experts of this shape in layer {bank.layer}.")
            original = None
        if not all(np.isfinite(np.asarray(codebook)).all() for codebook in bank.codebooks):
            self._report(f"{self.model.folder / waste.CODEBOOKS}: the codebooks of layer {bank.layer} are not finite.")
        for expert_id in range(bank.count):
            with files.reporting(self._on_fault):
                expert = Expert(bank, expert_id, self.kernels)
                if original:
                    what = f"{bank.record(expert_id).reads[0].path}: expert {expert_id} of layer {bank.layer}"
                    sums += self._compare(what, self._expert_pairs(expert, original, expert_id))
                elif not self.model.has_checksums:
                    for projection in PROJECTIONS:
                        expert.matrix(projection)  # This raises if a weight is not finite.
            self._advance(bank.layout.nbytes)
        return _relative_error_or_none(sums)

    def _trunk_pairs(self, name: str, tensor: Tensor, original: Tensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each block of a tensor's rows, with the same block of the source, scaled as in the conversion."""
        shape = tensor.shape if isinstance(original.encoding, Dense) else original.shape
        blocks = row_blocks(name, tensor, self.kernels)
        original_blocks = row_blocks(name, Tensor(shape, original.encoding, original.extents), self.kernels)
        for (rows, actual), (_, expected) in zip(blocks, original_blocks, strict=True):
            yield actual, self._calibration.scale_trunk(name, rows, expected)

    def _expert_pairs(self, expert: Expert, original: Bank, expert_id: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each of an expert's matrices, with the same matrix of the source, scaled as in the conversion."""
        expected = Expert(original, expert_id, self.kernels)
        for i in PROJECTIONS:
            yield expert.matrix(i), self._calibration.scale_expert(original.layer, expert_id, i, expected.matrix(i))

    def _compare(self, what: str, pairs: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Sum the squared errors and the squared weights of (actual, expected) pairs. Too much error is a problem."""
        squares = [
            (sum_of_squares(actual.reshape(expected.shape) - expected), sum_of_squares(expected))
            for actual, expected in pairs
        ]
        sums = np.sum(squares, axis=0)
        if sums[0] > MAX_RELATIVE_ERROR**2 * sums[1]:
            self._report(f"{what} is not made from the source's: its error is {relative_error(sums):.0%}.")
        return sums

    def _advance(self, size: int) -> None:
        self._done_bytes += size
        self._progress(self._done_bytes, self._total_bytes)

    def _report(self, problem: str) -> None:
        self._on_fault(CheckpointError(problem))

    def _is_blank(self, name: str, tensor: Tensor) -> bool:
        """Other architectures add 1 to a norm's weights, so only a Kimi model's cannot be zeros."""
        is_norm = name.endswith(("layernorm.weight", "model.norm.weight")) and is_kimi(self.model.config)
        return not tensor.checksum and (files.is_blank(tensor.extents[0]) if is_norm else trunk.is_blank(tensor))


def _dimensions(bank: Bank) -> tuple[int, int, int]:
    return bank.count, bank.layout.width, bank.layout.inner


def _relative_error_or_none(sums: np.ndarray) -> float | None:
    """The relative error for these sums of squares, or None if nothing was compared."""
    return relative_error(sums) if sums.any() else None
