"""The conversion steps that encode the routed experts, one layer at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import Bank, waste
from mlx_kimi.checkpoint.waste_bank import WasteBank
from mlx_kimi.convert import rounding
from mlx_kimi.convert.journal import Piece, write_piece
from mlx_kimi.convert.settings import Settings
from mlx_kimi.convert.source import Source
from mlx_kimi.convert.steps import Step, StepContext
from mlx_kimi.convert.vq_encoder import ENTRIES, Encoder
from mlx_kimi.convert.weights import PROJECTIONS, Expert, relative_error, sum_of_squares
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.quants import VQ, ExpertLayout, Mxfp4, mxfp4, vq
from mlx_kimi.utils.units import round_up


@dataclass
class ExpertStep(Step):
    """Encodes one layer's experts into that layer's file. For VQ it also fits and writes the layer's codebooks."""

    source: Bank
    target: WasteBank
    settings: Settings

    def run(self, context: StepContext) -> tuple[list[Piece], float]:
        source = self.source
        encoder = Encoder(context.kernels, self.settings.effort, (self.settings.vq or VQ()).stages)
        sums = np.zeros(2)  # the sum of squared errors, and the sum of squared weights

        def read(expert_id: int) -> Expert:
            return Expert(source, expert_id, context.kernels)

        def calibrated(expert: Expert, expert_id: int, projection: int) -> np.ndarray:
            return context.calibration.scale_expert(source.layer, expert_id, projection, expert.matrix(projection))

        def fit_codebooks(projection: int) -> np.ndarray:
            count = min(self.settings.cb_sample, source.count)
            sample = (i * source.count // count for i in range(count))
            return encoder.fit((calibrated(read(expert_id), expert_id, projection) for expert_id in sample), count)

        def encode(expert_id: int) -> tuple[list[np.ndarray], float, float]:
            """An expert's encoded arrays, its sum of squared errors, and its sum of squared weights."""
            expert = read(expert_id)
            if source.layout == self.target.layout and not codebooks:  # MXFP4 to MXFP4 is a lossless copy.
                return expert.parts, 0.0, 1.0
            parts: list[np.ndarray] = []
            error = total = 0.0
            for projection in PROJECTIONS:
                matrix = calibrated(expert, expert_id, projection)
                if codebooks:
                    matrix_parts, matrix_error = encoder.encode(matrix, codebooks[projection])
                else:
                    matrix_parts, matrix_error = rounding.to_mxfp4(matrix)
                parts += matrix_parts
                error += matrix_error
                total += sum_of_squares(matrix)
            if not math.isfinite(error + total):
                raise UnsupportedError(f"Expert {expert_id} of layer {source.layer} has weights too large to encode.")
            return parts, error, total

        def records(threads: ThreadPoolExecutor) -> Iterator[bytes]:
            encoded = _parallel_map(threads, encode, source.count, context.jobs)
            for expert_id, (parts, error, total) in enumerate(encoded):
                sums[:] += error, total
                yield self.target.pack(expert_id, parts)
                context.advance(self.weight_count // source.count)

        codebooks: list[np.ndarray] = []
        # The generators do not own the threads, because a failed write leaves a generator suspended.
        with ThreadPoolExecutor(context.jobs) as threads:
            if isinstance(self.target.encoding, VQ):
                codebooks = list(_parallel_map(threads, fit_codebooks, len(PROJECTIONS), context.jobs))
            pieces = [write_piece(context.out / self.target.path, 0, records(threads), temporary=True)]
        if codebooks:
            pieces.append(self._write_codebooks(context.out, codebooks))
        return pieces, relative_error(sums)

    def _write_codebooks(self, out: Path, codebooks: list[np.ndarray]) -> Piece:
        """Write this layer's codebooks at their offset in the file that all layers share."""
        first = self.target.codebook_base
        records = [
            waste.CODEBOOK_HEADER.pack(b"WCBK", i % 65536, 4, vq.VECTOR, ENTRIES, 0) + codebook.tobytes()
            for i, codebook in enumerate(np.concatenate(codebooks), first)
        ]
        return write_piece(out / waste.CODEBOOKS, first * len(records[0]), records)


def _parallel_map(threads: ThreadPoolExecutor, work: Callable[[int], Any], count: int, jobs: int) -> Iterator[Any]:
    """Yield `work(i)` for each i in `range(count)`, in order. To bound memory, at most `jobs` calls run ahead."""
    running = deque(threads.submit(work, i) for i in range(min(jobs, count)))
    for i in range(jobs, count + jobs):
        result = running.popleft().result()
        if i < count:
            running.append(threads.submit(work, i))
        yield result


def plan(source: Source, banks: dict[int, Bank], settings: Settings) -> list[ExpertStep]:
    """One step for each layer that has routed experts."""
    encoding, unit = (settings.vq, vq.VECTOR) if settings.vq else (Mxfp4(), mxfp4.GROUP)
    steps = []
    for i, (layer, bank) in enumerate(sorted(banks.items())):
        layout = ExpertLayout.uniform(bank.layout.width, bank.layout.inner, encoding)
        if layout.width % unit or layout.inner % unit:
            raise UnsupportedError(
                f"{settings.experts} needs sizes that are multiples of {unit}, and the experts of layer {layer} are "
                f"{layout.inner} by {layout.width}. Run this model in place."
            )
        codebook_base = len(PROJECTIONS) * encoding.stages * i if isinstance(encoding, VQ) else 0
        target = WasteBank(layer, bank.count, layout, Path(f"experts-L{layer}.bin"), 0, codebook_base)
        target.stride = round_up(target.offsets[-1], 4096)
        step = ExpertStep(
            name=f"layer {layer}",
            shards=sorted(map(source.name_of, bank.files())),
            size=bank.count * target.stride,
            weight_count=bank.count * len(PROJECTIONS) * layout.width * layout.inner,
            source=bank,
            target=target,
            settings=settings,
        )
        steps.append(step)
    return steps
