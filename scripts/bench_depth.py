"""Measures the host's time in decoding at K3's depth: 93 layers of 896 experts, 16 a token, at a tiny width.

    python scripts/bench_depth.py FOLDER [--rounds 5] [--only policy|cpu|metal] [--json]

The model (0.7 GB) is written to FOLDER unless it is there already. Its matrices are so small that nearly all the time
goes to Python and to MLX's graphs. Each figure is the least CPU time of several rounds, on one core where the system
allows that choice.

\b
policy  The cache policy alone, on random routes, with a full cache of each size.
cpu     The whole forward pass on the C kernels, which are built only on Linux.
metal   The whole forward pass through the Metal dispatch code and MLX's own `metal_kernel`. MLX only traces the graph,
        so no GPU is needed. Running the kernels, encoding their commands and waiting for the GPU are left out.

A "cached layer" finds all its experts in the cache. It is "predicting" if it also runs the next layer's router, as a
layer does while any expert of the last pass was missing. "A read" is what each missing expert adds, on all threads.
The forecasts for Metal use those last two figures: see `memplan/speeds.py`.
"""

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import click
import mlx.core as mx
import numpy as np
import synthetic

import mlx_kimi
from mlx_kimi.engine.model import Model
from mlx_kimi.experts import ExpertCache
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
PARTS = ("policy", "cpu", "metal")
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


def cached_seconds(backend: str, decode: Callable[[], None], num_layers: int, rounds: int) -> dict[str, float]:
    """Returns a layer's time without and with prediction. `decode` must choose the same experts at every call."""
    seconds = {f"{backend}, a cached layer": least_seconds(decode, rounds)}
    with mock.patch.object(ExpertCache, "wants_prefetch", True):
        seconds[f"{backend}, a cached layer, predicting"] = least_seconds(decode, rounds)
    return {label: value / TOKENS / num_layers for label, value in seconds.items()}


def cpu_seconds(model: Model, config: synthetic.Config, rounds: int) -> dict[str, float]:
    """Times the forward pass on the C kernels."""
    context = context_cache(model)

    def decode() -> None:
        cache = [layer.prefix(CONTEXT) for layer in context]
        for token in range(TOKENS):
            model.next_logits([token], cache)

    return cached_seconds("cpu", decode, config["num_hidden_layers"], rounds)


def metal_seconds(model: Model, config: synthetic.Config, rounds: int) -> dict[str, float]:
    """Times building the forward pass's Metal graph. It leaves `model` unable to compute."""
    context = context_cache(model)
    num_layers = config["num_hidden_layers"]
    routes = random_routes(config, (1 + rounds) * TOKENS).astype(np.uint32)
    biases = [model.network.model.layers[i].block_sparse_moe.gate.e_score_correction_bias for i in model.experts.uses]
    tokens = [{id(bias): from_numpy(row[None]) for bias, row in zip(biases, token, strict=True)} for token in routes]
    token = tokens[0]
    metal = metal_kernels()

    def known_route(logits: mx.array, bias: mx.array, *options: Any) -> tuple[mx.array, mx.array]:
        """Replaces a router's choice, which no GPU computes, by a random one. Its bias tells which router it is."""
        _, weights = metal.route(logits, bias, *options)
        return token[id(bias)], weights

    def decode(upcoming: Iterable[dict[int, mx.array]]) -> None:
        nonlocal token
        for token in islice(upcoming, TOKENS):  # noqa: B007
            with model.experts.one_pass():
                model.network(mx.array([0]), [layer.prefix(CONTEXT) for layer in context], None)

    seconds: dict[str, float] = {}

    def traced(x: mx.array) -> mx.array:
        seconds.update(cached_seconds("metal", partial(decode, tokens), num_layers, rounds))
        model.experts.resize(min(SLOTS[0], len(model.experts.pool) // 8))
        before = model.stats
        streaming = least_seconds(partial(decode, iter(tokens)), rounds) / TOKENS
        reads = (model.stats.missed + model.stats.prefetched - before.missed - before.prefetched) / len(tokens)
        seconds["metal, a read"] = (streaming - num_layers * seconds["metal, a cached layer, predicting"]) / reads
        return x

    vars(model.kernels).update({name: getattr(metal, name) for name in OPERATIONS}, route=known_route)
    mx.eval([gpu.unused(dtype) for dtype in (mx.float32, mx.float16, mx.uint32)])
    with ExitStack() as patches:
        patches.callback(gpu.compiled.cache_clear)  # These kernels count as checked, but have never run.
        for name in ("eval", "async_eval"):
            patches.enter_context(mock.patch.object(mx, name, lambda *_: None))
        mx.export_function(lambda _: None, traced, mx.zeros(1))  # type: ignore[call-overload, unused-ignore]
    return seconds


def measure(folder: Path, config: synthetic.Config, parts: list[str], rounds: int) -> dict[str, float]:
    """Returns the milliseconds of each measurement in `parts`, by a label that says what they are for."""
    seconds: dict[str, float] = {}
    if "policy" in parts:
        seconds |= {f"policy, {slots:,} slots, a token": policy_seconds(config, slots, rounds) for slots in SLOTS}
    if "cpu" in parts or "metal" in parts:
        if not (folder / "depth.waste").exists():
            synthetic.write_container(folder / "depth.waste", config)
        model, _ = mlx_kimi.load(folder / "depth.waste")
        with model:
            if "cpu" in parts and model.backend == "cpu":
                seconds |= cpu_seconds(model, config, rounds)
            if "metal" in parts:
                seconds |= metal_seconds(model, config, rounds)
    return {label: 1000 * value for label, value in seconds.items()}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--rounds", type=click.IntRange(1), default=5, help="How many times to repeat each measurement.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Make only this measurement.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object of milliseconds.")
def main(folder: Path, rounds: int, only: tuple[str, ...], as_json: bool) -> None:
    if hasattr(os, "sched_setaffinity"):  # Idle C threads spin, which would count as CPU time.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results = measure(folder, CONFIG, list(only or PARTS), rounds)
    print(json.dumps(results) if as_json else "\n".join(f"{label}: {ms:.2f} ms" for label, ms in results.items()))


if __name__ == "__main__":
    main()
