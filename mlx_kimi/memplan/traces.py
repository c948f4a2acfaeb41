"""Records which experts each token chooses (its "routes"), and replays the expert cache's policy on such a trace.

A trace is a file of JSON lines, one for each token: {"format_version": 1, "tok": 0, "layers": [[expert, …], …]}, with a
list for each MoE layer. Other engines' traces, which have no format_version, can be read too.
"""

import json
import warnings
from contextlib import suppress
from io import FileIO
from pathlib import Path

import numpy as np

from mlx_kimi.errors import InputError
from mlx_kimi.experts.policy import Policy
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.utils.paths import expanded

FORMAT_VERSION = 1


class Recorder:
    """Writes a trace to `file` as a model runs. Give it to `model.observing`. `layers` lists the MoE layers.

    If a write fails, the trace ends with a warning at its last whole token, and the model goes on.
    """

    def __init__(self, file: FileIO, layers: list[int]) -> None:
        self._file = file
        self._layers = layers
        self._num_tokens = 0
        self._size = 0
        self._routes_by_layer: list[np.ndarray] = []  # of the forward pass that is under way

    def __call__(self, layer: int, routes: np.ndarray) -> None:
        # This also drops what the previous forward pass left, even if that pass was interrupted.
        self._routes_by_layer[self._layers.index(layer) :] = [routes]
        if layer != self._layers[-1] or self._file.closed:
            return
        try:
            for token_routes in zip(*self._routes_by_layer, strict=True):
                self._write(np.array(token_routes).tolist())
        except OSError as error:
            with suppress(OSError), self._file:
                self._file.truncate(self._size)
            message = f"The trace {self._file.name} ends after {self._num_tokens:,} tokens: {error.strerror}."
            warnings.warn(message, stacklevel=2)

    def _write(self, token_routes: list[list[int]]) -> None:
        entry = {"format_version": FORMAT_VERSION, "tok": self._num_tokens, "layers": token_routes}
        line = f"{json.dumps(entry)}\n".encode()
        written = 0
        while written < len(line):
            written += self._file.write(line[written:])
        self._size += written
        self._num_tokens += 1


def read(path: Path) -> np.ndarray:
    """Reads a trace, and returns its expert numbers as an array [tokens, layers, top_k]."""
    try:
        data = expanded(path).read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the trace {path}: {getattr(error, 'strerror', error)}.") from error
    tokens: list[np.ndarray] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            if entry.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                raise ValueError(f"format_version {entry['format_version']} is unknown")
            tokens.append(np.array(entry["layers"]))
            if tokens[-1].ndim != 2 or tokens[-1].shape != tokens[0].shape or tokens[-1].dtype.kind != "i":
                raise ValueError("layers must be lists of expert numbers, the same in shape on every line")
        except (ValueError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}, is not a token's routes ({error}). Record it with generate --trace."
            ) from error
    if not tokens:
        raise InputError(f"The trace {path} is empty. Record one with generate --trace.")
    return np.stack(tokens)


def check_model(routes: np.ndarray, footprint: ModelFootprint, top_k: int, path: Path) -> None:
    """Raises if the routes that were read from `path` cannot have come from a model with this footprint."""
    same_shape = routes.shape[1] == footprint.layers and routes.shape[2] == top_k
    if not same_shape or routes.min() < 0 or routes.max() >= footprint.experts:
        raise InputError(
            f"The trace {path} is of another model: this one has {footprint.layers} layers that each choose "
            f"{top_k} of {footprint.experts} experts. Record one with generate --trace."
        )


def hits(routes: np.ndarray, experts: int, slots: int) -> np.ndarray:
    """Replays the cache policy on `routes`, starting with `slots` empty slots. Returns each token's hit rate.

    `experts` is the number of experts in a layer.
    """
    policy = Policy([1] * slots, dict.fromkeys(range(routes.shape[1]), 1), experts)  # All experts have the size 1.
    num_hits = np.zeros(len(routes))
    for token, layers in enumerate(routes):
        for layer, chosen in enumerate(layers):
            policy.observe(layer, chosen[None])
            keys = [(layer, expert) for expert in dict.fromkeys(chosen.tolist())]
            hit_slots = [policy.slot_of[key] for key in keys if key in policy.slot_of]
            policy.pinned.update(hit_slots)  # so that this layer's misses do not evict its hits
            policy.claim([key for key in keys if key not in policy.slot_of])
            policy.pinned.clear()
            num_hits[token] += len(hit_slots)
    return num_hits / routes[0].size


def warm_hit_rate(routes: np.ndarray, experts: int, slots: int) -> float:
    """Returns the mean hit rate on `routes`, leaving out the first third of the tokens, which warm the cache."""
    return float(hits(routes, experts, slots)[len(routes) // 3 :].mean())
