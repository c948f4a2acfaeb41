"""`Body`: a request's JSON object, from which each field is taken and checked."""

import json
from collections.abc import Mapping
from typing import Any

from mlx_kimi.server.errors import ApiError

_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}


class Body:
    """Each field is taken out once, so any that remain at the end are unknown. A null counts as an absent field."""

    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        self.remaining = {name: value for name, value in fields.items() if value is not None}
        self._prefix = prefix  # the path of a nested object, for error messages

    def take(self, name: str, *types: type, default: Any = None) -> Any:
        if name in self.remaining and type(self.remaining[name]) not in types:
            raise self.error(name, f"must be {' or '.join(_TYPE_NAMES[kind] for kind in types)}")
        return self.remaining.pop(name, default)

    def take_number(self, name: str, low: float, high: float, whole: bool = False) -> Any:
        value = self.remaining.pop(name, None)
        types = (int,) if whole else (int, float)
        if value is not None and (type(value) not in types or not low <= value <= high):
            span = f"of at least {low}" if high >= 2**63 else f"from {low} to {high}"
            raise self.error(name, f"must be a {'whole number' if whole else 'number'} {span}")
        return value

    def take_object(self, name: str) -> "Body":
        return Body(self.take(name, dict, default={}), f"{name}.")

    def allow_only(self, name: str, value: object) -> None:
        """Takes a field that is supported only with the given value."""
        if self.remaining.pop(name, value) != value:
            raise self.error(name, f"is supported only as {json.dumps(value)}")

    def refuse_remaining(self) -> None:
        if self.remaining:
            raise self.error(next(iter(self.remaining)), "is not supported. Leave it out")

    def error(self, name: str, problem: str) -> ApiError:
        return ApiError(f"{self._prefix}{name:.80} {problem}.", f"{self._prefix}{name:.80}")
