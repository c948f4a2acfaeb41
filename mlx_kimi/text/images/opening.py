"""Opening the image files that cameras and Macs save, within limits on their size."""

import base64
import binascii
import io
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps

from mlx_kimi.errors import InputError
from mlx_kimi.utils.paths import expanded

MAX_PIXELS = 89_000_000
MAX_BYTES = 2**29
# Only these formats are opened, because Pillow runs external programs to decode some of the others.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# Pillow modes that exist only in memory, each with the mode that a file would have in its place.
_FILE_MODES = {"HSV": "RGB", "RGBa": "RGBA", "La": "LA"}
# Formats whose extra frames are depth maps or previews, and not an animation.
_FORMATS_WITH_EXTRA_FRAMES = ("MPO", "HEIF")


def file_bytes(source: object) -> bytes:
    """The contents of an image file that is given as a path, a data URL or bytes. A web URL is never fetched."""
    if isinstance(source, Mapping):
        source = source.get("url")
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(";base64,")[2])
        except (binascii.Error, ValueError) as error:
            raise InputError(f"The image's data URL is not valid base64 ({error}).") from error
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An image is a path, bytes, a data URL or a PIL image, not {type(source).__name__}.")
    if str(source).startswith(("http://", "https://")):
        raise InputError(f"Images are not fetched. Download {source} and give its path.")
    try:
        with expanded(source).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the image {source}: {getattr(error, 'strerror', error)}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"The image {source} is larger than the limit of {MAX_BYTES:,} bytes. Export a smaller copy.")
    return data


def open_image(source: object) -> Image.Image:
    """Decode a path, a data URL, bytes or a PIL image into an upright image with 8 bits for each channel."""
    is_path = isinstance(source, str | os.PathLike) and not str(source).startswith("data:")
    name = f"The image {source}" if is_path else "The image"
    with _decoding(name):
        image = source if isinstance(source, Image.Image) else _parse(file_bytes(source), name)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise InputError(f"{name} has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}.")
        image.load()
        with suppress(Exception):  # Damaged EXIF data is no reason to refuse the pixels.
            image = ImageOps.exif_transpose(image)
        return _to_eight_bits(image, name)


def pixel_count(data: bytes) -> int:
    """The number of pixels in an image file, read from its header without decoding the image."""
    with _decoding("The image"):
        return math.prod(_parse(data, "The image").size)


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Turn Pillow's errors into an `InputError` about the image called `name`, and silence its warnings."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of odd EXIF data, and of sizes that are checked here.
            yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Export a smaller copy.") from error
    except Exception as error:  # Each decoder raises different types of exception.
        raise InputError(f"{name} is damaged or cut short ({error}). Save it again.") from error


def _parse(data: bytes, name: str) -> Image.Image:
    """Open an image file without decoding its pixels yet. Unknown formats and animations are refused."""
    if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS:
        try:
            import pillow_heif
        except ImportError as error:
            raise InputError(f"{name} is HEIC. Install mlx-kimi[heic], or export it as JPEG.") from error
        pillow_heif.register_heif_opener()
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not JPEG, PNG, WebP, HEIC, AVIF, TIFF, GIF or BMP. Export it as PNG.") from error
    if getattr(image, "is_animated", False) and image.format not in _FORMATS_WITH_EXTRA_FRAMES:
        raise InputError(f"{name} has several frames or pages, and the model sees still images. Export one of them.")
    return image


def _to_eight_bits(image: Image.Image, name: str) -> Image.Image:
    """Convert an image to a file's mode with 8 bits for each channel.

    Pillow reduces 16-bit colour to 8 bits itself, but it would clip 16-bit grey to white.
    """
    if image.mode in _FILE_MODES:
        return image.convert(_FILE_MODES[image.mode])
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise InputError(
            f"{name} has 32-bit or floating-point pixels, whose white is unknown. Export it with 8 or 16 bits."
        )
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def as_file(source: object) -> bytes:
    """A lossless copy of an image as a file's bytes, which stays valid if `source` is later changed or deleted."""
    if not isinstance(source, Image.Image):
        return file_bytes(source)
    image = open_image(source)
    file = io.BytesIO()
    image.save(file, "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF", exif=b"")
    return file.getvalue()
