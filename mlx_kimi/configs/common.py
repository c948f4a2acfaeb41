"""Code that all model configs share: validated access to their keys, and the experts' activation function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_kimi.errors import CheckpointError

CACHE_STEP = 256  # an attention cache grows by this many tokens at a time, as mlx-lm's does
MIN_DOCUMENT_TOKENS = 128  # A text of this length gets further prefix cache entries, for other questions about it.
REQUIRED: Any = object()  # as a `default`, it makes a missing key an error


class Activation(NamedTuple):
    """The parameters of an MLP's gated activation, which combines the gate projection a and the up projection b.

    act(a, b) = cap(a, gate_cap) · σ(a) · cap(b, up_cap), where cap(x, β) = β tanh(x / β).

    Kimi K3 calls this SiTU. A cap of 0 means no cap, and without either cap it is SwiGLU. If `limit` is not 0, a is
    first clipped to at most `limit`, and b to ±`limit`.
    """

    gate_cap: float = 0.0
    up_cap: float = 0.0
    limit: float = 0.0


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the text model's part of a config. K3 nests it under "text_config"; Kimi-Linear does not nest it."""
    return Keys(config).get("text_config", dict, config)


class Keys:
    """Type-checked access to a config's values, with errors that name the key. A JSON null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.read: set[str] = set()  # the keys that have been asked for

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = REQUIRED) -> Any:
        """Returns the value of `key`, which must be of the type `kind`. A bool does not count as a number."""
        self.read.add(key)
        value = self.values.get(key)
        if value is None and default is not REQUIRED:
            return default
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise self._bad(key)
        return value

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        """Returns the value of `key` as a float. NaN and magnitudes of 1e30 or more are refused."""
        value = self.get(key, (int, float), default)
        if value is not None and not abs(value) < 1e30:
            raise self._bad(key)
        return None if value is None else float(value)

    def count(self, key: str, default: Any = REQUIRED, minimum: int = 1) -> Any:
        """Returns the value of `key`, which must be an integer of at least `minimum` and below 2^24."""
        value = self.get(key, int, default)
        if value is not None and not minimum <= value < 2**24:
            raise self._bad(key)
        return value

    def _bad(self, key: str) -> CheckpointError:
        found = f"has an unusable {key}: {self.values[key]!r}" if key in self.values else f"lacks {key}"
        return CheckpointError(f"The model's config {found}. Restore the model's own config.")
