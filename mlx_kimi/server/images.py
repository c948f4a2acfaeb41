"""A request's images. Only their data is taken, so that no request can name a file or an address."""

import math

from mlx_kimi.errors import InputError
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.validation import Json
from mlx_kimi.text.images.opening import ImageFile, url_bytes

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * 10**6
MAX_PIXELS = 50 * 10**6


class Images:
    """Takes one request's images out of their data URLs, and keeps them within the limits."""

    def __init__(self) -> None:
        self._count = 0

    def part(self, url: str, where: str) -> Json:
        """Returns the message part for a data URL. `where` is its path in the request."""
        if not url.startswith("data:"):
            raise ApiError(f"{where} must hold the image's data. The server reads no file and fetches nothing.", where)
        self._count += 1
        if self._count > MAX_IMAGES or len(url) * 3 // 4 > MAX_IMAGE_BYTES:
            raise ApiError(f"{where}: the limit is {MAX_IMAGES} images, of {MAX_IMAGE_BYTES:,} bytes each.", where)
        try:
            data = url_bytes(url)
            pixels = math.prod(ImageFile(data).size)
        except InputError as error:
            raise ApiError(f"{where}: {error}", where) from error
        if pixels > MAX_PIXELS:
            message = f"{where} has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}. Send a smaller copy."
            raise ApiError(message, where)
        return {"type": "image", "image": data}
