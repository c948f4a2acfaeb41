"""Reading the whole of a model, and naming everything in it that is wrong."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi import checkpoint, kernels, text
from mlx_kimi.checkpoint import Bank, Checkpoint, Tensor, files, hashes, quantized_trunk, waste
from mlx_kimi.convert.calibration import Calibration
from mlx_kimi.convert.journal import Piece
from mlx_kimi.convert.weights import Expert, relative_error, row_blocks, squared
from mlx_kimi.errors import CheckpointError
from mlx_kimi.kernels.cases import conversion_cases
from mlx_kimi.kernels.check import self_check
from mlx_kimi.loading import registry
from mlx_kimi.quants import Dense
from mlx_kimi.text.tokenizer import IdsOnly
from mlx_kimi.utils import macos
from mlx_kimi.utils.awake import awake
from mlx_kimi.utils.units import Progress

WORST = 0.6  # relative error. The coarsest encoding has 0.35, and unrelated weights have 1.4.


@awake()
@macos.explaining_gpu_errors()
def verify(model: str, source: str | None, found: Callable[[str], None], progress: Progress) -> dict[str, Any]:
    """`found` is told each problem at once. One in the structure raises, since nothing can be read past it."""
    own, chosen = checkpoint.require_local(model), kernels.select("auto")
    own.require_whole()
    tokenizer = text.open_tokenizer(own.origin, own.config, registry.blueprint(own, chosen, mx.float32).vocab_size)
    if isinstance(tokenizer, IdsOnly):
        warnings.warn(tokenizer.absent, stacklevel=2)
    original = None if source is None else checkpoint.require_local(source)
    self_check(chosen, conversion_cases([*own.encodings(), *(original.encodings() if original else ())]))
    audit = _Audit(own, original, chosen, found, progress)
    hashed = audit.hashes()
    checksums = audit.checksums(checkpoint.local_path(model) or own.folder)
    errors = {
        "trunk": audit.trunk(),
        **{f"layer {layer}": audit.bank(bank) for layer, bank in sorted(own.banks.items())},
    }
    return {
        "format_version": 1,
        "ok": not audit.problems,
        "problems": audit.problems,
        "tensors": len(own.trunk) + len(own.vision),
        "experts": sum(bank.count for bank in own.banks.values()),
        "checksums": {"files": hashed, "experts": own.has_checksums, "trunk": checksums},
        "errors": {part: error for part, error in errors.items() if error is not None},
    }


class _Audit:
    def __init__(
        self,
        own: Checkpoint,
        source: Checkpoint | None,
        chosen: kernels.Kernels,
        found: Callable[[str], None],
        progress: Progress,
    ) -> None:
        self.own, self.source, self.kernels, self._found, self._progress = own, source, chosen, found, progress
        self.problems: list[str] = []
        self._tensors, self._calibration = own.trunk | own.vision, Calibration.read(own.folder)
        self._hashes = hashes.published(own.folder)
        self._done, self._total = 0, sum(x.size for tensor in self._tensors.values() for x in tensor.extents)
        self._total += sum(bank.count * bank.layout.nbytes for bank in own.banks.values())
        self._total += sum((own.folder / name).stat().st_size for name in self._hashes if (own.folder / name).exists())

    def hashes(self) -> int:
        for name, expected in sorted(self._hashes.items()):
            with self._noting():
                if not hashes.matches(self.own.folder / name, expected, self._advance):
                    raise CheckpointError(f"{self.own.folder / name} does not match the Hub's hash.")
        return len(self._hashes)

    def checksums(self, folder: Path) -> bool:
        """Of the trunk and the codebooks, which only our own converter records."""
        path = next(
            (folder / name for name in (quantized_trunk.MANIFEST, waste.MANIFEST) if (folder / name).exists()), None
        )
        manifest, pieces = files.read_json(path) if path else {}, {}
        with files.parsing(path or folder):
            for entry in (entry for entry in manifest.get("trunk", ()) if "crc32" in entry):
                pieces[entry["name"]] = Piece(waste.TRUNK, entry["off"], entry["bytes"], entry["crc32"])
            for layer, entry in manifest.get("layers", {}).items():
                if "codebooks_crc32" in entry:
                    size = waste.CODEBOOK_HEADER.size + self.own.banks[int(layer)].codebooks[0][0].nbytes
                    place = entry["codebook_base"] * size, 9 * size
                    pieces[f"a codebook of layer {layer}"] = Piece(waste.CODEBOOKS, *place, entry["codebooks_crc32"])
        for name, piece in pieces.items():
            with self._noting():
                if not piece.is_intact(folder):
                    raise CheckpointError(f"{folder / piece.file}: {name} fails its checksum.")
        return bool(pieces)

    def trunk(self) -> float | None:
        sums, others = np.zeros(2), self.source.trunk | self.source.vision if self.source else {}
        for name, tensor in self._tensors.items():
            with self._noting():
                blocks, other = row_blocks(name, tensor, self.kernels), others.get(name)
                rearranged = tensor.restore or name.endswith(("k_b_proj.weight", "v_b_proj.weight"))
                if self.source is None or rearranged:  # there is nothing to compare it with
                    for _ in blocks:
                        pass
                elif other is None or math.prod(other.shape) != math.prod(tensor.shape):
                    raise CheckpointError(f"{self.source.folder} has no {name} of this size.")
                else:
                    shape = tensor.shape if isinstance(other.encoding, Dense) else other.shape
                    wanted = row_blocks(name, Tensor(shape, other.encoding, other.extents), self.kernels)
                    pairs = zip(blocks, wanted, strict=True)
                    sums += self._compare(
                        name, ((a, self._calibration.trunk(name, rows, b)) for (rows, a), (_, b) in pairs)
                    )
            self._advance(sum(extent.size for extent in tensor.extents))
        return _relative(sums)

    def bank(self, bank: Bank) -> float | None:
        sums, other = np.zeros(2), self.source.banks.get(bank.layer) if self.source else None
        sizes = {(b.count, b.layout.width, b.layout.inner) if b else None for b in (bank, other)}
        if self.source and len(sizes) > 1:
            with self._noting():
                raise CheckpointError(f"{self.source.folder} has no experts of this shape in layer {bank.layer}.")
            other = None
        if not all(np.isfinite(np.asarray(book)).all() for book in bank.codebooks):
            with self._noting():
                raise CheckpointError(
                    f"{self.own.folder / waste.CODEBOOKS}: those of layer {bank.layer} are not finite."
                )
        for number in range(bank.count):
            with self._noting():
                expert = Expert(bank, number, self.kernels)
                if other:
                    wanted = Expert(other, number, self.kernels)
                    pairs = (
                        (expert.matrix(i), self._calibration.expert(bank.layer, number, i, wanted.matrix(i)))
                        for i in range(3)
                    )
                    sums += self._compare(
                        f"{bank.record(number).reads[0].path}: expert {number} of layer {bank.layer}", pairs
                    )
                elif not self.own.has_checksums:
                    for which in range(3):
                        expert.matrix(which)
            self._advance(bank.layout.nbytes)
        return _relative(sums)

    def _compare(self, what: str, pairs: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        sums = np.sum([(squared(got.reshape(wanted.shape) - wanted), squared(wanted)) for got, wanted in pairs], axis=0)
        if sums[0] > WORST**2 * sums[1]:
            with self._noting():
                raise CheckpointError(f"{what} is not made from the source's: its error is {_relative(sums):.0%}.")
        return sums

    def _advance(self, size: int) -> None:
        self._done += size
        self._progress(self._done, self._total)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.problems.append(str(error).removesuffix(f" {files.AGAIN}"))
            self._found(self.problems[-1])


def _relative(sums: np.ndarray) -> float | None:
    """None if nothing was compared."""
    return relative_error(sums) if sums.any() else None
