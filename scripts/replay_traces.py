"""Compares the expert cache's hit rate with LRU, LFU and Belady's optimum, on a recorded trace of expert choices.

    python scripts/replay_traces.py TRACE.jsonl EXPERTS_PER_LAYER [--shuffle]

"static" is a cache that always holds the most used experts, known in advance. "gap closed" is how far our policy gets
from the better of LRU and LFU towards the optimum. With --shuffle, the past tells only how often each expert is used
overall, so no real policy can do better on average than "static".
"""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from mlx_kimi.memplan import traces

SHARES = (0.01, 0.03, 0.05, 0.1, 0.25)  # the cache sizes to try, as shares of all experts


def replay(steps: np.ndarray, slots: int, priority: Callable[[int, np.ndarray], np.ndarray]) -> float:
    """Returns the hit rate of a cache that holds `slots` experts and evicts those with the lowest priority.

    `steps` has a row of expert keys for each layer of each token. `priority(step, keys)` rates the keys just used.
    """
    priorities = np.full(steps.max() + 1, np.nan)  # NaN marks an expert that is not cached.
    hits = 0
    for i, keys in enumerate(steps):
        hits += int(np.count_nonzero(~np.isnan(priorities[keys])))
        priorities[keys] = np.inf  # The experts in use cannot be evicted.
        excess = max(0, int(np.count_nonzero(~np.isnan(priorities))) - slots)
        priorities[np.argpartition(priorities, excess)[:excess]] = np.nan
        priorities[keys] = priority(i, keys)
    return hits / steps.size


def baselines(routes: np.ndarray, experts: int, slots: int) -> dict[str, float]:
    """Returns the hit rates of the standard policies, by name, for `routes` of shape [tokens, layers, top_k]."""
    _, layers, top_k = routes.shape
    steps = (routes + experts * np.arange(layers)[:, None]).reshape(-1, top_k)  # a key for each (layer, expert)
    next_use = np.empty(steps.shape)  # the step at which each key in `steps` is used again
    upcoming = np.full(steps.max() + 1, 1e9)
    for i in reversed(range(len(steps))):
        next_use[i] = upcoming[steps[i]]
        upcoming[steps[i]] = i
    counts = np.zeros(steps.max() + 1)

    def frequency(i: int, keys: np.ndarray) -> np.ndarray:
        counts[keys] += 1
        return counts[keys] + i / len(steps)  # The fraction breaks ties in favour of recent use.

    return {
        "LRU": replay(steps, slots, lambda i, keys: np.full(len(keys), i)),
        "LFU": replay(steps, slots, frequency),
        "static": np.sort(np.bincount(steps.ravel()))[-slots:].sum() / steps.size,
        "optimum": replay(steps, slots, lambda i, keys: -next_use[i]),
    }


@click.command(help=__doc__)
@click.argument("trace", type=Path)
@click.argument("experts", type=int)
@click.option("--shuffle", is_flag=True, help="Put the tokens in random order first.")
def main(trace: Path, experts: int, shuffle: bool) -> None:
    routes = traces.read(trace)
    if shuffle:
        routes = np.random.default_rng(0).permutation(routes)
    for share in SHARES:
        slots = int(share * experts * routes.shape[1])
        rates = baselines(routes, experts, slots) | {"ours": traces.hits(routes, experts, slots).mean()}
        better = max(rates["LRU"], rates["LFU"])
        closed = (rates["ours"] - better) / max(rates["optimum"] - better, 1e-9)
        cells = [f"{name} {rate:5.1%} " for name, rate in rates.items()]
        print(f"{share:4.0%} cached:", *cells, f"gap closed {closed:.0%}")


if __name__ == "__main__":
    main()
