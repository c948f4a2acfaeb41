"""From a plan's sizes and a machine's speeds to tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_kimi.memplan.budget import divide_for_helper
from mlx_kimi.memplan.footprint import ModelFootprint
from mlx_kimi.memplan.hit_rates import GUESS, hit_rate
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.memplan.speeds import Speeds, speeds

PROMPT, ANSWER = 512, 1000  # tokens of the exchange that is forecast

# A prompt's tokens share experts, so they touch as many as this smaller number of independent tokens would.
# From the bytes that Argodrive read for K3 prompts of each length.
_PROMPT_TOKENS, _INDEPENDENT = (1, 5, 270, 618, 1533, 8192), (1, 4, 57, 84, 110, 190)
_HOP, _NETWORK = 0.15e-3, 1.2e9  # assumed, for a Thunderbolt bridge or 10 Gb Ethernet: seconds, and bytes a second
_MAX_COUNTED = 64  # experts of a layer whose division is worked out exactly


@dataclass(frozen=True)
class Forecast:
    """Every figure is a forecast. Decoding is early in the context, with a warm cache; a prompt finds it cold.

    With a batch, decoding counts the tokens of all its replies.
    """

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


def _busiest(top_k: int, chances: list[float]) -> np.ndarray:
    """How likely the busiest machine is to have 0, 1, 2 … of a token's experts, if each falls to one by its chance."""
    counts = np.arange(top_k + 1)
    factorials = np.cumprod(counts.clip(1), dtype=float)
    at_most = []
    for most in counts:  # a multinomial's probabilities are the coefficients of a product of exponential series
        series = max(0, 1 - sum(chances)) ** counts / factorials
        for chance in chances:
            series = np.convolve(series, (chance**counts / factorials)[: most + 1])[: top_k + 1]
        at_most.append(series[top_k] * factorials[top_k])
    return np.diff(at_most, prepend=0)


def _waited(footprint: ModelFootprint, speeds: Sequence[float], shares: list[float], tokens: int) -> float:
    """Seconds a pass, where each machine has a share of its own experts to get through. A layer waits for the last.

    Experts are whole, and each goes to the drive where it ends first.
    """
    distinct = footprint.experts * (
        1 - (1 - min(1, footprint.top_k / footprint.experts)) ** tokens
    )  # of unrelated tokens
    count = max(1, min(round(distinct), _MAX_COUNTED))
    ends = np.sort(np.outer(np.arange(1, count + 1), 1 / np.array(speeds)).ravel())[:count]
    chances = _busiest(count, [share / footprint.machines for share in shares])
    return float(chances[1:] @ ends) * distinct / count * footprint.layers * footprint.expert_bytes


def token_parts(sizes: Sizes, speed: Speeds, hits: list[float], position: int) -> dict[str, float]:
    """With a hit rate for each machine. A batch's pass is divided among its tokens."""
    footprint, batch, misses = sizes.footprint, sizes.options.batch, [1 - min(rate, 1) for rate in hits]
    cached, many = position * footprint.costs.per_token + 2 * footprint.costs.state, batch * (batch > 1) / speed.flops
    multiplying = _waited(footprint, [speed.experts], [1] * footprint.machines, batch)
    parts = {
        "the drive": _waited(footprint, speed.drives, misses, batch),
        "the trunk": max(sizes.trunk_bytes / speed.trunk, many * footprint.trunk_flops),
        "the experts' arithmetic": max(multiplying, many * footprint.expert_flops / footprint.machines),
        "attention": batch * max(cached / speed.trunk, position * footprint.costs.attention_flops / speed.flops),
        "Python": footprint.layers * speed.layer_overhead
        + batch * misses[0] * footprint.token_experts / footprint.machines * speed.read_overhead,
    }
    if footprint.machines > 1:
        parts["the network"] = _network_seconds(footprint, batch)
    return {name: seconds / batch for name, seconds in parts.items()}


def _network_seconds(footprint: ModelFootprint, rows: int) -> float:
    """Of one pass. A layer takes four collectives, each of which goes round the ring."""
    size = 4 * rows * footprint.layout.width * (1 + footprint.top_k / footprint.machines)
    return footprint.layers * (footprint.machines - 1) * (4 * _HOP + size / _NETWORK)


def _decode_tps(parts: dict[str, float]) -> float:
    hidden = 0.75 * min(parts["the drive"], parts["the experts' arithmetic"])  # the last to arrive overlap nothing
    return 1 / (sum(parts.values()) - hidden)


def _touched(footprint: ModelFootprint, tokens: float) -> float:
    """How many different experts a run of tokens needs."""
    independent = np.exp(np.interp(np.log(tokens), np.log(_PROMPT_TOKENS), np.log(_INDEPENDENT)))
    return footprint.all_experts * (1 - (1 - footprint.top_k / max(footprint.experts, footprint.top_k)) ** independent)


def _hit_rates(sizes: Sizes) -> tuple[list[float], str]:
    """For each machine, all being alike. A single run starts cold, so each expert misses when it is first needed."""
    footprint, (prompt, reply), most = sizes.footprint, sizes.run or (0, 0), 1.0
    if prompt and reply:
        most = float(
            1 - (_touched(footprint, prompt + reply) - _touched(footprint, prompt)) / (reply * footprint.token_experts)
        )
    rate, source = hit_rate(footprint, sizes.slots, sizes.options.routes)
    rates = [rate]
    if footprint.machines > 1:
        helper = divide_for_helper(footprint, sizes.machine, sizes.options, sizes.pass_rows)
        rates += [hit_rate(footprint, helper.slots, sizes.options.routes)[0]] * (footprint.machines - 1)
    return [min(rate, most) for rate in rates], source


def prompt_seconds(sizes: Sizes, speed: Speeds, tokens: int) -> float:
    footprint, passes = sizes.footprint, -(-tokens // sizes.pass_rows)
    touched = _touched(footprint, tokens / passes) / footprint.machines
    reading = (touched + (passes - 1) * max(0, touched - sizes.slots)) * footprint.expert_bytes / sum(speed.drives)
    experts = tokens * footprint.expert_flops / footprint.machines / speed.flops
    experts += passes * touched * footprint.expert_bytes / speed.experts
    trunk = tokens * (footprint.trunk_flops + tokens / 2 * footprint.costs.attention_flops) / speed.flops
    overhead = passes * (sizes.trunk_bytes / speed.trunk + footprint.layers * speed.layer_overhead)
    overhead += _network_seconds(footprint, tokens)
    return float(trunk + overhead + max(reading, experts + passes * touched * speed.read_overhead))


def _scaled(speed: Speeds, compute: float, disk: float) -> Speeds:
    return speed._replace(
        trunk=speed.trunk * compute,
        experts=speed.experts * compute,
        flops=speed.flops * compute,
        disk=speed.disk * disk,
        layer_overhead=speed.layer_overhead / compute,
        read_overhead=speed.read_overhead / compute,
        mirrors=tuple(own * disk for own in speed.mirrors),
    )


def forecast(sizes: Sizes) -> Forecast:
    footprint, speed = sizes.footprint, speeds(sizes)
    hits, source = _hit_rates(sizes)
    prompt = min(PROMPT, sizes.context)
    position = min(sizes.run[0] if sizes.run else prompt, sizes.context)
    parts = token_parts(sizes, speed, hits, position)

    # No Mac has run these kernels, so their speed there is far less sure than a drive's or a measured one.
    low, high = (
        _scaled(speed, *by) for by in (((0.4, 0.7), (1.4, 1)) if sizes.machine.chip else ((0.75, 0.7), (1.25, 1.2)))
    )
    doubt = 0.3 if source.startswith(GUESS) else 0.15  # of the misses
    slowest = token_parts(sizes, low, [max(0, rate - doubt * (1 - rate)) for rate in hits], position)
    fastest = token_parts(sizes, high, [rate + doubt * (1 - rate) for rate in hits], position)

    first_token, stored = prompt_seconds(sizes, speed, prompt), footprint.trunk_bytes(None)
    narrowing = footprint.trunk_weights / speed.narrowing if sizes.trunk_bits else 0
    return Forecast(
        hit_rate=sum(hits) / len(hits),
        hit_rate_source=source,
        decode_tps=_decode_tps(parts),
        decode_tps_range=(_decode_tps(slowest), _decode_tps(fastest)),
        decode_tps_at_full_context=_decode_tps(token_parts(sizes, speed, hits, sizes.context)),
        prefill_tps=prompt / first_token,
        prefill_tps_range=(prompt / prompt_seconds(sizes, low, prompt), prompt / prompt_seconds(sizes, high, prompt)),
        load_seconds=1 + stored / speed.disk + narrowing,
        first_token_seconds=first_token,
        answer_seconds=first_token
        + ANSWER * sizes.options.batch / _decode_tps(token_parts(sizes, speed, hits, position + ANSWER // 2)),
        token_seconds=parts,
        limited_by=max(parts, key=parts.__getitem__),
        disk_bytes_per_second=speed.disk,
    )
