"""Opening the image files that cameras and Macs save, within limits on their size. Pixels are decoded on demand."""

import base64
import binascii
import io
import os
import struct
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from mlx_kimi.errors import InputError
from mlx_kimi.utils.paths import expanded

MAX_PIXELS = 89_000_000
MAX_BYTES = 2**29
# The formats that are opened, each with a bound on the bytes that its decoder holds for a pixel. Pillow would
# run external programs to decode some of the others.
_DECODER_BYTES = {"JPEG": 4, "PNG": 4, "WEBP": 17, "TIFF": 12, "GIF": 4, "BMP": 4, "AVIF": 13, "HEIF": 11}
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
# Pillow modes that exist only in memory, each with the mode that a file would have in its place.
_FILE_MODES = {"HSV": "RGB", "RGBa": "RGBA", "La": "LA"}
# Formats whose extra frames are depth maps or previews, and not an animation.
_FORMATS_WITH_EXTRA_FRAMES = ("MPO", "HEIF")
# What makes an image upright, for each EXIF orientation. From 5 on, the width and the height change places.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageFile:
    """An image that is given as a path, a data URL, bytes or a PIL image. Making one reads only its header.

    A file stays open, so it may be deleted before it is decoded. A web URL is never fetched.
    """

    def __init__(self, source: object) -> None:
        source = source.get("url") if isinstance(source, Mapping) else source
        is_path = isinstance(source, str | os.PathLike) and not str(source).startswith("data:")
        self.name = f"The image {source}" if is_path else "The image"
        self._source = source if isinstance(source, Image.Image) else _open(source)
        self.file_size = 0
        if not isinstance(self._source, Image.Image):
            weakref.finalize(self, self._source.close)
            self.file_size = self._source.seek(0, os.SEEK_END)
        if self.file_size > MAX_BYTES:
            raise InputError(f"{self.name} is larger than the limit of {MAX_BYTES:,} bytes. Export a smaller copy.")
        with self._opened() as image:
            width, height = image.size
            if not 0 < width * height <= MAX_PIXELS:
                raise InputError(f"{self.name} has {width}x{height} pixels, and the limit is {MAX_PIXELS:,}.")
            if image is source:
                image.load()  # A PNG's EXIF data may follow its pixels.
            self._orientation = _orientation(image)
            self.size = (height, width) if self._orientation >= 5 else (width, height)  # upright
            self.is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
            self._format = "JPEG" if image.format == "MPO" else image.format
            self._is_progressive = bool(image.info.get("progressive"))

    def decode(self, reduction: int = 1) -> Image.Image:
        """Returns the upright image, with 8 bits for each channel. A JPEG is made 2, 4 or 8 times smaller if asked."""
        with self._opened() as image:
            if reduction > 1 and image is not self._source:
                image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
            image.load()
            if self._orientation in _TRANSPOSITIONS:
                image = image.transpose(_TRANSPOSITIONS[self._orientation])
            return _to_eight_bits(image, self.name)

    def decoding_bytes(self, reduction: int = 1) -> int:
        """Returns the most memory that `decode` takes, with that of the copies that another colour mode needs."""
        all_pixels = self.size[0] * self.size[1]
        is_given = isinstance(self._source, Image.Image)
        pixels = all_pixels // reduction**2 if self._format == "JPEG" and not is_given else all_pixels
        copies = 4 * (self._orientation > 1) + (0 if self.is_plain else 8)
        coefficients = 8 * all_pixels if self._is_progressive else 0
        decoder = 0 if is_given else _DECODER_BYTES[str(self._format)]
        return self.file_size + coefficients + pixels * (decoder + copies)

    def contents(self) -> bytes:
        """Returns a lossless copy of the image as a file's bytes."""
        if not isinstance(self._source, Image.Image):
            self._source.seek(0)
            return self._source.read()
        image = self.decode()
        file = io.BytesIO()
        image.save(file, "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF", exif=b"")
        return file.getvalue()

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        """Yields the image with its header parsed, and turns Pillow's errors in the block into an `InputError`."""
        try:
            yield self._source if isinstance(self._source, Image.Image) else _parse(self._source, self.name)
        except InputError:
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            message = f"{self.name} has more than the limit of {MAX_PIXELS:,} pixels. Export a smaller copy."
            raise InputError(message) from error
        except Exception as error:  # Each decoder raises different types of exception.
            raise InputError(f"{self.name} is damaged or cut short ({error}). Save it again.") from error


def url_bytes(url: str) -> bytes:
    """Returns the contents of a data URL."""
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except (binascii.Error, ValueError) as error:
        raise InputError(f"The image's data URL is not valid base64 ({error}).") from error


def _open(source: object) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and source.startswith("data:"):
        return io.BytesIO(url_bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An image is a path, bytes, a data URL or a PIL image, not {type(source).__name__}.")
    if str(source).startswith(("http://", "https://")):
        raise InputError(f"Images are not fetched. Download {source} and give its path.")
    try:
        file = expanded(source).open("rb")
        if file.seekable():
            return file
        with file:  # It is a pipe.
            return io.BytesIO(file.read(MAX_BYTES + 1))
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the image {source}: {getattr(error, 'strerror', error)}.") from error


def _parse(file: BinaryIO, name: str) -> Image.Image:
    """Open an image file without decoding its pixels yet. Unknown formats and animations are refused."""
    file.seek(0)
    start = file.read(12)
    if start[4:8] == b"ftyp" and start[8:] in _HEIC_BRANDS:
        try:
            import pillow_heif
        except ImportError as error:
            raise InputError(f"{name} is HEIC. Install mlx-kimi[heic], or export it as JPEG.") from error
        pillow_heif.register_heif_opener()
    Image.init()
    try:
        image = Image.open(file, formats=[kind for kind in _DECODER_BYTES if kind in Image.OPEN])
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not JPEG, PNG, WebP, HEIC, AVIF, TIFF, GIF or BMP. Export it as PNG.") from error
    if getattr(image, "is_animated", False) and image.format not in _FORMATS_WITH_EXTRA_FRAMES:
        raise InputError(f"{name} has several frames or pages, and the model sees still images. Export one of them.")
    if image.format == "PNG":
        image.info.update(_png_exif(file))
    return image


def _png_exif(file: BinaryIO) -> dict[str, bytes]:
    """Returns a PNG's EXIF data as Pillow names it. If that follows the pixels, Pillow would decode them to find it."""
    file.seek(8)
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        if kind == b"eXIf":
            return {"exif": file.read(min(length, 2**20))}
        if kind == b"IEND":
            break
        file.seek(length + 4, os.SEEK_CUR)
    return {}


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation that is left to apply once Pillow has decoded the image. It turns a TIFF itself."""
    with suppress(Exception):  # Damaged EXIF data is no reason to refuse the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSITIONS and image.format != "TIFF":
            return int(orientation)
    return 1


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
