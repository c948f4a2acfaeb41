"""Options that are declared once, as the fields of a frozen dataclass, with their validation and their flag.

The commands, batch files and the server find the options here, and name only those that need special handling.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from mlx_kimi.errors import InputError

Validator = Callable[[Any, str], Any]  # takes a value and its option's name; returns it normalized, or raises


class Flag(NamedTuple):
    """How an option appears on the command line. Its name there is the field's, with dashes."""

    help: str
    type: Any = str  # bool makes a switch
    metavar: str | None = None
    short: str | None = None
    multiple: bool = False


def option(default: Any, validate: Validator | None = None, flag: Flag | None = None) -> Any:
    """Declares a field of an `OptionSet`. An option without a flag can be set only from Python."""
    return field(default=default, metadata={"validate": validate, "flag": flag})


@dataclass(frozen=True)
class OptionSet:
    """A group of options, validated when it is made. A validator must accept the values that it returns."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            validate = declared.metadata.get("validate")
            if validate and value is not declared.default:
                object.__setattr__(self, declared.name, validate(value, declared.name))

    @classmethod
    def names(cls) -> list[str]:
        return [declared.name for declared in fields(cls)]

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        """Returns the flag of each option that has one, by the option's name."""
        return {declared.name: flag for declared in fields(cls) if (flag := declared.metadata.get("flag"))}

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Makes the options from those of `values` that are named like one. The other values are ignored."""
        return cls(**{name: values[name] for name in cls.names() if name in values})


def number(low: float, high: float = math.inf, whole: bool = False) -> Validator:
    """Returns a validator for numbers from `low` to `high`."""

    def validate(value: Any, name: str) -> Any:
        kind: Any = numbers.Integral if whole else numbers.Real
        if not isinstance(value, kind) or not low <= value <= min(high, 2**64):
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r:.40}.")
        return int(value) if whole else value

    return validate


def lower_case(value: Any, name: str) -> object:
    """A validator for a choice that is checked later."""
    return value.lower() if isinstance(value, str) else value


def one_of(*choices: object) -> Validator:
    """Returns a validator for a fixed set of values. It takes any letter case, and a number typed as text."""

    def validate(value: Any, name: str) -> object:
        by_text = {str(choice): choice for choice in choices}
        if str(value).lower() not in by_text:
            raise InputError(f"{name} {value!r} is unknown. Choose from {', '.join(by_text)}.")
        return by_text[str(value).lower()]

    return validate
