"""Image preprocessing, for K3 and GLM-5.2.

An image is resized in its original colour mode, composited over a chessboard if it has transparency, padded to whole
tokens, normalized, and cut into patches. For GLM-5.2 it is first converted to RGB, which drops its transparency.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mlx_kimi.checkpoint import files, hashes
from mlx_kimi.configs.vision import MERGE
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.utils.units import ceil_div, round_up

if TYPE_CHECKING:
    from mlx_kimi.text.images.opening import ImageFile

_MAX_WHOLE_PIXELS = 2**24
CONFIG = "preprocessor_config.json"  # the file with the settings, in a release
WASTE_CONFIG = "vision.json"  # the file with some of the settings, in a container


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image in a prompt. It holds no pixels: `key` and `patches` each decode them, in `decoding_bytes` of memory."""

    file: "ImageFile"
    resized: tuple[int, int]  # the width and height that the vision tower gets, before padding
    preprocessor: "Preprocessor"
    reduction: int = 1  # how many times smaller than the original it may be decoded

    @property
    def size(self) -> tuple[int, int]:
        """The upright original's width and height, which the prompt states."""
        return self.file.size

    @property
    def description(self) -> str:
        return f"{self.file.name}, of {self.size[0]}x{self.size[1]} pixels,"

    @property
    def grid(self) -> tuple[int, int]:
        """The number of rows and the number of columns of patches, once the image is padded to whole tokens."""
        columns, rows = (MERGE * ceil_div(length, MERGE * self.preprocessor.patch_size) for length in self.resized)
        return rows, columns

    @property
    def decoding_bytes(self) -> int:
        half_resized = 4 * self.resized[0] * self.size[1] // self.reduction  # Pillow resizes one side at a time.
        per_resized_pixel = 12 if self.file.is_plain else 64
        return self.file.decoding_bytes(self.reduction) + half_resized + per_resized_pixel * math.prod(self.resized)

    @property
    def pixels(self) -> np.ndarray:
        """Decodes, resizes and pads the image: uint8 [height, width, 3]."""
        from PIL import Image

        image = self.file.decode(self.reduction)
        if self.preprocessor.drops_alpha and image.mode != "RGB":
            image = Image.merge("RGB", image.convert("RGBA").split()[:3])
        image = image.resize(self.resized, Image.Resampling.BICUBIC)
        if image.mode != "RGB" and image.has_transparency_data:
            pixels = self.preprocessor.over_chessboard(np.asarray(image.convert("RGBA")))
        else:
            pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        padding = [(0, -length % (MERGE * self.preprocessor.patch_size)) for length in pixels.shape[:2]]
        return np.pad(pixels, [*padding, (0, 0)])

    @property
    def tokens(self) -> int:
        """The number of prompt positions that the image takes. Each square of MERGE by MERGE patches takes one."""
        return math.prod(self.grid) // MERGE**2

    @cached_property
    def key(self) -> int:
        """A hash of the pixels, for prefix cache keys. It is negative, so that it never equals a token id."""
        return self._hash(self.pixels)

    @property
    def has_key(self) -> bool:
        return "key" in vars(self)

    def _hash(self, pixels: np.ndarray) -> int:
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(pixels.data)
        if path := self.preprocessor.projector_path:
            digest.update(hashes.fingerprint(Path(path)).encode())
        return -1 - int.from_bytes(digest.digest()[:8]) // 2

    def patches(self) -> np.ndarray:
        """The normalized pixels with one patch in each row: float32 [rows · columns, channel · y · x]."""
        rows, columns = self.grid
        size = self.preprocessor.patch_size
        mean = np.array(self.preprocessor.image_mean, np.float32)[:, None, None]
        std = np.array(self.preprocessor.image_std, np.float32)[:, None, None]
        pixels = self.pixels
        if self.has_key and self._hash(pixels) != self.key:
            raise InputError(f"{self.file.name} has changed since its prompt was given. Give the prompt again.")
        patches = pixels.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3)
        values = np.ascontiguousarray(patches, np.float32)
        values /= 255 * std
        values -= mean / std
        return values.reshape(rows * columns, -1)


@dataclass(frozen=True)
class Preprocessor:
    """A model's image settings. Call an instance on an image to get a `PromptImage`.

    The defaults are those of K3's release, because a container may have kept only some of the settings.
    """

    patch_size: int = 14
    in_patch_limit: int = 65536
    patch_limit_on_one_side: int = 512
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    square_size: int = 8  # the side, in pixels, of a square of the chessboard behind transparent images
    shades: tuple[int, int] = (255, 180)  # the chessboard's two grey levels, the top left square's first
    drops_alpha: bool = False
    projector_path: str = (
        ""  # of a projector that the model's fingerprint leaves out, so that images' keys must have it
    )

    @classmethod
    def read(cls, folder: Path) -> "Preprocessor":
        """Read the settings in a model's folder. If it has no settings file, the defaults are used."""
        path = next((folder / name for name in (CONFIG, WASTE_CONFIG) if (folder / name).exists()), None)
        if path is None:
            return cls()
        with files.parsing(path):
            given = files.read_json(path)
            return cls.from_dict(given["media_proc_cfg"] if path.name == CONFIG else given, path)

    @classmethod
    def from_dict(cls, given: dict[str, Any], path: Path) -> "Preprocessor":
        """Build the settings from a `media_proc_cfg` object. Errors name `path` as the file that it came from."""
        with files.parsing(path):
            board = given.get("transparent_bg_config") or {}
            supported = (
                board.get("pattern", "chessboard") == "chessboard"
                and given.get("transparent_bg_fill_stage", "after_resize") == "after_resize"
                and given.get("fixed_output_tokens") is None
                and given.get("merge_kernel_size", MERGE) in (MERGE, [MERGE, MERGE])
            )
            if not supported:
                raise UnsupportedError(f"{path} asks for other preprocessing than K3's, which mlx_kimi does not do.")
            shades = int(board.get("chessboard_white_value", 255)), int(board.get("chessboard_gray_value", 180))
            if not board.get("chessboard_square_on_top_left", True):
                shades = shades[::-1]
            sizes: dict[str, Any] = {"square_size": int(board.get("chessboard_square_size", 8))}
            for key in ("patch_size", "in_patch_limit", "patch_limit_on_one_side"):
                if key in given:
                    sizes[key] = int(given[key])
            normalization: dict[str, Any] = {
                key: tuple(map(float, given[key])) for key in ("image_mean", "image_std") if key in given
            }
            projector = {key: given[key] for key in ("drops_alpha", "projector_path") if key in given}
            result = cls(**sizes, **normalization, **projector, shades=shades)
            if min(*sizes.values(), *result.image_std) <= 0 or {len(result.image_mean), len(result.image_std)} != {3}:
                raise ValueError("its sizes, means or deviations are unusable")
        return result

    def resized(self, width: int, height: int, max_tokens: int | None = None) -> tuple[int, int]:
        """The width and height at which an image fits the patch limits and `max_tokens`. It is never enlarged."""
        max_side = self.patch_limit_on_one_side * self.patch_size
        token_side = MERGE * self.patch_size  # the side, in pixels, of the square that becomes one token

        def scaled(scale: float) -> tuple[int, int]:
            return min(max(1, int(width * scale)), max_side), min(max(1, int(height * scale)), max_side)

        patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        size = scaled(min(1, math.sqrt(self.in_patch_limit / patches), max_side / width, max_side / height))
        while max_tokens and ceil_div(size[0], token_side) * ceil_div(size[1], token_side) > max_tokens:
            # Shrink just enough to lose one row or one column of tokens.
            scales = [
                (round_up(length, token_side) - token_side + 0.5) / original
                for length, original in zip(size, (width, height), strict=True)
                if length > token_side
            ]
            size = scaled(max(scales))
        return size

    def __call__(self, source: object, max_tokens: int | None = None) -> PromptImage:
        """Sizes an image that is given as a path, a data URL, bytes or a PIL image, from its header."""
        from mlx_kimi.text.images.opening import ImageFile  # Imported here, so that only images wait for Pillow.

        file = ImageFile(source)
        size = self.resized(*file.size, max_tokens)
        # A very large photo that `max_tokens` shrinks need not be decoded whole. Twice the final size looks the same.
        may_reduce = size != self.resized(*file.size) and math.prod(file.size) > _MAX_WHOLE_PIXELS
        shrinkage = min(original / final for original, final in zip(file.size, size, strict=True))
        reduction = next((factor for factor in (8, 4, 2) if may_reduce and 2 * factor <= shrinkage), 1)
        return PromptImage(file, size, self, reduction)

    def over_chessboard(self, rgba: np.ndarray) -> np.ndarray:
        y, x = np.ogrid[: len(rgba), : rgba.shape[1]]
        board = np.array(self.shades, np.float32)[(x // self.square_size + y // self.square_size) % 2, None]
        alpha = rgba[..., 3:] / np.float32(255)
        return (alpha * rgba[..., :3] + (1 - alpha) * board).astype(np.uint8)
