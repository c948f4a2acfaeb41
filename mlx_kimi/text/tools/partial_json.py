"""JSON that a model has not finished writing."""

import json
import re

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<string>"(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)(?P<quote>")?
      | (?P<scalar>-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null)
      | (?P<punctuation>[{}\[\],:])
    )""",
    re.VERBOSE,
)
_CLOSERS = {"{": "}", "[": "]"}


def is_json(text: str) -> bool:
    """Whether any JSON parser would accept `text`. Python's own also takes NaN and Infinity."""
    try:
        json.dumps(json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return True


def closable_prefix(text: str) -> tuple[str, str]:
    """The longest start of some JSON that quotes and brackets can complete, and those quotes and brackets.

    The start only grows as the text does, so it is safe to stream.
    """
    length, closers = 0, ""
    open_brackets = ""  # as their closers, the innermost first
    expects_key = False
    position = 0
    while token := _TOKEN.match(text, position):
        position = token.end()
        punctuation = token["punctuation"]
        if punctuation in _CLOSERS:
            open_brackets = _CLOSERS[punctuation] + open_brackets
        elif punctuation in _CLOSERS.values():
            open_brackets = open_brackets[1:]
        if punctuation not in (",", ":") and not (expects_key and not punctuation):
            is_in_string = token["string"] and not token["quote"]
            length = position
            closers = '"' + open_brackets if is_in_string else open_brackets
        if not open_brackets:
            break
        expects_key = punctuation in ("{", ",") and open_brackets[0] == "}"
    return text[:length], closers


def completed(text: str) -> tuple[str, str]:
    """Closes JSON that was left open. Returns it, and any text at its end that had to be left out.

    Text that is broken in another way is returned as it is.
    """
    start, closers = closable_prefix(text)
    if is_json(text) or not is_json(start + closers):
        return text, ""
    rest = text[len(start) :]
    return start + closers, rest if rest.strip(", \n") else ""
