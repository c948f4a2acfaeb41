"""`StateFile`: one sequence's prefix cache entries in a safetensors file, for another process to continue from.

The file holds the cache key as `keys`, each append-only layer once as `shared/LAYER`, and each entry's recurrent layers
and logits as `atLENGTH/LAYER` and `atLENGTH/logits`. Its metadata names the model and has a checksum for each array.
"""

import json
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.cache import Selector
from mlx_kimi.engine.prefix_cache.entry import Entry, new_sequence_id
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import FIRST_ARITHMETIC
from mlx_kimi.utils import durable, memory

FORMAT_VERSION = 1
_METADATA_KEY = "mlx_kimi"
_UNREAD_LOGITS = mx.array(0)  # stands for logits that are in the file, since a lazy array would keep the file open

Arrays = dict[str, mx.array]
Metadata = dict[str, Any]


class StateFile:
    """A `Store` of one file. A file that is another model's, or is damaged, is refused and left as it is."""

    def __init__(self, model: Model, path: Path) -> None:
        self._model = model
        self.path = path

    def headers(self) -> list[Entry]:
        """Returns the file's entries without their layers, so that nothing large is read."""
        with self._opened() as (arrays, metadata):
            return _headers(np.array(arrays["keys"]).tolist(), arrays, metadata)

    def is_usable(self) -> bool:
        """Whether the state was computed with this model's arithmetic. If not, `read` warns and returns nothing."""
        with self._opened() as (_, metadata):
            return self._arithmetic_difference(metadata) is None

    def read(self, key: list[int] | None, select: Selector) -> list[Entry]:
        """Returns the entries that `select` chooses. A file that is missing or empty has none."""
        durable.check_output_path(self.path)
        if not self._model.runner.can_restore_cache:
            raise InputError("This model's kind of cache cannot be saved. Leave out the prompt cache file.")
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        with self._opened() as (arrays, metadata):
            if difference := self._arithmetic_difference(metadata):
                message = f"The state in {self.path} was computed {difference}, so its tokens are read again."
                warnings.warn(message, stacklevel=2)
                return []
            return self._read_entries(arrays, metadata, select)

    def write(self, entries: list[Entry]) -> None:
        longest = entries[-1]
        tree: dict[str, Any] = {"keys": memory.from_numpy(np.array(longest.key[: longest.length], np.int64))}
        for index, layer in enumerate(longest.layers):
            if layer.is_recurrent:
                tree |= {f"at{entry.length}/{index}": entry.layers[index].state for entry in entries}
            else:
                tree[f"shared/{index}"] = layer.prefix(longest.length).state
        tree |= {f"at{entry.length}/logits": entry.logits for entry in entries}
        arrays = {name: value for name, value in tree_flatten(tree) if isinstance(value, mx.array)}
        metadata = {
            "format_version": FORMAT_VERSION,
            **self._model.identity(),
            "lengths": [entry.length for entry in entries],
            "arithmetic": self._model.kernels.arithmetic,
            "crc32": {name: _checksum(array) for name, array in arrays.items()},
        }
        with durable.replacing(self.path, 0o600) as file:  # private, since it holds the prompt
            mx.save_safetensors(file, arrays, {_METADATA_KEY: json.dumps(metadata)})

    def _read_entries(self, arrays: Arrays, metadata: Metadata, select: Selector) -> list[Entry]:
        context = self._model.plan.context
        key = _read_checked("keys", arrays, metadata).tolist()
        headers = [entry for entry in _headers(key, arrays, metadata) if entry.length <= context]
        lengths = select(headers) if headers else []
        if not lengths:
            return []
        if len(key) > context:
            raise InputError(f"The prompt cache holds {len(key):,} tokens. Load the model with that context or more.")

        shared = self._model.make_cache()
        for index, layer in enumerate(shared):
            if not layer.is_recurrent:
                layer.restore(_read_checked(f"shared/{index}", arrays, metadata), len(key))
        entries = []
        for length in lengths:
            layers = list(shared)
            for index, layer in enumerate(shared):
                if layer.is_recurrent:
                    layers[index] = layer.prefix(0)
                    layers[index].restore(_read_checked(f"at{length}/{index}", arrays, metadata), length)
            logits = _read_checked(f"at{length}/logits", arrays, metadata)
            entries.append(Entry(headers[0].sequence_id, key, length, layers, logits))
        return entries

    @contextmanager
    def _opened(self) -> Iterator[tuple[Arrays, Metadata]]:
        """Opens the file, whose arrays stay lazy. Any failure within the block is reported as damage."""
        try:
            arrays, metadata = _open(self.path)
            self._require_same_model(metadata)
            yield arrays, metadata
        except InputError:
            raise
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, OSError) as error:
            raise InputError(
                f"{self.path} is not a prompt cache of mlx_kimi, or is damaged ({error}). "
                "Delete it, or give another file."
            ) from error

    def _require_same_model(self, metadata: Metadata) -> None:
        if (version := metadata["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{self.path} has format_version {version!r}. Upgrade mlx_kimi, or delete it.")
        for name, value in self._model.identity().items():
            chosen_by_auto = name == "trunk_bits" and self._model.plan.options.trunk_bits == "auto"
            if metadata[name] != value and not chosen_by_auto:
                settings = f"other settings: its {name} is {metadata[name]}, not {value}"
                raise InputError(
                    f"{self.path} holds the state of {'another model' if name == 'model' else settings}. "
                    "Load the model as it was then, or give another file."
                )

    def _arithmetic_difference(self, metadata: Metadata) -> str | None:
        """Says how the state's arithmetic differs from the model's, if it does. Exact state suits a rounding model."""
        saved_bits = metadata["trunk_bits"] or "stored"
        bits = self._model.plan.trunk_bits or "stored"
        if saved_bits != bits:
            return f"with trunk_bits {saved_bits}, where auto now chose {bits}"
        kernels = self._model.kernels
        saved = metadata.get("arithmetic", FIRST_ARITHMETIC)
        if saved not in (kernels.arithmetic, kernels.exact_arithmetic):
            return f"with other arithmetic (version {saved}, where this model's is {kernels.arithmetic})"
        return None


def saved_settings(path: Path) -> Metadata:
    """Returns a state file's metadata, which has the settings of the model that saved it, or {} if there is none."""
    with suppress(RuntimeError, ValueError, LookupError, TypeError, OSError):  # `read` says what is wrong with it
        if path.is_file():
            return dict(_open(path)[1])
    return {}


def _open(path: Path) -> tuple[Arrays, Metadata]:
    loaded: Any = mx.load(path, "safetensors", return_metadata=True)
    return loaded[0], json.loads(loaded[1][_METADATA_KEY])


def _headers(key: list[int], arrays: Arrays, metadata: Metadata) -> list[Entry]:
    sequence_id = new_sequence_id()
    return [
        Entry(sequence_id, key, length, [], _UNREAD_LOGITS if f"at{length}/logits" in arrays else None)
        for length in metadata["lengths"]
    ]


def _checksum(array: mx.array) -> int:
    return zlib.crc32(memory.raw(array).data)


def _read_checked(name: str, arrays: Arrays, metadata: Metadata) -> Any:
    """Reads the array or the nested arrays saved under `name`, and verifies them. Returns None if there are none."""
    leaves = [(leaf, arrays[leaf]) for leaf in metadata["crc32"] if leaf == name or leaf.startswith(f"{name}.")]
    for leaf, array in leaves:
        if _checksum(array) != metadata["crc32"][leaf]:
            raise ValueError(f"{leaf} fails its checksum")
    return dict(tree_unflatten(leaves)).get(name) if leaves else None
