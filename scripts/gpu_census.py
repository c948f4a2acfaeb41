"""Counts what one of K3's layers asks of a GPU: dispatches, host waits and bytes of temporaries.

    python scripts/gpu_census.py [--json]

The real layer, expert cache and dispatch code run at K3's size, with a 4-bit trunk and VQ3R experts.
MLX only traces the graph, so nothing is computed and no GPU is needed. When streaming, every expert is missed, and
reads arrive one by one.
"""

import json
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.experts import ExpertCache, slot_bytes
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
from mlx_kimi.utils.units import MB

LAYERS = {"KDA": 49, "MLA": 47, "KDA, starting a block": 48}
TOKENS = (1, 16, 512, 8192)
CONTEXT = 1000  # tokens before the pass
SLOTS = 900  # about what a 64 GB Mac has
_VIEWS = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "Squeeze",
    "ExpandDims",
    "View",
    "Slice",
    "Split",
    "Transpose",
    "Broadcast",
}
_IN_PLACE = {"Scatter", "SliceUpdate"}
_JOB_WORDS = 13  # of packed.h's Job


@dataclass
class Census:
    dispatches: int = 0
    host_waits: int = 0
    expert_batches: int = 0
    expert_weight_reads: float = 0  # how many times an expert's packed weights are read, on average
    temporary_bytes: int = 0  # allocated in all
    peak_temporary_bytes: int = 0  # alive at once, if the GPU keeps up with the host


class OneByOne:
    """Stands in for the reader threads. A read finishes only when it is waited for."""

    def __init__(self, banks: dict[int, Any]) -> None:
        self.store, self._queue = SimpleNamespace(banks=banks), deque[Read]()
        self.submit, self.abandon = self._queue.extend, self._queue.clear

    def __len__(self) -> int:
        return 1

    def finished(self, wait: bool) -> list[Read]:
        if not wait:
            return []
        read = self._queue.popleft()
        read.offsets = [0] * len(self.store.banks[read.layer].layout.parts)
        return [read]


def build_layers(config: KimiConfig, first: int, kernels: Kernels) -> tuple[Layer, Layer, ExpertCache]:
    """A layer, the next, and their empty cache. No weight is ever written or read."""
    layout = ExpertLayout.uniform(config.expert_width, config.moe_intermediate_size, VQ())
    codebooks = (np.zeros(VQ().codebook.shape, np.float16),) * 3
    stored = PRESETS["kimi-k3"].as_checkpoint().banks
    banks = {i: replace(stored[i], layout=layout, codebooks=codebooks) for i in (first, first + 1, first + 2)}
    readers: Any = OneByOne(banks)
    cache = ExpertCache(readers, [slot_bytes(banks[first])] * SLOTS, Share(0, 1))

    layers = Layer(config, first, kernels), Layer(config, first + 1, kernels)
    for module in (module for layer in layers for module in layer.modules() if isinstance(module, Linear)):
        encoding = Affine(module.min_bits, 128, centered=True)
        parts = tuple(memory.allocate(part.shape, part.dtype) for part in encoding.parts(module.rows, module.cols))
        module.hold(Matrix(encoding, module.rows, module.cols, parts))
    for layer in layers:
        layer.block_sparse_moe.experts.attach(cache)
        mx.eval(layer.parameters())
    return *layers, cache


def fill(cache: ExpertCache, layer: int, routes: np.ndarray) -> None:
    with cache.one_pass():
        cache.request(layer, routes)
        deque(cache.batches(), maxlen=0)


@contextmanager
def counting_waits(census: Census, results: list[mx.array]) -> Iterator[None]:
    """Collects what would be evaluated. `mx.eval` is a wait if any of it was not there at the last one."""
    finished: set[int] = set()
    queued = False

    def evaluate(*trees: Any, waits: bool) -> None:
        nonlocal queued
        arrays = [array for _, array in tree_flatten(list(trees)) if isinstance(array, mx.array)]
        results.extend(map(mx.stop_gradient, arrays))  # new objects, since an assignment changes an array's graph
        queued = queued or not waits or any(id(array) not in finished for array in arrays)
        if waits:
            census.host_waits += queued
            finished.update(map(id, arrays))
            queued = False
        kept.extend(arrays)

    kept: list[mx.array] = []  # so that no id is used again
    with (
        mock.patch.object(mx, "eval", lambda *trees: evaluate(*trees, waits=True)),
        mock.patch.object(mx, "async_eval", lambda *trees: evaluate(*trees, waits=False)),
    ):
        yield


def one_dispatch(*arrays: mx.array, **_: object) -> mx.array:
    """Stands in for an operation that MLX fuses on a GPU but not on a CPU. The result is shaped as the first array."""
    inputs = [array for array in arrays if isinstance(array, mx.array)]
    kernel: Any = mx.fast.metal_kernel("fused", [f"input{i}" for i in range(len(inputs))], ["y"], "")
    shapes, dtypes = [inputs[0].shape], [inputs[0].dtype]
    return kernel(inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=(1, 1, 1), threadgroup=(1, 1, 1))[0]


def count_graph(census: Census, primitives: Sequence[dict[str, Any]]) -> None:
    """Adds up dispatches and bytes as MLX's Metal back end would make them."""
    owner: dict[str, str] = {}  # of each view's memory
    strided: set[str] = set()  # views that are not contiguous, which a kernel of ours or a reshape must copy
    sizes: dict[str, int] = {}
    born: dict[str, int] = {}
    last_used: dict[str, int] = {}

    def allocate(name: str, shape: Sequence[int], dtype: mx.Dtype, step: int) -> None:
        sizes[name], born[name], last_used[name] = math.prod(shape) * dtype.size, step, step

    for step, primitive in enumerate(primitives):
        name, inputs, outputs = primitive["name"], primitive["inputs"], primitive["outputs"]
        for key, shape, dtype in inputs:
            last_used[owner.get(key, key)] = step
            if key in strided and name in ("CustomKernel", "Reshape", "Flatten"):
                census.dispatches += 1
                allocate(f"copy of {key} at {step}", shape, dtype, step)
        if name in _VIEWS | _IN_PLACE | {"StopGradient"}:
            source, source_shape, _ = inputs[0]
            for key, shape, _ in outputs:
                owner[key] = owner.get(source, source)
                if not is_contiguous(name, source_shape, shape) or (source in strided and "shape" not in name):
                    strided.add(key)
            census.dispatches += name in _IN_PLACE
            continue
        census.dispatches += len(inputs) if name in ("Concatenate", "Pad") else 1
        for key, shape, dtype in outputs:
            allocate(key, shape, dtype, step)

    changes = Counter[int]()
    for key, size in sizes.items():
        changes[born[key]] += size
        changes[last_used[key] + 1] -= size
    census.temporary_bytes += sum(sizes.values())
    census.peak_temporary_bytes += int(np.cumsum([changes[step] for step in sorted(changes)]).max())


def is_contiguous(name: str, before: Sequence[int], after: Sequence[int]) -> bool:
    """Of a view of a contiguous array."""
    if name in ("Slice", "Split"):
        first = next((axis for axis, size in enumerate(after) if size > 1), len(after))
        return tuple(after[first + 1 :]) == tuple(before[first + 1 :])
    if name in ("Transpose", "Broadcast"):
        return [size for size in before if size > 1] == [size for size in after if size > 1]
    return True


def take_census(
    kind: str,
    tokens: int,
    streaming: bool,
    designs: Designs | None = None,
    dtype: mx.Dtype = mx.float32,
    latents: Dense | Affine | None = None,
) -> Census:
    config, index, kernels = KimiConfig.from_dict(PRESETS["kimi-k3"].config), LAYERS[kind], metal_kernels()
    kernels.use("experts", (designs or Designs()).implementation)
    layer, following, cache = build_layers(config, index, kernels)
    scores = np.random.default_rng(0).random((tokens, config.num_experts))
    routes = np.argsort(scores, axis=1)[:, : config.num_experts_per_token]
    for cached_layer in (index + 1, index + 2) if streaming else (index,):  # when streaming, no slot is empty
        fill(cache, cached_layer, np.arange(config.num_experts).reshape(-1, config.num_experts_per_token))
    state: Any = KDACache(config) if index in config.kda_layers else LatentCache(latents or Dense(dtype))
    if isinstance(state, LatentCache):
        state.append(mx.zeros((CONTEXT, config.kv_lora_rank + config.qk_rope_head_dim)))
    x, saved = (memory.allocate((*count, tokens, config.hidden_size), dtype) for count in ((), (4,)))
    mx.eval(state.state, [gpu.unused(each) for each in (mx.float32, mx.float16, mx.uint32)])

    census, results, primitives = Census(), list[mx.array](), list[dict[str, Any]]()
    route, experts, launch = kernels.route, kernels.experts, gpu.launch

    def known_route(*arguments: Any) -> tuple[mx.array, mx.array]:
        chosen, weights = route(*arguments)
        results.append(chosen)
        return memory.from_numpy(routes), weights

    def counted_experts(*arguments: Any) -> mx.array:
        census.expert_batches += 1
        return experts(*arguments)

    def counted_launch(name: str, defines: gpu.Defines, inputs: Any, *others: Any, **options: Any) -> list[mx.array]:
        if inputs.get("codes0") is cache.pool.segments[0]:
            products = np.count_nonzero(np.array(inputs["jobs"])[::_JOB_WORDS])
            census.expert_weight_reads += products * inputs.get("matrices", 1) / 3 / len(np.unique(routes))
        return launch(name, defines, inputs, *others, **options)

    def run(x: mx.array) -> list[mx.array]:
        stream = Residuals(x, kernels)
        stream.add(x)
        stream._saved = saved
        with counting_waits(census, results):
            layer(stream, [state], following.block_sparse_moe)
        return [*results, *stream._terms, stream._saved, *(array for _, array in tree_flatten(state.state))]

    vars(kernels).update(route=known_route, experts=counted_experts)
    with ExitStack() as patches:
        for owner, name, stand_in in (
            (gpu, "launch", counted_launch),
            (gpu, "compiled", gpu.compiled.__wrapped__),
            (gpu, "evaluate_first_use", lambda *_: None),  # as after the self-check
            (mx.fast, "rms_norm", one_dispatch),
            (mx.fast, "scaled_dot_product_attention", one_dispatch),
        ):
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        mx.export_function(primitives.append, run, x)  # type: ignore[call-overload, unused-ignore]

    census.temporary_bytes = census.peak_temporary_bytes = 4 * routes.size * config.expert_width  # the experts' outputs
    count_graph(census, [primitive for primitive in primitives if primitive["type"] == "primitive"])
    census.expert_weight_reads = round(census.expert_weight_reads, 2)
    return census


def all_censuses() -> Iterator[tuple[str, int, bool, Census]]:
    for kind in ("KDA", "MLA"):
        for tokens in TOKENS:
            for streaming in (False, True):
                yield kind, tokens, streaming, take_census(kind, tokens, streaming)


def table() -> str:
    """As the docs have it. Where two numbers are given, the second is when streaming."""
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
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def main(as_json: bool) -> None:
    if as_json:
        rows = [{"layer": kind, "tokens": n, "streaming": s, **asdict(census)} for kind, n, s, census in all_censuses()]
        print(json.dumps(rows, indent=1))
    else:
        print(table())


if __name__ == "__main__":
    main()
