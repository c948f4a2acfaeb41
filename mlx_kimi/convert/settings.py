"""The options that decide a conversion's bytes. A conversion is continued only with the same ones."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    experts: str = "vq3r"
    trunk_bits: str = "4"
    trunk_only: bool = False
    effort: int = 3
    cb_sample: int = 12
    calibrate: str | None = None  # the text itself

    @property
    def bits(self) -> int | None:
        return None if self.trunk_bits == "stored" else int(self.trunk_bits)

    def as_dict(self) -> dict[str, Any]:
        digest = self.calibrate and f"text {hashlib.sha256(self.calibrate.encode()).hexdigest()[:16]}"
        return asdict(self) | {"calibrate": digest}
