"""A model's speed, where a token's time goes, and what this machine's limits would allow."""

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
    """Seconds in the kernels, as "experts" and "trunk". It waits for each, so a GPU loses its overlap."""
    seconds: Any = Counter()
    forms = {name: getattr(model.kernels, name) for name in OPERATIONS}

    def timed(name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            part = "experts" if name == "experts" else "trunk"
            before, began = seconds[part], time.perf_counter()
            result = forms[name](*arguments)
            mx.eval(result)
            seconds[part] = before + time.perf_counter() - began  # which includes the kernels that it is composed of
            return result

        return call

    vars(model.kernels).update({name: timed(name) for name in forms})
    try:
        yield seconds
    finally:
        vars(model.kernels).update(forms)


def _trial(model: Model, prompt: list[int], reply: list[int]) -> dict[str, float]:
    cache, footprint, backend = model.make_cache(), model.plan.footprint, model.backend
    before, began = model.stats, time.perf_counter()
    model.next_logits(prompt, cache)
    prompted, prompt_seconds = model.stats, time.perf_counter() - began

    def decode() -> float:
        began = time.perf_counter()
        for token in reply:
            model.next_logits([token], cache)
        return (time.perf_counter() - began) / len(reply)

    token_seconds, decoded, waited = decode(), model.stats, model.experts.seconds_waited
    with _timed_kernels(model) as kernels:
        reply = [(token + 1) % model.vocab_size for token in reply]
        split_seconds = decode()
    parts = {"trunk": kernels["trunk"], "experts": kernels["experts"], "disk": model.experts.seconds_waited - waited}
    parts = {name: seconds / len(reply) for name, seconds in parts.items()}
    parts["python"] = split_seconds - sum(parts.values())

    # The limits are measured in every trial, since a shared machine's speed drifts.
    memory, products = probes.memory_speed(backend), probes.product_speed(backend)
    disk = probes.disk_speed(footprint.expert_files, footprint.expert_bytes)
    needed = len(reply) * footprint.token_experts
    reused = (decoded.reused - prompted.reused) / needed
    limits = {
        "trunk": model.plan.trunk_bytes / memory,
        "experts": footprint.token_expert_bytes / memory,
        "disk": (1 - reused) * footprint.token_expert_bytes / disk,
    }
    token_limit = max(limits["trunk"] + limits["experts"], limits["disk"])
    prompt_bytes = prompted.bytes_read - before.bytes_read
    prompt_limit = max(len(prompt) * (footprint.trunk_flops + footprint.expert_flops) / products, prompt_bytes / disk)
    return {
        "prompt_tps": len(prompt) / prompt_seconds,
        "prompt_limit_tps": len(prompt) / prompt_limit,
        "prompt_share_of_limit": prompt_limit / prompt_seconds,
        "prompt_bytes_read": prompt_bytes,
        "generation_tps": 1 / token_seconds,
        "generation_limit_tps": 1 / token_limit,
        "generation_share_of_limit": token_limit / token_seconds,
        "hit_rate": reused,
        "bytes_read_per_token": (decoded.bytes_read - prompted.bytes_read) / len(reply),
        **{f"{name}_seconds": seconds for name, seconds in parts.items()},
        **{f"{name}_limit_seconds": seconds for name, seconds in limits.items()},
        "memory_bytes_per_second": memory,
        "disk_bytes_per_second": disk,
        "product_flops": products,
    }


def _draft_trial(model: Model, tokenizer: Tokenizer, prompt: list[int], num_tokens: int) -> dict[str, float]:
    """Times one greedy reply with the model's drafter, and then the same reply without it.

    An untimed run comes first, so that both timed ones find the expert cache equally warm.
    """
    _, drafted, plain = (
        list(stream_generate(model, tokenizer, prompt, num_tokens, draft=draft)) for draft in ("off", None, "off")
    )
    plain_tps = plain[-1].generation_tps  # 0 if the reply ended with its first token
    return {
        "draft_speedup": drafted[-1].generation_tps / plain_tps if plain_tps else 1.0,
        "drafted_share": sum(step.from_draft for step in drafted) / len(drafted),
    }


@awake()
def bench(
    model: Model, tokenizer: Tokenizer, prompt_tokens: int, generation_tokens: int, trials: int
) -> dict[str, Any]:
    """The median of each figure over the trials. Tokens are random, so that no reply repeats itself."""
    if (needed := prompt_tokens + 2 * generation_tokens) > model.plan.context:  # decoded plainly, then timed in parts
        raise InputError(f"This benchmark needs a context of {needed}, not {model.plan.context}. Raise --context.")
    random = np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return random.integers(0, model.vocab_size, count).tolist()

    model.next_logits(tokens(min(prompt_tokens, 2)), model.make_cache())  # compiles kernels
    results = [_trial(model, tokens(prompt_tokens), tokens(generation_tokens)) for _ in range(trials)]
    if model.plan.options.drafts:
        for result in results:
            result |= _draft_trial(model, tokenizer, tokens(prompt_tokens), generation_tokens)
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
