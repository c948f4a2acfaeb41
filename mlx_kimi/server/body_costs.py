"""Upper estimates of the memory that a request takes, known before it is parsed and after."""

import re
from itertools import islice

from mlx_kimi.api.requests import max_text_tokens
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.requests import ApiRequest

MAX_VALUES = 2**21  # numbers, strings, keys, arrays and objects. A prompt of a million token ids has half as many.
_MAX_OBJECTS = 2**18
_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_WIDE_CHARACTER = re.compile(rb"[\x80-\xff]|\\u")  # One can make each character of a Python string take four bytes.
_BYTES_PER_VALUE = 160  # parsed, and copied by validation
_BYTES_PER_OBJECT = 1600  # with its pydantic model, and the message or the error that is made of it
_BYTES_PER_TOKEN = 40  # in a list of Python integers
_BYTES_PER_CHOICE_TOKEN = 8  # in the cache key of each choice


def parsing_bytes(body: bytearray, context: int) -> int:
    """Returns what parsing, validating and tokenizing a body takes. Raises if it has too many values."""
    string_bytes = num_objects = num_values = 0
    for num_values, token in enumerate(islice(_JSON_TOKEN.finditer(body), MAX_VALUES + 1), 1):  # noqa: B007
        start, end = token.span()
        num_objects += body[start] == ord("{")
        if end - start > 16:  # Only a string is that long.
            string_bytes += (end - start) * (4 if _WIDE_CHARACTER.search(body, start, end) else 1)
        if num_objects > _MAX_OBJECTS:
            break
    if num_values > MAX_VALUES or num_objects > _MAX_OBJECTS:
        raise ApiError(
            f"The body has more than the limit of {MAX_VALUES:,} JSON values, or {_MAX_OBJECTS:,} objects.", status=413
        )
    temporaries = [  # of one stage after another
        len(body) * (1 if body.isascii() else 4),  # The whole body is made text.
        2 * len(body),  # Images are taken out of base64.
        3 * _BYTES_PER_TOKEN * min(len(body), max_text_tokens(context)),
    ]
    return (
        max(string_bytes, len(body))
        + num_values * _BYTES_PER_VALUE
        + num_objects * _BYTES_PER_OBJECT
        + max(temporaries)
    )


def waiting_bytes(request: ApiRequest, body_size: int) -> int:
    """Returns what a parsed request holds until it ends. Its tools and its stored input are parts of its body."""
    prompts = {id(choice.prompt): choice.prompt for choice in request.choices}.values()
    return (
        body_size
        + sum(_BYTES_PER_TOKEN * len(prompt.ids) for prompt in prompts)
        + sum(image.file.file_size for prompt in prompts for image in prompt.images.values())
        + sum(_BYTES_PER_CHOICE_TOKEN * len(choice.prompt.ids) for choice in request.choices)
    )


def usual_waiting_bytes(body_size: int, context: int) -> int:
    """Returns the most that `waiting_bytes` is for a body of this size, if it asks for one reply."""
    return body_size * 7 // 4 + (_BYTES_PER_TOKEN + _BYTES_PER_CHOICE_TOKEN) * min(body_size, context)
