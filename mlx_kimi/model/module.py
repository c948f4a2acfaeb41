"""An `nn.Module` whose parameters and submodules are as fast to read as ordinary attributes."""

from typing import Any

import mlx.nn as nn


class Module(nn.Module):
    """`nn.Module` is a dict, and finds a parameter or a submodule only after Python's own attribute look-up has failed.

    A decoded layer does some fifty such look-ups, so this class also stores each item as an ordinary attribute. It
    keeps the two alike however an item is replaced or removed.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.__dict__[name] = value
        self._items_changed()

    def __delitem__(self, name: str) -> None:
        value = super().pop(name)
        if self.__dict__.get(name) is value:  # Otherwise `nn.Module` is replacing the item by an ordinary attribute.
            del self.__dict__[name]
        self._items_changed()

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        value = self[name]
        del self[name]
        return value

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def _items_changed(self) -> None:
        """A subclass overrides this to forget anything that it has derived from its parameters."""
