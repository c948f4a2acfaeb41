"""Sanitizing a request's messages. Each is rebuilt from its known fields, so that none can name a file or a URL."""

from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.server.errors import ApiError
from mlx_kimi.text.images.opening import file_bytes, pixel_count

MAX_MESSAGES = 4096
MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 * 10**6
MAX_PIXELS = 50 * 10**6
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_FIELD_TYPES = {
    "name": str,
    "tool_call_id": str,
    "reasoning_content": str,
    "reasoning": str,
    "tool_calls": list,
    "tools": list,
}
_REFUSED = ("audio", "function_call", "partial", "prefix", "images")  # any other unknown key is ignored


def sanitize_messages(messages: object) -> list[dict[str, Any]]:
    """Returns checked copies of the messages, with each image's data URL decoded to bytes."""
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise ApiError(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages.", "messages")
    images: list[bytes] = []
    return [_message(message, f"messages[{i}]", images) for i, message in enumerate(messages)]


def _message(given: Any, where: str, images: list[bytes]) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise ApiError(f"{where} needs a role: {', '.join(_ROLES)}.", f"{where}.role")
    if refused := [key for key in _REFUSED if given.get(key)]:
        raise ApiError(f"{where}.{refused[0]} is not supported.", f"{where}.{refused[0]}")
    known = {key: given[key] for key in _FIELD_TYPES if given.get(key) is not None}
    for key, value in known.items():
        if not isinstance(value, _FIELD_TYPES[key]):
            wanted = "list" if _FIELD_TYPES[key] is list else "string"
            raise ApiError(f"{where}.{key} must be a {wanted}.", f"{where}.{key}")
    content = given.get("content")
    if isinstance(content, list):
        content = [_part(part, f"{where}.content[{i}]", images) for i, part in enumerate(content)]
    elif not isinstance(content, str) and not (content is None and (role == "assistant" or "tools" in known)):
        raise ApiError(f"{where}.content must be a string or a list of parts.", f"{where}.content")
    return {"role": _ROLES[role], "content": content, **known}


def _part(part: Any, where: str, images: list[bytes]) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind != "image_url":
        raise ApiError(f"{where} must be a text part or an image_url part.", where)
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str) or not url.startswith("data:"):
        raise ApiError(f"{where}.image_url must be a data URL. The server reads no file and fetches nothing.", where)
    if len(images) == MAX_IMAGES or len(url) * 3 // 4 > MAX_IMAGE_BYTES:
        raise ApiError(f"{where}: the limit is {MAX_IMAGES} images, of {MAX_IMAGE_BYTES:,} bytes each.", where)
    try:
        images.append(file_bytes(url))
        pixels = pixel_count(images[-1])
    except InputError as error:
        raise ApiError(f"{where}: {error}", where) from error
    if pixels > MAX_PIXELS:
        raise ApiError(f"{where} has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}. Send a smaller copy.", where)
    return {"type": "image", "image": images[-1]}
