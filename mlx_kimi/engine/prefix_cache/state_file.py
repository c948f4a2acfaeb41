"""A run's snapshots in a file, so that another process can continue from them. It is a safetensors file."""

import json
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlx_kimi.engine.prefix_cache.cache import Snapshot
from mlx_kimi.engine.runner import Model
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import FIRST_ARITHMETIC
from mlx_kimi.model.cache import RecurrentCache
from mlx_kimi.utils import durable, memory

FORMAT_VERSION = 1
_KEY = "mlx_kimi"
_THERE = mx.array(0)  # stands for logits that are in a file, since a lazy array would keep the file open


class StateFile(NamedTuple):
    model: Model
    path: Path

    def restore(self, keys: list[int]) -> None:
        restore(self.model, self.path, keys)

    def save(self, keys: list[int]) -> None:
        save(self.model, self.path, keys)


def _checksum(array: mx.array) -> int:
    return zlib.crc32(memory.raw(array).data)


def save(model: Model, path: Path, keys: list[int]) -> None:
    """Those along `keys`, if there are any. Attention caches are stored once, and KDA's states for each snapshot."""
    with model.lock:
        if not (run := model.snapshots.along(keys)):
            return
        longest, tree = run[-1], dict[str, Any]()
        tree["keys"] = memory.from_numpy(np.array(longest.keys[: longest.length], np.int64))
        for i, layer in enumerate(longest.layers):
            if isinstance(layer, RecurrentCache):
                tree |= {f"at{s.length}/{i}": s.layers[i].state for s in run}
            else:
                tree[f"shared/{i}"] = layer.prefix(longest.length).state
        tree |= {f"at{s.length}/logits": s.logits for s in run}
        arrays = {name: value for name, value in tree_flatten(tree) if isinstance(value, mx.array)}
        about = {"format_version": FORMAT_VERSION, **model.identity(), "lengths": [s.length for s in run]}
        about["arithmetic"] = model.kernels.arithmetic
        about["crc32"] = {name: _checksum(array) for name, array in arrays.items()}
        with durable.replacing(path, 0o600) as file:  # it holds the prompt
            mx.save_safetensors(file, arrays, {_KEY: json.dumps(about)})


def restore(model: Model, path: Path, keys: list[int] | None = None) -> list[int]:
    """Takes the snapshots that serve `keys`, or all, as far as the plan has room. Gives the file's keys, if any."""
    durable.check_place(path)
    if not model.rewinds:
        raise InputError("This model's kind of cache cannot be saved. Leave out the prompt cache file.")
    if not path.exists() or not path.stat().st_size:
        return []
    with _opened(model, path) as (arrays, about), model.lock:
        if (difference := _other_arithmetic(about, model)) is None:
            _adopt(model, arrays, about, keys)
        else:
            warnings.warn(f"The state in {path} was computed {difference}, so its tokens are read again.", stacklevel=2)
        return arrays["keys"].tolist()


def contents(model: Model, path: Path) -> list[Snapshot]:
    """Without their layers. Nothing large is read."""
    with _opened(model, path) as (arrays, about):
        return _outlines(arrays["keys"].tolist(), arrays, about)


def is_usable(model: Model, path: Path) -> bool:
    """Whether `restore` would take the file's state, and not only its tokens."""
    with _opened(model, path) as (_, about):
        return _other_arithmetic(about, model) is None


def saved_settings(path: Path) -> dict[str, Any]:
    """The header of a state file, with the settings of the model that saved it. Empty if there is none to read."""
    with suppress(RuntimeError, ValueError, LookupError, TypeError, OSError):  # `restore` says what is wrong with it
        loaded: Any = mx.load(path, "safetensors", return_metadata=True) if path.is_file() else ()
        return dict(json.loads(loaded[1][_KEY]))
    return {}


def _other_arithmetic(about: dict[str, Any], model: Model) -> str | None:
    """How the arithmetic of a file's state differs from the model's, if it does. Exact state always serves."""
    saved, kernels = about.get("arithmetic", FIRST_ARITHMETIC), model.kernels
    saved_bits, bits = (width or "stored" for width in (about["trunk_bits"], model.plan.trunk_bits))
    if saved_bits != bits:
        return f"with trunk_bits {saved_bits}, where auto now chose {bits}"
    if saved not in (kernels.arithmetic, kernels.exact_arithmetic):
        return f"with other arithmetic (version {saved}, where this model's is {kernels.arithmetic})"
    return None


def _outlines(keys: list[int], arrays: dict[str, mx.array], about: dict[str, Any]) -> list[Snapshot]:
    return [Snapshot(keys, n, [], _THERE if f"at{n}/logits" in arrays else None) for n in about["lengths"]]


@contextmanager
def _opened(model: Model, path: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    try:
        loaded: Any = mx.load(path, "safetensors", return_metadata=True)
        about = json.loads(loaded[1][_KEY])
        _refuse_another(about, model, path)
        yield loaded[0], about
    except InputError:
        raise
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, OSError) as error:
        raise InputError(
            f"{path} is not a prompt cache of mlx_kimi, or is damaged ({error}). Delete it, or give another file."
        ) from error


def _refuse_another(about: dict[str, Any], model: Model, path: Path) -> None:
    if about["format_version"] != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {about['format_version']!r}. Upgrade mlx_kimi, or delete it.")
    for name, value in model.identity().items():
        chosen_by_auto = name == "trunk_bits" and model.plan.options.trunk_bits == "auto"
        if about[name] != value and not chosen_by_auto:
            what = "another model" if name == "model" else f"other settings: its {name} is {about[name]}, not {value}"
            raise InputError(f"{path} holds the state of {what}. Load the model as it was then, or give another file.")


def _adopt(model: Model, arrays: dict[str, mx.array], about: dict[str, Any], keys: list[int] | None) -> None:
    def read(name: str) -> Any:
        """Arrays are lazy, so only those that are asked for are read."""
        own = [(key, arrays[key]) for key in about["crc32"] if key == name or key.startswith(f"{name}.")]
        if bad := [key for key, array in own if _checksum(array) != about["crc32"][key]]:
            raise ValueError(f"{bad[0]} fails its checksum")
        return dict(tree_unflatten(own)).get(name) if own else None

    def layer(blank: Any, name: str, length: int) -> Any:
        blank.restore(read(name), length)
        return blank

    stored = read("keys").tolist()
    wanted = _outlines(stored, arrays, about)
    lengths = [s.length for s in wanted if s.length <= model.plan.context and (keys is None or s.serves(keys))]
    known = [s.length for s in model.snapshots.held if s.serves(stored if keys is None else keys)]
    if not lengths or lengths[-1] <= max(known, default=0):
        return
    if len(stored) > model.plan.context:
        raise InputError(f"The prompt cache holds {len(stored):,} tokens. Load the model with that context or more.")
    room = model.plan.snapshot_room(len(stored))
    lengths = [*model.snapshots.make_room(model.plan, room, stored, 0, len(stored), lengths[:-1]), lengths[-1]]
    blanks = enumerate(model.make_cache())
    shared = {i: layer(own, f"shared/{i}", len(stored)) for i, own in blanks if not isinstance(own, RecurrentCache)}
    for n in lengths:
        layers = [shared[i] if i in shared else layer(own, f"at{n}/{i}", n) for i, own in enumerate(model.make_cache())]
        model.snapshots.add(Snapshot(stored, n, layers, read(f"at{n}/logits")))
