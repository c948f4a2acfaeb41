"""Writing one layer's experts as a bank, with its codebooks."""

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
from mlx_kimi.convert.steps import Step, Workshop
from mlx_kimi.convert.vq_encoder import ENTRIES, STAGES, Encoder
from mlx_kimi.convert.weights import Expert, relative_error, squared
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.quants import VQ, ExpertLayout, Mxfp4, mxfp4, vq
from mlx_kimi.utils.units import round_up


@dataclass
class ExpertStep(Step):
    source: Bank
    target: WasteBank
    settings: Settings

    def run(self, shop: Workshop) -> tuple[list[Piece], float]:
        source, encoder, sums = self.source, Encoder(shop.kernels, self.settings.effort), np.zeros(2)

        def weights(expert: Expert, number: int, which: int) -> np.ndarray:
            return shop.calibration.expert(source.layer, number, which, expert.matrix(which))

        def fit(which: int) -> np.ndarray:
            count = min(self.settings.cb_sample, source.count)
            numbers = (i * source.count // count for i in range(count))
            return encoder.fit((weights(Expert(source, n, shop.kernels), n, which) for n in numbers), count)

        def encode(number: int) -> tuple[list[np.ndarray], float, float]:
            expert, parts, error, total = Expert(source, number, shop.kernels), list[np.ndarray](), 0.0, 0.0
            if source.layout == self.target.layout and not books:
                return expert.parts, 0.0, 1.0
            for which in range(3):
                matrix = weights(expert, number, which)
                own, own_error = encoder.encode(matrix, books[which]) if books else rounding.to_mxfp4(matrix)
                parts, error, total = parts + own, error + own_error, total + squared(matrix)
            if not math.isfinite(error + total):
                raise UnsupportedError(f"Expert {number} of layer {source.layer} has weights too large to encode.")
            return parts, error, total

        def records() -> Iterator[bytes]:
            for number, (parts, *squares) in enumerate(_in_order(encode, source.count, shop.jobs)):
                sums[:] += squares
                yield self.target.pack(number, parts)
                shop.advance(self.weights // source.count)

        books = list(_in_order(fit, 3, shop.jobs)) if isinstance(self.target.encoding, VQ) else []
        pieces = [write_piece(shop.out / self.target.path, 0, records(), draft=True)]
        if books:
            base, stages = self.target.codebook_base, np.concatenate(books)
            header = waste.CODEBOOK_HEADER.pack
            packed = [
                header(b"WCBK", i % 65536, 4, vq.VECTOR, ENTRIES, 0) + b.tobytes() for i, b in enumerate(stages, base)
            ]
            pieces.append(write_piece(shop.out / waste.CODEBOOKS, base * len(packed[0]), packed))
        return pieces, relative_error(sums)


def _in_order(work: Callable[[int], Any], count: int, jobs: int) -> Iterator[Any]:
    """Never more than `jobs` results are held."""
    with ThreadPoolExecutor(jobs) as threads:
        running = deque(threads.submit(work, i) for i in range(min(jobs, count)))
        for i in range(jobs, count + jobs):
            result = running.popleft().result()
            if i < count:
                running.append(threads.submit(work, i))
            yield result


def plan(source: Source, banks: dict[int, Bank], settings: Settings) -> list[ExpertStep]:
    encoding, unit = (VQ(), vq.VECTOR) if settings.experts == "vq3r" else (Mxfp4(), mxfp4.GROUP)
    steps = []
    for i, (layer, bank) in enumerate(sorted(banks.items())):
        layout = ExpertLayout.all_in(bank.layout.width, bank.layout.inner, encoding)
        if layout.width % unit or layout.inner % unit:
            raise UnsupportedError(
                f"{settings.experts} needs sizes that are multiples of {unit}, and the experts of layer {layer} are "
                f"{layout.inner} by {layout.width}. Run this model in place."
            )
        base = 3 * STAGES * i if isinstance(encoding, VQ) else 0
        target = WasteBank(layer, bank.count, layout, Path(f"experts-L{layer}.bin"), 0, base)
        target.stride = round_up(target.offsets[-1], 4096)
        sizes = bank.count * target.stride, bank.count * 3 * layout.width * layout.inner
        steps.append(
            ExpertStep(f"layer {layer}", sorted(map(source.name_of, bank.files())), *sizes, bank, target, settings)
        )
    return steps
