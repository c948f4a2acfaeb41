"""Hit rates of the cache policy on recorded routes, beside LRU, LFU and Belady's optimum.

    python scripts/replay_traces.py TRACE.jsonl EXPERTS_A_LAYER [--shuffle]

--shuffle puts the tokens in random order. Then nothing can be learned from the past but each expert's
overall share, so no policy can do better, on average, than "static": the most used experts, known in advance.
"""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from mlx_kimi.memplan import traces

SHARES = (0.01, 0.03, 0.05, 0.1, 0.25)


def replay(steps: np.ndarray, slots: int, worth: Callable[[int, np.ndarray], np.ndarray]) -> float:
    """`steps` has a row of keys for each layer of each token. `worth` rates the keys that a step just used."""
    held, hits = np.full(steps.max() + 1, np.nan), 0
    for i, keys in enumerate(steps):
        hits += int(np.count_nonzero(~np.isnan(held[keys])))
        held[keys] = np.inf  # pinned
        excess = max(0, int(np.count_nonzero(~np.isnan(held))) - slots)
        held[np.argpartition(held, excess)[:excess]] = np.nan
        held[keys] = worth(i, keys)
    return hits / steps.size


def baselines(routes: np.ndarray, experts: int, slots: int) -> dict[str, float]:
    steps = (routes + experts * np.arange(routes.shape[1])[:, None]).reshape(-1, routes.shape[2])
    next_use, upcoming, counts = np.empty(steps.shape), np.full(steps.max() + 1, 1e9), np.zeros(steps.max() + 1)
    for i in reversed(range(len(steps))):
        next_use[i], upcoming[steps[i]] = upcoming[steps[i]], i

    def frequency(i: int, keys: np.ndarray) -> np.ndarray:
        counts[keys] += 1
        return counts[keys] + i / len(steps)

    return {
        "LRU": replay(steps, slots, lambda i, keys: np.full(len(keys), i)),
        "LFU": replay(steps, slots, frequency),
        "static": np.sort(np.bincount(steps.ravel()))[-slots:].sum() / steps.size,
        "optimum": replay(steps, slots, lambda i, keys: -next_use[i]),
    }


@click.command(help=__doc__)
@click.argument("trace", type=Path)
@click.argument("experts", type=int)
@click.option("--shuffle", is_flag=True)
def main(trace: Path, experts: int, shuffle: bool) -> None:
    routes = traces.read(trace)
    routes = np.random.default_rng(0).permutation(routes) if shuffle else routes
    for share in SHARES:
        slots = int(share * experts * routes.shape[1])
        rates = baselines(routes, experts, slots) | {"ours": traces.hits(routes, experts, slots).mean()}
        better = max(rates["LRU"], rates["LFU"])
        closed = (rates["ours"] - better) / max(rates["optimum"] - better, 1e-9)
        print(
            f"{share:4.0%} cached:", *(f"{name} {rate:5.1%} " for name, rate in rates.items()), f"closed {closed:.0%}"
        )


if __name__ == "__main__":
    main()
