"""Measures a model's speed and where each token's time goes, and compares them with what the hardware would allow."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.api.generate import stream_generate
from mlx_kimi.engine.model import Model
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import OPERATIONS
from mlx_kimi.memplan import probes
from mlx_kimi.memplan.machine import processor_name
from mlx_kimi.text import Tokenizer
from mlx_kimi.utils.awake import awake

FORMAT_VERSION = 1


@contextmanager
def _timed_kernels(model: Model) -> Iterator[Counter[str]]:
    """Times the model's kernels within the block. Yields the seconds spent in them, under "experts" and "trunk".

    It waits for each kernel to finish, so a GPU no longer overlaps its work with Python's.
    """
    seconds: Any = Counter()
    originals = {name: getattr(model.kernels, name) for name in OPERATIONS}

    def timed(name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            part = "experts" if name == "experts" else "trunk"
            seconds_before = seconds[part]
            start = time.perf_counter()
            result = originals[name](*arguments)
            mx.eval(result)
            # Assign, and do not add: a kernel may call other timed kernels, whose time must not count twice.
            seconds[part] = seconds_before + time.perf_counter() - start
            return result

        return call

    vars(model.kernels).update({name: timed(name) for name in originals})
    try:
        yield seconds
    finally:
        vars(model.kernels).update(originals)


def _decode(model: Model, tokens: list[int], cache: Any) -> float:
    """Feeds `tokens` to the model one at a time, and returns the mean seconds for a token."""
    start = time.perf_counter()
    for token in tokens:
        model.next_logits([token], cache)
    return (time.perf_counter() - start) / len(tokens)


def _seconds_by_part(model: Model, tokens: list[int], cache: Any) -> dict[str, float]:
    """Decodes `tokens` with the kernels timed. Returns a token's seconds in the trunk, experts, disk and Python."""
    waited_before = model.experts.seconds_waited
    with _timed_kernels(model) as kernel_seconds:
        token_seconds = _decode(model, tokens, cache)
    parts = {
        "trunk": kernel_seconds["trunk"] / len(tokens),
        "experts": kernel_seconds["experts"] / len(tokens),
        "disk": (model.experts.seconds_waited - waited_before) / len(tokens),
    }
    parts["python"] = token_seconds - sum(parts.values())
    return parts


def _trial(model: Model, prompt: list[int], reply: list[int]) -> dict[str, float]:
    """Times one prompt and one reply, and returns the figures beside the best that the hardware would allow."""
    footprint = model.plan.footprint
    cache = model.make_cache()
    before_prompt = model.stats
    start = time.perf_counter()
    model.next_logits(prompt, cache)
    after_prompt = model.stats
    prompt_seconds = time.perf_counter() - start

    token_seconds = _decode(model, reply, cache)
    after_reply = model.stats
    # Use other tokens this time, since the same ones would find their experts in the cache.
    parts = _seconds_by_part(model, [(token + 1) % model.vocab_size for token in reply], cache)

    # The hardware's limits are measured in every trial, since the speed of a shared machine drifts.
    memory_speed = probes.memory_speed(model.backend)
    product_flops = probes.product_speed(model.backend)
    disk_speed = probes.disk_speed(footprint.expert_files, footprint.expert_bytes)
    hit_rate = (after_reply.reused - after_prompt.reused) / (len(reply) * footprint.token_experts)
    limits = {  # the fewest seconds that each part of a token could take
        "trunk": model.plan.trunk_bytes / memory_speed,
        "experts": footprint.token_expert_bytes / memory_speed,
        "disk": (1 - hit_rate) * footprint.token_expert_bytes / disk_speed,
    }
    min_token_seconds = max(limits["trunk"] + limits["experts"], limits["disk"])
    prompt_bytes = after_prompt.bytes_read - before_prompt.bytes_read
    prompt_flops = len(prompt) * (footprint.trunk_flops + footprint.expert_flops)
    min_prompt_seconds = max(prompt_flops / product_flops, prompt_bytes / disk_speed)
    return {
        "prompt_tps": len(prompt) / prompt_seconds,
        "prompt_limit_tps": len(prompt) / min_prompt_seconds,
        "prompt_share_of_limit": min_prompt_seconds / prompt_seconds,
        "prompt_bytes_read": prompt_bytes,
        "generation_tps": 1 / token_seconds,
        "generation_limit_tps": 1 / min_token_seconds,
        "generation_share_of_limit": min_token_seconds / token_seconds,
        "hit_rate": hit_rate,
        "bytes_read_per_token": (after_reply.bytes_read - after_prompt.bytes_read) / len(reply),
        **{f"{name}_seconds": seconds for name, seconds in parts.items()},
        **{f"{name}_limit_seconds": seconds for name, seconds in limits.items()},
        "memory_bytes_per_second": memory_speed,
        "disk_bytes_per_second": disk_speed,
        "product_flops": product_flops,
    }


def _draft_trial(model: Model, tokenizer: Tokenizer, prompt: list[int], num_tokens: int) -> dict[str, float]:
    """Times one greedy reply with the model's drafter, and then the same reply without it.

    An untimed run comes first, so that both timed ones find the expert cache equally warm.
    """
    list(stream_generate(model, tokenizer, prompt, num_tokens, draft="off"))
    drafted = list(stream_generate(model, tokenizer, prompt, num_tokens))
    undrafted = list(stream_generate(model, tokenizer, prompt, num_tokens, draft="off"))
    undrafted_tps = undrafted[-1].generation_tps  # 0 if the reply ended with its first token
    return {
        "draft_speedup": drafted[-1].generation_tps / undrafted_tps if undrafted_tps else 1.0,
        "drafted_share": sum(step.from_draft for step in drafted) / len(drafted),
    }


@awake()
def bench(
    model: Model, tokenizer: Tokenizer, prompt_tokens: int, generation_tokens: int, trials: int
) -> dict[str, Any]:
    """Benchmarks a model, and returns what `mlx_kimi bench --json` prints. Each figure is the median of the trials.

    The tokens are random, so that no reply repeats itself and finds all its experts in the cache.
    """
    needed = prompt_tokens + 2 * generation_tokens  # Each trial decodes twice: for the speed, and to time the parts.
    if needed > model.plan.context:
        raise InputError(f"This benchmark needs a context of {needed}, not {model.plan.context}. Raise --context.")
    random = np.random.default_rng(0)

    def random_tokens(count: int) -> list[int]:
        return random.integers(0, model.vocab_size, count).tolist()

    model.next_logits(random_tokens(min(prompt_tokens, 2)), model.make_cache())  # Warm up, to compile the kernels.
    results = [_trial(model, random_tokens(prompt_tokens), random_tokens(generation_tokens)) for _ in range(trials)]
    if model.plan.options.drafts:
        for result in results:
            result |= _draft_trial(model, tokenizer, random_tokens(prompt_tokens), generation_tokens)
    return {
        "format_version": FORMAT_VERSION,
        "processor": processor_name(),
        "backend": model.backend,
        "io": model.experts.store.method,
        "prompt_tokens": prompt_tokens,
        "generation_tokens": generation_tokens,
        "trials": trials,
        **{key: statistics.median(result[key] for result in results) for key in results[0]},
    }
