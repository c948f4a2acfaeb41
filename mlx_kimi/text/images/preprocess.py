"""K3's image preprocessing: resize in the file's own mode, lay over a chessboard, pad, normalize and cut."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.configs.vision import MERGE
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.utils.units import round_up

CONFIG, WASTE_CONFIG = "preprocessor_config.json", "vision.json"


@dataclass(frozen=True, eq=False)
class PromptImage:
    size: tuple[int, int]  # the upright original's width and height, which the prompt states
    pixels: np.ndarray  # uint8 [height, width, 3], padded to whole tokens
    preprocessor: "Preprocessor"

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        return len(self.pixels) // self.preprocessor.patch_size, self.pixels.shape[1] // self.preprocessor.patch_size

    @property
    def tokens(self) -> int:
        return math.prod(self.grid) // MERGE**2

    @cached_property
    def key(self) -> int:
        """Stands for its content among token ids, which are never negative."""
        digest = hashlib.sha256(repr(self.pixels.shape).encode())
        digest.update(self.pixels.data)
        return -1 - int.from_bytes(digest.digest()[:8]) // 2

    def patches(self) -> np.ndarray:
        """Float32 [rows · columns, channel · y · x]."""
        own, (rows, columns) = self.preprocessor, self.grid
        cut = self.pixels.reshape(rows, own.patch_size, columns, own.patch_size, 3).transpose(0, 2, 4, 1, 3)
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (own.image_mean, own.image_std))
        values = np.ascontiguousarray(cut, np.float32)
        values /= 255 * std
        values -= mean / std
        return values.reshape(rows * columns, -1)


@dataclass(frozen=True)
class Preprocessor:
    """The defaults are the release's, for a container that kept only some of its settings."""

    patch_size: int = 14
    in_patch_limit: int = 65536
    patch_limit_on_one_side: int = 512
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    square: int = 8
    shades: tuple[int, int] = (255, 180)  # of the chessboard, from its top left

    @classmethod
    def read(cls, folder: Path) -> "Preprocessor":
        path = next((folder / name for name in (CONFIG, WASTE_CONFIG) if (folder / name).exists()), None)
        if path is None:
            return cls()
        with files.parsing(path):
            given = files.read_json(path)
            return cls.from_dict(given["media_proc_cfg"] if path.name == CONFIG else given, path)

    @classmethod
    def from_dict(cls, given: dict[str, Any], path: Path) -> "Preprocessor":
        with files.parsing(path):
            board = given.get("transparent_bg_config") or {}
            stage, pattern = given.get("transparent_bg_fill_stage", "after_resize"), board.get("pattern", "chessboard")
            merge = given.get("merge_kernel_size", MERGE)
            if (stage, pattern, given.get("fixed_output_tokens")) != (
                "after_resize",
                "chessboard",
                None,
            ) or merge not in (MERGE, [MERGE] * 2):
                raise UnsupportedError(f"{path} asks for other preprocessing than K3's, which mlx_kimi does not do.")
            shades = int(board.get("chessboard_white_value", 255)), int(board.get("chessboard_gray_value", 180))
            counts: dict[str, Any] = {
                "square": int(board.get("chessboard_square_size", 8)),
                **{k: int(given[k]) for k in ("patch_size", "in_patch_limit", "patch_limit_on_one_side") if k in given},
            }
            levels: dict[str, Any] = {k: tuple(map(float, given[k])) for k in ("image_mean", "image_std") if k in given}
            own = cls(
                **counts, **levels, shades=shades if board.get("chessboard_square_on_top_left", True) else shades[::-1]
            )
            if min(*counts.values(), *own.image_std) <= 0 or {len(own.image_mean), len(own.image_std)} != {3}:
                raise ValueError("its sizes, means or deviations are unusable")
        return own

    def resized(self, width: int, height: int, max_tokens: int | None = None) -> tuple[int, int]:
        """Never enlarged."""
        patch, side, cell = self.patch_size, self.patch_limit_on_one_side * self.patch_size, MERGE * self.patch_size

        def scaled(scale: float) -> tuple[int, int]:
            return min(max(1, int(width * scale)), side), min(max(1, int(height * scale)), side)

        patches = max(1, width // patch) * max(1, height // patch)
        size = scaled(min(1, math.sqrt(self.in_patch_limit / patches), side / width, side / height))
        while max_tokens and -(-size[0] // cell) * -(-size[1] // cell) > max_tokens:  # a row or a column fewer
            size = scaled(
                max(
                    (round_up(new, cell) - cell + 0.5) / old
                    for new, old in zip(size, (width, height), strict=True)
                    if new > cell
                )
            )
        return size

    def __call__(self, source: object, max_tokens: int | None = None) -> PromptImage:
        from PIL import Image  # only prompts with images wait for it

        from mlx_kimi.text.images.opening import open_image

        original = open_image(source)
        image = original.resize(self.resized(*original.size, max_tokens), Image.Resampling.BICUBIC)
        if image.mode != "RGB" and image.has_transparency_data:
            pixels = self._over_chessboard(np.asarray(image.convert("RGBA")))
        else:
            pixels = np.asarray(image.convert("RGB"))
        padding = [(0, -length % (MERGE * self.patch_size)) for length in pixels.shape[:2]]
        return PromptImage(original.size, np.pad(pixels, [*padding, (0, 0)]), self)

    def _over_chessboard(self, rgba: np.ndarray) -> np.ndarray:
        y, x = np.ogrid[: len(rgba), : rgba.shape[1]]
        board = np.array(self.shades, np.float32)[(x // self.square + y // self.square) % 2, None]
        alpha = rgba[..., 3:] / np.float32(255)
        return (alpha * rgba[..., :3] + (1 - alpha) * board).astype(np.uint8)
