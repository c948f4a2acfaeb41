"""Lossy routing: choosing other experts than a model would, so that fewer are read from disk.

A router has a *score* for each expert, a probability or a sigmoid, from which the weights come. It ranks the experts by
a *key*, which is the score plus any selection bias. With `prefer_cached=R`, cached expert c may replace missed expert m
if

    key[c] > key[m] - R · score[m]

Without a bias, that is a score within a share R of the missed one's. With one, it is as if the missed expert's score
had fallen by that share. A ratio of keys would not do, since adding a constant to all biases leaves a model the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlx_kimi.utils.routing_options import Routing

NUM_PROTECTED = 2  # a token's best experts, which are never replaced


class RouterScores(NamedTuple):
    """A layer's router's view of its experts. Both arrays are [tokens, experts]."""

    keys: np.ndarray  # -inf for an expert that the model rules out, such as one in a group that it did not choose
    scores: np.ndarray
    top_k: int  # the number that the model itself chooses


Chooser = Callable[[int, RouterScores], np.ndarray]  # given a layer, returns its routes, [tokens, experts per token]


def best(keys: np.ndarray, count: int) -> np.ndarray:
    """Returns the columns of each row's `count` highest keys, the highest first."""
    columns = np.argpartition(-keys, count - 1, axis=1)[:, :count]
    return np.take_along_axis(columns, np.take_along_axis(-keys, columns, 1).argsort(axis=1, kind="stable"), 1)


def choose(router: RouterScores, routing: Routing, is_cached: np.ndarray) -> np.ndarray:
    """Returns each token's experts. `is_cached` has an item for each expert that has weights."""
    routes = best(router.keys, routing.experts_per_token or router.top_k)
    if not routing.prefer_cached:
        return routes
    count = len(is_cached)  # Any further columns are LongCat's identity experts, which need no read.
    keys = np.full(router.keys.shape, -np.inf)
    keys[:, :count] = np.where(is_cached, router.keys[:, :count], -np.inf)
    is_missed = np.append(~is_cached, False)[routes.clip(max=count)]
    own_keys, own_scores = (np.take_along_axis(array, routes, 1) for array in (router.keys, router.scores))
    own_keys = own_keys - routing.prefer_cached * own_scores * is_missed
    own_keys[:, :NUM_PROTECTED] = np.inf
    np.put_along_axis(keys, routes, own_keys, 1)
    return best(keys, routes.shape[1])
