"""A request's messages, rebuilt from their known parts, so that none can name a file or an address."""

from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.server.errors import Problem
from mlx_kimi.text.images.opening import file_bytes, pixels_in

MAX_MESSAGES, MAX_IMAGES, MAX_IMAGE_BYTES, MAX_PIXELS = 4096, 16, 20 * 10**6, 50 * 10**6
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_KINDS = {
    "name": str,
    "tool_call_id": str,
    "reasoning_content": str,
    "reasoning": str,
    "tool_calls": list,
    "tools": list,
}
_REFUSED = ("audio", "function_call", "partial", "prefix", "images")  # other keys are clients' own notes


def rebuilt(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise Problem(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages.", "messages")
    images: list[bytes] = []
    return [_message(message, f"messages[{i}]", images) for i, message in enumerate(messages)]


def _message(given: Any, where: str, images: list[bytes]) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise Problem(f"{where} needs a role: {', '.join(_ROLES)}.", f"{where}.role")
    for key in filter(given.get, _REFUSED):
        raise Problem(f"{where}.{key} is not supported.", f"{where}.{key}")
    known = {key: given[key] for key in _KINDS if given.get(key) is not None}
    for key in (key for key, value in known.items() if not isinstance(value, _KINDS[key])):
        raise Problem(f"{where}.{key} must be a {'list' if _KINDS[key] is list else 'string'}.", f"{where}.{key}")
    content = given.get("content")
    if isinstance(content, list):
        content = [_part(part, f"{where}.content[{i}]", images) for i, part in enumerate(content)]
    elif not isinstance(content, str) and not (content is None and (role == "assistant" or "tools" in known)):
        raise Problem(f"{where}.content must be a string or a list of parts.", f"{where}.content")
    return {"role": _ROLES[role], "content": content, **known}


def _part(part: Any, where: str, images: list[bytes]) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind != "image_url":
        raise Problem(f"{where} must be a text part or an image_url part.", where)
    url = image.get("url") if isinstance(image := part.get("image_url"), dict) else image
    if not isinstance(url, str) or not url.startswith("data:"):
        raise Problem(f"{where}.image_url must be a data URL. The server reads no file and fetches nothing.", where)
    if len(images) == MAX_IMAGES or len(url) * 3 // 4 > MAX_IMAGE_BYTES:
        raise Problem(f"{where}: the limit is {MAX_IMAGES} images, of {MAX_IMAGE_BYTES:,} bytes each.", where)
    try:
        images.append(file_bytes(url))
        pixels = pixels_in(images[-1])
    except InputError as error:
        raise Problem(f"{where}: {error}", where) from error
    if pixels > MAX_PIXELS:
        raise Problem(f"{where} has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}. Send a smaller copy.", where)
    return {"type": "image", "image": images[-1]}
