"""The options that determine what a conversion writes."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

from mlx_kimi.checkpoint.quantized_trunk import METHOD
from mlx_kimi.quants import VQ


@dataclass(frozen=True)
class Settings:
    """The options that determine a conversion's output. A conversion can be resumed only with the same settings."""

    experts: str = "vq3r"  # the experts' encoding: "vq3r", "vq2r" or "mxfp4"
    trunk_bits: str = "4"  # bits per trunk weight, or "stored" to keep the source's precision
    trunk_only: bool = False  # whether to save only a quantized trunk, and leave the experts in the source
    effort: int = 3  # an index into `vq_encoder.EFFORTS`
    cb_sample: int = 12  # the number of experts in each layer that its codebooks are fitted on
    calibrate: str | None = None  # the calibration text itself, and not its path
    trunk_method: int = METHOD  # not an option: a conversion is finished with the method that it began with

    @property
    def vq(self) -> VQ | None:
        """The experts' vector quantization, or None for MXFP4."""
        return {"vq3r": VQ(3), "vq2r": VQ(2)}.get(self.experts)

    @property
    def bits(self) -> int | None:
        """`trunk_bits` as a number, or None if the trunk keeps the source's precision."""
        return None if self.trunk_bits == "stored" else int(self.trunk_bits)

    def as_dict(self) -> dict[str, Any]:
        """The settings as the journal and the manifest store them, with a hash in place of the calibration text."""
        digest = self.calibrate and f"text {hashlib.sha256(self.calibrate.encode()).hexdigest()[:16]}"
        return asdict(self) | {"calibrate": digest}
