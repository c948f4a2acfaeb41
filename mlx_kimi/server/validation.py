"""Validating a request's JSON with pydantic, and naming the field at fault."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mlx_kimi.server.errors import ApiError

Json = dict[str, Any]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # It stops at a bad item, since each error takes memory.
Count = Annotated[int, Field(ge=0, le=2**63)]


class Fields(BaseModel):
    """An object in a request. A null counts as an absent field, and an unknown field is ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def read(cls, data: bytes | bytearray) -> Self:
        """Validates the body of a request."""
        try:
            body = json.loads(data)
            return cls.model_validate(body)
        except ValidationError as error:
            # A union gives an error for each of its members. The deepest is about the member that was meant.
            problems = ((_path(body, each["loc"], each["type"] == "missing"), each["msg"]) for each in error.errors())
            path, message = max(problems, key=lambda problem: problem[0].count(".") + problem[0].count("["))
            if not path:
                raise ApiError("The body must be a JSON object, with text as its keys.") from error
            raise ApiError(f"{path}: {message.removeprefix('Value error, '):.300}.", path) from error
        except (ValueError, RecursionError) as error:
            raise ApiError("The body must be a JSON object.") from error


class ClosedFields(Fields):
    """An object of options, in which an unknown field is refused."""

    model_config = ConfigDict(extra="forbid")


def _path(value: Any, location: Sequence[str | int], is_missing: bool) -> str:
    """Returns a path such as messages[0].role. pydantic's location also has the names of unions' members."""
    path = ""
    for i, step in enumerate(location, 1):
        if isinstance(value, list) and isinstance(step, int):
            path += f"[{step}]"
            value = value[step]
        elif is_missing and i == len(location):
            path += f".{step}"
        elif isinstance(value, Mapping) and step in value and (value.get("type") != step or i == len(location)):
            path += f".{step!s:.80}"
            value = value[step]
    return path.removeprefix(".")
