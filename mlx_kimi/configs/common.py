"""What every architecture's config shares: checked access to its keys, and the experts' activation function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_kimi.errors import CheckpointError

CACHE_STEP = 256  # an attention cache grows by this many tokens at a time, as mlx-lm's does
REQUIRED: Any = object()


class Activation(NamedTuple):
    """act(a, b) = cap(a, gate_cap) · σ(a) · cap(b, up_cap), where cap(x, β) = β tanh(x / β).

    That is SiTU. A cap of 0 means none, and with neither it is SwiGLU. With a limit, a is first clipped to it
    from above, and b on both sides.
    """

    gate_cap: float = 0.0
    up_cap: float = 0.0
    limit: float = 0.0


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """K3 nests its text model's keys; Kimi-Linear does not."""
    return Keys(config).get("text_config", dict, config)


class Keys:
    """Typed look-ups whose failures name the key. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None and default is not REQUIRED:
            return default
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise self._bad(key)
        return value

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        value = self.get(key, (int, float), default)
        if value is not None and not abs(value) < 1e30:
            raise self._bad(key)
        return None if value is None else float(value)

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> Any:
        value = self.get(key, int, default)
        if value is not None and not least <= value < 2**24:
            raise self._bad(key)
        return value

    def _bad(self, key: str) -> CheckpointError:
        found = f"has an unusable {key}: {self.values[key]!r}" if key in self.values else f"lacks {key}"
        return CheckpointError(f"The model's config {found}. Restore the model's own config.")
