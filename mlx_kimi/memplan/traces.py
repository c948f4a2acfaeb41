"""Recorded routes, and the cache policy replayed on them.

A trace is JSON lines, one a token: {"format_version": 1, "tok": 0, "layers": [[expert, …], …]}, with a list
for each MoE layer. Other engines' traces, which have no format_version, are read too.
"""

import json
from pathlib import Path
from typing import TextIO

import numpy as np

from mlx_kimi.errors import InputError
from mlx_kimi.experts.policy import Policy
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.utils.paths import expanded

FORMAT_VERSION = 1


class Recorder:
    """An observer of a model's routes that writes a trace."""

    def __init__(self, file: TextIO, layers: list[int]) -> None:
        self._file, self._layers, self._count = file, layers, 0
        self._pass: list[np.ndarray] = []

    def __call__(self, layer: int, routes: np.ndarray) -> None:
        self._pass[self._layers.index(layer) :] = [routes]
        if layer == self._layers[-1]:
            for token in np.stack(self._pass, axis=1).tolist():
                print(
                    json.dumps({"format_version": FORMAT_VERSION, "tok": self._count, "layers": token}), file=self._file
                )
                self._count += 1
            self._file.flush()


def read(path: Path) -> np.ndarray:
    """Routes [tokens, layers, top_k]."""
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


def check_model(routes: np.ndarray, footprint: ModelFootprint, path: Path) -> None:
    if (
        routes.shape[1:] != (footprint.layers, footprint.top_k)
        or not 0 <= routes.min() <= routes.max() < footprint.experts
    ):
        raise InputError(
            f"The trace {path} is of another model: this one has {footprint.layers} layers that each choose "
            f"{footprint.top_k} of {footprint.experts} experts. Record one with generate --trace."
        )


def hits(routes: np.ndarray, experts: int, slots: int) -> np.ndarray:
    """The share of each token's experts that a cache would have, starting empty."""
    policy, counts = Policy([1] * slots, dict.fromkeys(range(routes.shape[1]), 1), experts), np.zeros(len(routes))
    for token, layers in enumerate(routes):
        for layer, chosen in enumerate(layers):
            policy.observe(layer, chosen[None])
            keys = [(layer, expert) for expert in dict.fromkeys(chosen.tolist())]
            held = [policy.slot_of[key] for key in keys if key in policy.slot_of]
            policy.pinned[held] = True
            policy.pinned[held + policy.claim([key for key in keys if key not in policy.slot_of])] = False
            counts[token] += len(held)
    return counts / routes[0].size


def warm_hit_rate(routes: np.ndarray, experts: int, slots: int) -> float:
    """Leaves out the first third of the tokens, which warm the cache."""
    return float(hits(routes, experts, slots)[len(routes) // 3 :].mean())
