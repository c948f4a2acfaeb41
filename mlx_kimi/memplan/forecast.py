"""From a plan's sizes and a machine's speeds to tokens a second."""

from dataclasses import dataclass

import numpy as np

from mlx_kimi.memplan.demands import Demands
from mlx_kimi.memplan.hit_rates import GUESS, hit_rate
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.memplan.speeds import Speeds, speeds

PROMPT, ANSWER = 512, 1000  # tokens of the exchange that is forecast

# A prompt's tokens share experts, so they touch as many as this smaller number of independent tokens would.
# From the bytes that Argodrive read for K3 prompts of each length.
_PROMPT_TOKENS, _INDEPENDENT = (1, 5, 270, 618, 1533, 8192), (1, 4, 57, 84, 110, 190)


@dataclass(frozen=True)
class Forecast:
    """Every figure is a forecast. Decoding is early in the context, with a warm cache; a prompt finds it cold."""

    hit_rate: float
    hit_rate_source: str
    decode_tps: float
    decode_tps_range: tuple[float, float]
    decode_tps_at_full_context: float
    prefill_tps: float
    prefill_tps_range: tuple[float, float]
    load_seconds: float
    first_token_seconds: float
    answer_seconds: float  # from the prompt to the answer's last token
    token_seconds: dict[str, float]  # by what takes them. Experts are multiplied while others are read.
    limited_by: str
    disk_bytes_per_second: float


def token_parts(sizes: Sizes, speed: Speeds, hits: float, position: int) -> dict[str, float]:
    needs = sizes.demands
    cached = position * needs.usage.per_token + 2 * needs.usage.state
    return {
        "the drive": (1 - hits) * needs.token_expert_bytes / speed.disk,
        "the trunk": sizes.trunk_bytes / speed.trunk,
        "the experts' arithmetic": needs.token_expert_bytes / speed.experts,
        "attention": max(cached / speed.trunk, position * needs.usage.attention_flops / speed.flops),
        "Python": needs.layers * speed.layer_overhead + (1 - hits) * needs.token_experts * speed.read_overhead,
    }


def _decode_tps(parts: dict[str, float]) -> float:
    hidden = 0.75 * min(parts["the drive"], parts["the experts' arithmetic"])  # the last to arrive overlap nothing
    return 1 / (sum(parts.values()) - hidden)


def _touched(needs: Demands, tokens: float) -> float:
    """How many different experts a run of tokens needs."""
    independent = np.exp(np.interp(np.log(tokens), np.log(_PROMPT_TOKENS), np.log(_INDEPENDENT)))
    return needs.most_slots * (1 - (1 - needs.top_k / max(needs.experts, needs.top_k)) ** independent)


def _hit_rate(sizes: Sizes) -> tuple[float, str]:
    """A single run starts cold, so each expert misses the first time that it is needed."""
    needs, (prompt, reply) = sizes.demands, sizes.run or (0, 0)
    hits, source = hit_rate(needs, sizes.slots, sizes.options.routes)
    if prompt and reply:
        first_uses = _touched(needs, prompt + reply) - _touched(needs, prompt)
        hits = min(hits, float(1 - first_uses / (reply * needs.token_experts)))
    return hits, source


def prompt_seconds(sizes: Sizes, speed: Speeds, tokens: int) -> float:
    needs, passes = sizes.demands, -(-tokens // sizes.pass_rows)
    touched = _touched(needs, tokens / passes)
    reading = (touched + (passes - 1) * max(0, touched - sizes.slots)) * needs.expert_bytes / speed.disk
    experts = tokens * needs.expert_flops / speed.flops + passes * touched * needs.expert_bytes / speed.experts
    trunk = tokens * (needs.trunk_flops + tokens / 2 * needs.usage.attention_flops) / speed.flops
    overhead = passes * (sizes.trunk_bytes / speed.trunk + needs.layers * speed.layer_overhead)
    return float(trunk + overhead + max(reading, experts + passes * touched * speed.read_overhead))


def _scaled(speed: Speeds, compute: float, disk: float) -> Speeds:
    rates = [rate * compute for rate in speed[:3]]
    return Speeds(*rates, speed.disk * disk, speed.narrowing, *(s / compute for s in speed[5:]))  # type: ignore[call-arg]


def forecast(sizes: Sizes) -> Forecast:
    needs, speed = sizes.demands, speeds(sizes)
    hits, source = _hit_rate(sizes)
    prompt = min(PROMPT, sizes.context)
    position = min(sizes.run[0] if sizes.run else prompt, sizes.context)
    parts = token_parts(sizes, speed, hits, position)

    # No Mac has run these kernels, so their speed there is far less sure than a drive's or a measured one.
    low, high = (
        _scaled(speed, *by) for by in (((0.4, 0.7), (1.4, 1)) if sizes.machine.chip else ((0.75, 0.7), (1.25, 1.2)))
    )
    doubt = (1 - hits) * (0.3 if source.startswith(GUESS) else 0.15)
    slowest, fastest = (
        token_parts(sizes, low, max(0, hits - doubt), position),
        token_parts(sizes, high, hits + doubt, position),
    )

    first_token, stored = prompt_seconds(sizes, speed, prompt), needs.trunk_bytes(None)
    narrowing = needs.trunk_weights / speed.narrowing if sizes.trunk_bits else 0
    return Forecast(
        hit_rate=hits,
        hit_rate_source=source,
        decode_tps=_decode_tps(parts),
        decode_tps_range=(_decode_tps(slowest), _decode_tps(fastest)),
        decode_tps_at_full_context=_decode_tps(token_parts(sizes, speed, hits, sizes.context)),
        prefill_tps=prompt / first_token,
        prefill_tps_range=(prompt / prompt_seconds(sizes, low, prompt), prompt / prompt_seconds(sizes, high, prompt)),
        load_seconds=1 + stored / speed.disk + narrowing,
        first_token_seconds=first_token,
        answer_seconds=first_token + ANSWER / _decode_tps(token_parts(sizes, speed, hits, position + ANSWER // 2)),
        token_seconds=parts,
        limited_by=max(parts, key=parts.__getitem__),
        disk_bytes_per_second=speed.disk,
    )
