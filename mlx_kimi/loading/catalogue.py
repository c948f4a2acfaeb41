"""The catalogue: published builds that every command knows by a short name.

`catalogue.json` lists the largest model first, and each model's most accurate build first. Its figures are only for
planning. A build's real headers are read before it is downloaded.
"""

import functools
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from mlx_kimi import kernels
from mlx_kimi.experts.store import slot_size
from mlx_kimi.loading import registry
from mlx_kimi.loading.options import LoadOptions, PathLike
from mlx_kimi.memplan.encodings import EXPERT_ENCODINGS
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.quants import GGML, Encoding


@dataclass(frozen=True)
class PublishedBuild:
    """One entry of the catalogue."""

    name: str
    preset: str  # which gives the model's shapes
    repository: str
    build: str | None  # of a GGUF repository
    disk_bytes: int | None  # None for the size that the shapes and encodings give
    trunk: str  # its encoding
    experts: list[str]  # the encoding of all three matrices, or those of gate, up and down
    projector: str | None
    quality: str
    source: str  # where these facts were read
    is_mixed: bool = False  # whether some layers' experts have other encodings, so that their size is an average

    @property
    def address(self) -> str:
        return f"{self.repository}:{self.build}" if self.build else self.repository

    def footprint(self, options: LoadOptions) -> ModelFootprint:
        experts = tuple(map(_encoding, self.experts)) * (3 // len(self.experts))
        preset = registry.presets()[self.preset]._replace(trunk=_encoding(self.trunk), experts=experts)
        dtype = getattr(mx, options.activation_dtype)
        blueprint = registry.blueprint(preset.as_checkpoint(), kernels.reference_kernels(), dtype, options.kv_bits)
        footprint = blueprint.footprint()
        disk_bytes = self.disk_bytes or footprint.disk_bytes
        if self.is_mixed:
            average = footprint.expert_bytes + (disk_bytes - footprint.disk_bytes) // footprint.all_experts
            footprint = replace(footprint, expert_bytes=average, slot_bytes=slot_size(average, 1))
        return replace(footprint, disk_bytes=disk_bytes, convertible=footprint.convertible and not self.build)


def _encoding(name: str) -> Encoding:
    return EXPERT_ENCODINGS.get(name) or GGML[name.upper()]


@functools.cache
def builds() -> list[PublishedBuild]:
    entries = json.loads(Path(__file__).with_suffix(".json").read_text())["builds"]
    return [PublishedBuild(**entry) for entry in entries]


def find(model: object) -> PublishedBuild | None:
    """Returns the build that a name means, ignoring case, punctuation, the "Pro" of K3.1 and the "Flash" of V4."""

    def normalized(name: str) -> str:
        return re.sub(r"[-_. ]|pro$(?<=1.pro)|flash", "", name.lower())

    if not isinstance(model, str):
        return None
    return next((build for build in builds() if normalized(build.name) == normalized(model)), None)


def resolved(model: PathLike) -> PathLike:
    """Returns the Hub address for a name from the catalogue, unless that is a local path too. Others are unchanged."""
    build = find(model)
    return build.address if build and not os.path.lexists(model) else model
