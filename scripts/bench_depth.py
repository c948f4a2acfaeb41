"""Measures the host's time in decoding at K3's depth: 93 layers of 896 experts, 16 a token, at a tiny width.

    python scripts/bench_depth.py FOLDER [--rounds 5] [--only policy|cpu|metal] [--json]

The model (0.7 GB) is written to FOLDER unless it is there already. Its matrices are so small that nearly all the time
goes to Python and to MLX's graphs. Each figure is the least CPU time of several rounds, on one core where the system
allows that choice.

\b
policy  The cache policy alone, on random routes, with a full cache of each size.
cpu     The whole forward pass on the C kernels.
metal   The whole forward pass through the Metal dispatch code and MLX's own `metal_kernel`. MLX only traces the graph,
        so no GPU is needed. Running the kernels, encoding their commands and waiting for the GPU are left out.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import click
import mlx.core as mx
import numpy as np
import synthetic

import mlx_kimi
from mlx_kimi.engine.model import Model
from mlx_kimi.experts.policy import Policy
from mlx_kimi.kernels import OPERATIONS, gpu, metal_kernels
from mlx_kimi.utils.memory import from_numpy

# The MLA layers keep K3's 96 heads, since Metal's dispatch code has a job for each head.
CONFIG = synthetic.text_config(
    "KKKM" * 23 + "M",
    {"num_heads": 2, "head_dim": 64},
    vocab_size=576,
    hidden_size=128,
    intermediate_size=256,
    q_lora_rank=128,
    kv_lora_rank=128,
    qk_nope_head_dim=8,
    qk_rope_head_dim=16,
    v_head_dim=8,
    moe_intermediate_size=32,
    routed_expert_hidden_size=64,
)
SLOTS = (1500, 40000)  # the sizes of the expert cache that the policy is timed with
TOKENS = 4  # the tokens of one round
CONTEXT = 4  # the tokens that are decoded before those


def least_seconds(work: Callable[[], object], rounds: int) -> float:
    """Returns the least CPU time of `rounds` calls of `work`, after one call that warms every cache."""
    times = []
    for _ in range(1 + rounds):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times[1:])


def random_routes(config: synthetic.Config, tokens: int) -> np.ndarray:
    """Returns routes [tokens, MoE layers, top_k] in which all experts are equally likely."""
    scores = np.random.default_rng(0).random((tokens, len(synthetic.moe_layers(config)), config["num_experts"]))
    return scores.argsort()[..., : config["num_experts_per_token"]]


def policy_seconds(config: synthetic.Config, slots: int, rounds: int) -> float:
    """Returns the policy's time for one token, in a full cache of `slots` slots."""
    routes = random_routes(config, (1 + rounds) * TOKENS)
    num_layers, num_experts = routes.shape[1], config["num_experts"]
    policy = Policy([1] * slots, dict.fromkeys(range(num_layers), 1), num_experts)
    policy.restore(slots, [(slot, (slot % num_layers, slot // num_layers)) for slot in range(slots)])
    remaining = iter(routes)

    def replay() -> None:
        for _ in range(TOKENS):
            for layer, chosen in enumerate(next(remaining)):
                policy.observe(layer, chosen[None])
                keys = [(layer, expert) for expert in chosen.tolist()]
                policy.claim([key for key in keys if key not in policy.slot_of])
                policy.pinned.clear()

    return least_seconds(replay, rounds) / TOKENS


def context_cache(model: Model) -> list[Any]:
    """Returns the cache of a sequence of CONTEXT tokens."""
    cache = model.make_cache()
    for token in range(CONTEXT):
        model.next_logits([token], cache)
    return cache


def cpu_seconds(model: Model, rounds: int) -> float:
    """Returns the time of one token on the C kernels. Each round decodes the same tokens, so no expert is missing."""
    context = context_cache(model)

    def decode() -> None:
        cache = [layer.prefix(CONTEXT) for layer in context]
        for token in range(TOKENS):
            model.next_logits([token], cache)

    return least_seconds(decode, rounds) / TOKENS


def metal_seconds(model: Model, config: synthetic.Config, rounds: int) -> float:
    """Returns the time to build one token's Metal graph with no expert missing. It leaves `model` unable to compute."""
    context = context_cache(model)
    routes = [from_numpy(chosen[None].astype(np.uint32)) for chosen in random_routes(config, 1)[0]]
    metal = metal_kernels()
    for name in OPERATIONS:
        setattr(model.kernels, name, getattr(metal, name))
    upcoming: Iterator[mx.array] = iter(())

    def known_route(*arguments: Any) -> tuple[mx.array, mx.array]:
        """Stands in for the router's result, which no GPU computes. Predictions for prefetching get some routes too."""
        _, weights = metal.route(*arguments)
        return next(upcoming), weights

    def decode() -> None:
        nonlocal upcoming
        for token in range(TOKENS):
            upcoming = iter(routes * 2)
            with model.experts.one_pass():
                model.network(mx.array([token]), [layer.prefix(CONTEXT) for layer in context], None)

    seconds = []

    def traced(x: mx.array) -> mx.array:
        seconds.append(least_seconds(decode, rounds) / TOKENS)
        return x

    model.kernels.route = known_route
    mx.eval([gpu.unused(dtype) for dtype in (mx.float32, mx.float16, mx.uint32)])
    with ExitStack() as patches:
        patches.callback(gpu.compiled.cache_clear)  # These kernels count as checked, but have never run.
        for name in ("eval", "async_eval"):
            patches.enter_context(mock.patch.object(mx, name, lambda *_: None))
        mx.export_function(lambda _: None, traced, mx.zeros(1))  # type: ignore[call-overload, unused-ignore]
    return seconds[0]


def measure(folder: Path, config: synthetic.Config, parts: list[str], rounds: int) -> dict[str, float]:
    """Returns the milliseconds of each measurement in `parts`, by a label that says what they are for."""
    seconds = {}
    if "policy" in parts:
        seconds |= {f"policy, {slots:,} slots, a token": policy_seconds(config, slots, rounds) for slots in SLOTS}
    if "cpu" in parts or "metal" in parts:
        if not (folder / "depth.waste").exists():
            synthetic.write_container(folder / "depth.waste", config)
        model, _ = mlx_kimi.load(folder / "depth.waste")
        with model:
            if "cpu" in parts:
                seconds["cpu, a cached layer"] = cpu_seconds(model, rounds) / config["num_hidden_layers"]
            if "metal" in parts:
                seconds["metal, a cached layer"] = metal_seconds(model, config, rounds) / config["num_hidden_layers"]
    return {label: 1000 * value for label, value in seconds.items()}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=5, help="How many times to repeat each measurement.")
@click.option(
    "--only", type=click.Choice(["policy", "cpu", "metal"]), multiple=True, help="Make only this measurement."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object of milliseconds.")
def main(folder: Path, rounds: int, only: tuple[str, ...], as_json: bool) -> None:
    if hasattr(os, "sched_setaffinity"):  # Idle C threads spin, which would count as CPU time.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results = measure(folder, CONFIG, list(only or ["policy", "cpu", "metal"]), rounds)
    print(json.dumps(results) if as_json else "\n".join(f"{label}: {ms:.2f} ms" for label, ms in results.items()))


if __name__ == "__main__":
    main()
