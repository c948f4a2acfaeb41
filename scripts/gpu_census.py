"""Counts the GPU work of one K3 layer: kernel dispatches, host waits, and bytes of temporary arrays.

    python scripts/gpu_census.py [--json]

The real layer, expert cache and dispatch code run at K3's size, with VQ3R experts and all other weights in 4 bits.
MLX only traces the graph, so nothing is computed and no GPU is needed. Each case is counted twice: with every expert
cached, and "streaming", where every expert misses the cache and the reads finish one by one.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import mlx.core as mx
import numpy as np
from gpu_graph_cost import graph_cost
from mlx.utils import tree_flatten

from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.experts import ExpertCache, slot_bytes
from mlx_kimi.experts.groups import GROUP_ROWS
from mlx_kimi.experts.readers import Read
from mlx_kimi.kernels import Kernels, gpu, metal_kernels
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.loading.architectures.kimi_presets import PRESETS
from mlx_kimi.model.kimi.kda import KDACache
from mlx_kimi.model.kimi.model import Layer
from mlx_kimi.model.kimi.residuals import Residuals
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import VQ, Affine, Dense, ExpertLayout, Matrix
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import MB, ceil_div

LAYERS = {"KDA": 49, "MLA": 47, "KDA, starting a block": 48}  # the index of one layer of each kind
TOKENS = (1, 16, 512, 8192)  # the lengths of the forward passes that are counted
BLOCK_ROWS = 1024  # as on a 64 GB Mac. A longer pass is a sweep.
CONTEXT = 1000  # how many tokens are already in the KV cache
SLOTS = 900  # the size of the expert cache, in experts: about what a 64 GB Mac has
_JOB_WORDS = 13  # the size of the struct Job in metal/packed.h, in 64-bit words


@dataclass
class Census:
    """The GPU work of one forward pass through one layer."""

    dispatches: int = 0  # kernel launches
    host_waits: int = 0  # how many times the host stops until the GPU has finished
    expert_batches: int = 0  # how many groups of experts were computed, each as its reads arrived
    expert_weight_reads: float = 0  # how many times the GPU reads an expert's packed weights, on average
    temporary_bytes: int = 0  # the total size of all temporary arrays
    peak_temporary_bytes: int = 0  # the most temporary bytes that are alive at once, if the GPU keeps up with the host


class FakeReaders:
    """Stands in for the threads that read experts. A read finishes only when it is waited for, one at a time."""

    def __init__(self, banks: dict[int, Any]) -> None:
        self.store = SimpleNamespace(banks=banks)
        self._queue = deque[Read]()
        self.submit = self._queue.extend
        self.abandon = self._queue.clear

    def __len__(self) -> int:
        return 1

    def finished(self, wait: bool) -> list[Read]:
        if not wait:
            return []
        read = self._queue.popleft()
        read.offsets = [0] * len(self.store.banks[read.layer].layout.parts)
        return [read]


def build_layers(config: KimiConfig, first: int, kernels: Kernels) -> tuple[Layer, Layer, ExpertCache]:
    """Returns layer `first`, the next layer and their empty expert cache. Weights are allocated but never touched."""
    layout = ExpertLayout.uniform(config.expert_width, config.moe_intermediate_size, VQ())
    codebooks = (np.zeros(VQ().codebook.shape, np.float16),) * 3
    stored = PRESETS["kimi-k3"].as_checkpoint().banks
    banks = {i: replace(stored[i], layout=layout, codebooks=codebooks) for i in (first, first + 1, first + 2)}
    readers: Any = FakeReaders(banks)
    cache = ExpertCache(readers, [slot_bytes(banks[first])] * SLOTS, Share(0, 1))

    layers = Layer(config, first, kernels), Layer(config, first + 1, kernels)
    for module in (module for layer in layers for module in layer.modules() if isinstance(module, Linear)):
        encoding = Affine(module.min_bits, 128, centered=True)
        parts = tuple(memory.allocate(part.shape, part.dtype) for part in encoding.parts(module.rows, module.cols))
        module.set_matrix(Matrix(encoding, module.rows, module.cols, parts))
    for layer in layers:
        layer.block_sparse_moe.experts.attach(cache)
        mx.eval(layer.parameters())
    return *layers, cache


def fill(cache: ExpertCache, layer: int, routes: np.ndarray) -> None:
    """Brings the experts that `routes` names into the cache."""
    with cache.one_pass():
        cache.request(layer, routes)
        for _ in cache.batches():
            pass


@contextmanager
def counting_waits(census: Census, results: list[mx.array]) -> Iterator[None]:
    """Replaces `mx.eval` and `mx.async_eval` with functions that count host waits and add their arrays to `results`.

    A call of `mx.eval` counts as a wait only if new work has been queued since the previous call.
    """
    finished: set[int] = set()  # the ids of the arrays that have been waited for
    kept: list[mx.array] = []  # keeps those arrays alive, so that Python does not reuse their ids
    queued = False

    def evaluate(*trees: Any, waits: bool) -> None:
        nonlocal queued
        arrays = [array for _, array in tree_flatten(list(trees)) if isinstance(array, mx.array)]
        # Record new array objects, because a later assignment into an array changes that array's graph.
        results.extend(map(mx.stop_gradient, arrays))
        queued = queued or not waits or any(id(array) not in finished for array in arrays)
        if waits:
            census.host_waits += queued
            finished.update(map(id, arrays))
            queued = False
        kept.extend(arrays)

    with (
        mock.patch.object(mx, "eval", lambda *trees: evaluate(*trees, waits=True)),
        mock.patch.object(mx, "async_eval", lambda *trees: evaluate(*trees, waits=False)),
    ):
        yield


def one_dispatch(*arrays: mx.array, **_: object) -> mx.array:
    """Stands in for an operation that MLX fuses on a GPU but not on a CPU. The result has the first array's shape."""
    inputs = [array for array in arrays if isinstance(array, mx.array)]
    kernel: Any = mx.fast.metal_kernel("fused", [f"input{i}" for i in range(len(inputs))], ["y"], "")
    shapes, dtypes = [inputs[0].shape], [inputs[0].dtype]
    return kernel(inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=(1, 1, 1), threadgroup=(1, 1, 1))[0]


def take_census(
    kind: str,
    tokens: int,
    streaming: bool,
    designs: Designs | None = None,
    dtype: mx.Dtype = mx.float32,
    latents: Dense | Affine | None = None,
) -> Census:
    """Traces a forward pass of `tokens` tokens through one layer, and returns its counts. `kind` is a key of `LAYERS`.

    `designs` chooses among the experts' Metal kernels, and `latents` is the encoding of an MLA layer's KV cache.
    """
    config = KimiConfig.from_dict(PRESETS["kimi-k3"].config)
    index = LAYERS[kind]
    kernels = metal_kernels()
    kernels.use("experts", (designs or Designs()).implementation)
    layer, following, cache = build_layers(config, index, kernels)
    scores = np.random.default_rng(0).random((tokens, config.num_experts))
    routes = np.argsort(scores, axis=1)[:, : config.num_experts_per_token]
    # When streaming, other layers' experts fill the cache, so that every read must also evict an expert.
    cached_layers = (index + 1, index + 2) if streaming else (index,)
    for cached_layer in cached_layers:
        fill(cache, cached_layer, np.arange(config.num_experts).reshape(-1, config.num_experts_per_token))
    state: Any = KDACache(config) if index in config.kda_layers else LatentCache(latents or Dense(dtype))
    if isinstance(state, LatentCache):
        state.append(mx.zeros((CONTEXT, config.kv_lora_rank + config.qk_rope_head_dim)))
    num_blocks = ceil_div(tokens, BLOCK_ROWS)
    block_shape = tokens // num_blocks, config.hidden_size
    blocks = [memory.allocate(block_shape, dtype) for _ in range(num_blocks)]
    saved = memory.allocate((4, *block_shape), dtype)  # the attention residuals of four earlier blocks of layers
    block_routes = cycle(np.split(routes, num_blocks))
    mx.eval(state.state, [gpu.unused(each) for each in (mx.float32, mx.float16, mx.uint32)])

    census = Census()
    results: list[mx.array] = []
    lasting: list[mx.array] = []  # the arrays that outlive the layer
    primitives: list[dict[str, Any]] = []
    route, experts, launch = kernels.route, kernels.experts, gpu.Dispatch.__call__

    def known_route(*arguments: Any) -> tuple[mx.array, mx.array]:
        chosen, weights = route(*arguments)
        results.append(chosen)
        if num_blocks > 1:  # A sweep reads the weights' values too, and a traced array has none.
            weights = memory.from_numpy(np.ones(weights.shape, np.float32))
        return memory.from_numpy(next(block_routes)), weights

    def counted_experts(*arguments: Any) -> mx.array:
        census.expert_batches += 1
        return experts(*arguments)

    def counted_launch(dispatch: gpu.Dispatch, *arrays: mx.array) -> list[mx.array]:
        inputs: dict[str, Any] = {**dict(zip(dispatch.variables, arrays, strict=True)), **dispatch.constants}
        if inputs.get("codes0") is cache.pool.segments[0]:
            products = np.count_nonzero(np.array(inputs["jobs"])[::_JOB_WORDS])
            census.expert_weight_reads += products * inputs.get("matrices", 1) / 3 / len(np.unique(routes))
        return launch(dispatch, *arrays)

    def run(*blocks: mx.array) -> list[mx.array]:
        streams = [Residuals(x, kernels) for x in blocks]
        for stream, x in zip(streams, blocks, strict=True):
            stream.add(x)
            stream.saved = saved
        with counting_waits(census, results):
            if num_blocks > 1:
                layer.sweep(streams, [[state]] * num_blocks, lambda _: None)
            else:
                layer(streams[0], [state], following.block_sparse_moe)
        kept = [[stream.terms, stream.saved] for stream in streams], state.state
        lasting.extend(array for _, array in tree_flatten(kept))
        return [*results, *lasting]

    vars(kernels).update(route=known_route, experts=counted_experts)
    with ExitStack() as patches:
        for owner, name, stand_in in (
            (gpu.Dispatch, "__call__", counted_launch),
            (gpu, "compiled", gpu.compiled.__wrapped__),
            (gpu, "evaluate_first_use", lambda *_: None),  # The kernels count as already checked.
            (mx.fast, "rms_norm", one_dispatch),
            (mx.fast, "scaled_dot_product_attention", one_dispatch),
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        mx.export_function(primitives.append, run, *blocks)  # type: ignore[call-overload, unused-ignore]

    (outputs,) = (item["outputs"] for item in primitives if item["type"] == "outputs")
    lasting_names = [name for name, _, _ in outputs[-len(lasting) :]]
    cost = graph_cost([primitive for primitive in primitives if primitive["type"] == "primitive"], lasting_names)
    # The experts' outputs are allocated outside the graph. A sweep holds only one group's at a time.
    output_bytes = 4 * config.expert_width
    outputs_at_once = GROUP_ROWS if num_blocks > 1 else routes.size
    census.dispatches = cost.dispatches
    census.temporary_bytes = routes.size * output_bytes + cost.temporary_bytes
    census.peak_temporary_bytes = outputs_at_once * output_bytes + cost.peak_temporary_bytes
    census.expert_weight_reads = round(census.expert_weight_reads, 2)
    return census


def all_censuses() -> Iterator[tuple[str, int, bool, Census]]:
    """Yields (layer kind, tokens, streaming, census) for every case."""
    for kind in ("KDA", "MLA"):
        for tokens in TOKENS:
            for streaming in (False, True):
                yield kind, tokens, streaming, take_census(kind, tokens, streaming)


def table() -> str:
    """Returns the docs' Markdown table. Where a cell has two numbers, they are for cached and streamed experts."""
    lines = [
        "| Layer | Tokens | Dispatches | Host waits | Reads of each expert | Temporaries, MB | At once, MB |",
        "|---|---|---|---|---|---|---|",
    ]
    rows = list(all_censuses())
    for (kind, tokens, _, cached), (*_, streamed) in zip(rows[::2], rows[1::2], strict=True):
        counts = f"{cached.dispatches} / {streamed.dispatches} | {cached.host_waits} / {streamed.host_waits}"
        sizes = f"{cached.temporary_bytes / MB:,.0f} | {cached.peak_temporary_bytes / MB:,.0f}"
        lines.append(f"| {kind} | {tokens:,} | {counts} | {cached.expert_weight_reads:.1f} | {sizes} |")
    return "\n".join(lines)


@click.command(help=__doc__)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a Markdown table.")
def main(as_json: bool) -> None:
    if as_json:
        rows = [
            {"layer": kind, "tokens": tokens, "streaming": streaming, **asdict(census)}
            for kind, tokens, streaming, census in all_censuses()
        ]
        print(json.dumps(rows, indent=1))
    else:
        print(table())


if __name__ == "__main__":
    main()
