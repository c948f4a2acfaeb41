"""Forecasts a plan's prefill and decoding speeds, from its sizes and from the speeds of the machine's parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlx_kimi.experts.prefetch import MAX_SWEEP_EVICTION, MIN_SWEEP_SHARE
from mlx_kimi.memplan.budget import divide_for_helper
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ModelFootprint
from mlx_kimi.memplan.hit_rates import GUESS, hit_rate
from mlx_kimi.memplan.sizes import Sizes
from mlx_kimi.memplan.speeds import Speeds, machine_speeds
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.units import ceil_div

# The lengths of the typical prompts and answer whose times are forecast.
PROMPT_TOKENS = 512
LONG_PROMPT_TOKENS = 32000
ANSWER_TOKENS = 1000

# Neighbouring tokens tend to choose the same experts, so a prompt needs only as many experts as a smaller number of
# independent tokens would. These numbers come from the bytes that the Argodrive engine read for K3 prompts.
# The last continues their trend.
_PROMPT_LENGTHS = (1, 5, 270, 618, 1533, 8192, 131072)
_EQUIVALENT_INDEPENDENT_TOKENS = (1, 4, 57, 84, 110, 190, 470)

# The network between machines is assumed to be a Thunderbolt bridge or 10 Gb Ethernet.
_HOP_SECONDS = 0.15e-3
_NETWORK_BYTES_PER_SECOND = 1.2e9

# On a CPU, a prompt's elementwise work (gathering, weighting and summing the experts' outputs, and the norms) takes as
# long as this many operations of a matrix product, for each value that an expert outputs. It was fitted on Granite.
_CPU_FLOPS_PER_OUTPUT_VALUE = 800

# On Granite, `prefer_cached=R` avoids about this times R of the misses, with a cache for this share of a token's
# experts. For other models that is a guess.
_MISSES_AVOIDED = 0.5
_FULL_EFFECT_SLOTS = 0.8

# The spread of a layer's experts over machines and drives is worked out exactly up to this many, and then scaled.
_MAX_EXACT_EXPERTS = 64


@dataclass(frozen=True)
class PromptForecast:
    """The predicted wait for a prompt of which nothing is cached, starting with an empty expert cache."""

    tokens: int
    seconds: float
    bytes_read: int  # of experts, on all machines
    passes: int  # forward passes, each of which reads the experts again


@dataclass(frozen=True)
class Forecast:
    """The predicted speed of a plan. None of these figures comes from running the model.

    The decoding figures assume a warm expert cache and, unless named otherwise, a position early in the context. With
    a batch, they count the tokens of all its replies. The prefill figures are for a prompt of `prompt_tokens`,
    with an empty expert cache. "tps" is tokens a second, and a range is (slowest, fastest).
    """

    hit_rate: float  # the share of a token's experts that are already in the cache
    hit_rate_source: str  # where the hit rate comes from, in words
    decode_tps: float
    decode_tps_range: tuple[float, float]
    decode_tps_at_full_context: float
    prompt_tokens: int  # the option of that name, or else PROMPT_TOKENS
    prompt_bytes_read: int
    prefill_tps: float
    prefill_tps_range: tuple[float, float]
    load_seconds: float
    first_token_seconds: float
    prompts: list[PromptForecast]  # for a short prompt, a long one, and that of `prompt_tokens`, the shortest first
    answer_seconds: float  # from the start of the prompt to the end of an answer of ANSWER_TOKENS tokens
    # One token's time, by what takes it. The sum is more than a token takes, since experts are multiplied while others
    # are being read.
    token_seconds: dict[str, float]
    limited_by: str  # the key of the largest entry in `token_seconds`
    disk_bytes_per_second: float  # the read speed of the model's drive that the forecast assumes


def busiest_machine_distribution(num_experts: int, chances: list[float]) -> np.ndarray:
    """Returns the probabilities that the busiest machine gets 0, 1, 2, … `num_experts` experts to work on.

    Each expert goes to machine i with probability `chances[i]`. If the chances add up to less than 1, the remainder is
    the chance that an expert needs no work, as when it is cached and need not be read.
    """
    counts = np.arange(num_experts + 1)
    factorials = np.cumprod(counts.clip(1), dtype=float)
    cumulative = []
    for limit in counts:
        # A multinomial's probabilities are the coefficients of a product of exponential series. Cutting each machine's
        # series off at `limit` leaves the probability that no machine gets more than that.
        series = max(0, 1 - sum(chances)) ** counts / factorials
        for chance in chances:
            series = np.convolve(series, (chance**counts / factorials)[: limit + 1])[: num_experts + 1]
        cumulative.append(series[num_experts] * factorials[num_experts])
    return np.diff(cumulative, prepend=0)


def _expert_wait_seconds(footprint: ModelFootprint, speeds: Sequence[float], shares: list[float], tokens: int) -> float:
    """Returns the time that a forward pass of `tokens` unrelated tokens waits for experts to be read, or multiplied.

    `shares` has, for each machine, the share of its experts that need the work. `speeds` has the bytes a second of each
    device, such as a drive, that works on them in one machine. An expert is not split: it goes to the device that will
    finish it first. Each layer waits for the last machine to finish.
    """
    chance_per_token = min(1, footprint.top_k / footprint.experts)
    distinct = footprint.experts * (1 - (1 - chance_per_token) ** tokens)  # the expected number in one layer
    count = max(1, min(round(distinct), _MAX_EXACT_EXPERTS))
    # finish_times[i] is when one machine would finish i + 1 experts of one byte each.
    finish_times = np.sort(np.outer(np.arange(1, count + 1), 1 / np.array(speeds)).ravel())[:count]
    chances = busiest_machine_distribution(count, [share / footprint.machines for share in shares])
    return float(chances[1:] @ finish_times) * distinct / count * footprint.layers * footprint.expert_bytes


def _token_seconds(sizes: Sizes, speeds: Speeds, hit_rates: list[float], position: int) -> dict[str, float]:
    """Returns the time to decode one token at `position` in the context, by what takes the time.

    `hit_rates` has one rate for each machine. With a batch, the time of a forward pass is divided among its tokens.
    """
    footprint, costs = sizes.footprint, sizes.footprint.costs
    batch = sizes.batch
    miss_rates = [1 - min(rate, 1) for rate in hit_rates]
    # A single token is bound by the bytes that it multiplies. Only a batch can be bound by arithmetic instead.
    seconds_per_flop = batch / speeds.flops if batch > 1 else 0.0
    cache_bytes = position * costs.per_token + 2 * costs.state  # The recurrent state is both read and written.
    multiplying = _expert_wait_seconds(footprint, [speeds.experts], [1] * footprint.machines, batch)
    num_reads = batch * miss_rates[0] * footprint.token_experts / footprint.machines
    parts = {
        "the drive": _expert_wait_seconds(footprint, speeds.drives, miss_rates, batch),
        "the trunk": max(sizes.trunk_bytes / speeds.trunk, seconds_per_flop * footprint.trunk_flops),
        "the experts' arithmetic": max(multiplying, seconds_per_flop * footprint.expert_flops / footprint.machines),
        "attention": batch * max(cache_bytes / speeds.trunk, position * costs.attention_flops / speeds.flops),
        "Python": footprint.layers * speeds.layer_overhead + num_reads * speeds.read_overhead,
    }
    if footprint.machines > 1:
        parts["the network"] = _network_seconds(footprint, batch)
    return {name: seconds / batch for name, seconds in parts.items()}


def _network_seconds(footprint: ModelFootprint, tokens: int) -> float:
    """Returns the network time of one forward pass. Each layer takes four collectives, which each go round the ring."""
    layer_bytes = FLOAT32_BYTES * tokens * footprint.layout.width * (1 + footprint.top_k / footprint.machines)
    return footprint.layers * (footprint.machines - 1) * (4 * _HOP_SECONDS + layer_bytes / _NETWORK_BYTES_PER_SECOND)


def _decode_tps(token_seconds: dict[str, float]) -> float:
    """Returns the tokens a second, allowing for experts being multiplied while others are read."""
    # The overlap is not complete, since no read is left to overlap with the experts that arrive last.
    overlap = 0.75 * min(token_seconds["the drive"], token_seconds["the experts' arithmetic"])
    return 1 / (sum(token_seconds.values()) - overlap)


def _distinct_experts(footprint: ModelFootprint, tokens: float) -> float:
    """Returns the expected number of different experts, over all layers, that this many consecutive tokens use."""
    independent = np.exp(np.interp(np.log(tokens), np.log(_PROMPT_LENGTHS), np.log(_EQUIVALENT_INDEPENDENT_TOKENS)))
    chance_per_token = footprint.top_k / max(footprint.experts, footprint.top_k)
    return footprint.all_experts * (1 - (1 - chance_per_token) ** independent)


def _hit_rates(sizes: Sizes) -> tuple[list[float], str]:
    """Returns the expert cache's hit rate on each machine, and the source of the rates. All machines are alike."""
    footprint = sizes.footprint
    max_rate = 1.0
    prompt, reply = sizes.run or (0, 0)
    if prompt and reply:  # A single run starts with an empty cache, so each expert misses when it is first needed.
        first_uses = _distinct_experts(footprint, prompt + reply) - _distinct_experts(footprint, prompt)
        max_rate = float(1 - first_uses / (reply * footprint.token_experts))
    first_rate, source = hit_rate(footprint, sizes.slots, sizes.options.routes)
    rates = [first_rate]
    if footprint.machines > 1:
        helper = divide_for_helper(footprint, sizes.machine, sizes.options, sizes.block_rows, sizes.pass_rows)
        helper_rate, _ = hit_rate(footprint, helper.slots, sizes.options.routes)
        rates += [helper_rate] * (footprint.machines - 1)
    rates = [min(rate, max_rate) for rate in rates]
    if (share := sizes.routing.prefer_cached) and rates[0] < 1:
        # Only as many of a token's experts can be replaced as its layer has cached.
        avoided = _MISSES_AVOIDED * share * min(1, sizes.slots / (_FULL_EFFECT_SLOTS * footprint.token_experts))
        return [rate + (1 - rate) * avoided for rate in rates], f"{GUESS} for prefer_cached"
    return rates, source


def _as_routed(sizes: Sizes, routing: Routing) -> Sizes:
    """Returns sizes whose model chooses as many experts as this routing does. They serve only to forecast speeds."""
    if routing.experts_per_token is None:
        return sizes
    footprint = replace(sizes.footprint, top_k=routing.experts_per_token)
    return replace(sizes, footprint=footprint, options=replace(sizes.options, experts_per_token=None))


def decode_tps_at(sizes: Sizes, routing: Routing, hit_rate: float) -> float:
    """Forecasts the tokens a second with another routing, whose hit rate is known."""
    rates = [hit_rate] * sizes.footprint.machines
    position = min(PROMPT_TOKENS, sizes.context)
    return _decode_tps(_token_seconds(_as_routed(sizes, routing), machine_speeds(sizes), rates, position))


def forecast_prompt(sizes: Sizes, speeds: Speeds, tokens: int) -> PromptForecast:
    """Forecasts the prefill of a prompt of this many tokens."""
    sizes = _as_routed(sizes, sizes.routing)
    footprint = sizes.footprint
    passes = ceil_div(tokens, sizes.pass_rows)
    rows = ceil_div(tokens, passes)
    blocks = passes * ceil_div(rows, sizes.block_rows)
    slots = sizes.slots_during(rows)
    trunk = (tokens * footprint.trunk_flops + footprint.costs.attention_flops_up_to(tokens)) / speeds.flops
    trunk += blocks * (sizes.trunk_bytes / speeds.trunk + footprint.layers * speeds.layer_overhead)
    if sizes.machine.backend != "metal":
        trunk += tokens * footprint.token_experts * footprint.layout.width * _CPU_FLOPS_PER_OUTPUT_VALUE / speeds.flops

    needed = _distinct_experts(footprint, rows) / footprint.machines  # by one machine in one pass
    experts = tokens * footprint.expert_flops / footprint.machines / speeds.flops
    experts += passes * needed * (footprint.expert_bytes / speeds.experts + speeds.read_overhead)

    # The first forward pass reads all its experts. Each later one reads those that the cache had no room for.
    num_reads = needed + (passes - 1) * max(0, needed - slots)
    seconds_per_read = footprint.expert_bytes / sum(speeds.drives)
    early_reads = 0.0  # those that are done while attention runs, in every layer but the first
    share_needed = needed / footprint.max_slots
    if blocks > passes and share_needed >= MIN_SWEEP_SHARE:
        per_layer = min(MAX_SWEEP_EVICTION * slots, footprint.max_slots / footprint.layers)
        early_reads = min(passes * (footprint.layers - 1) * per_layer, trunk / seconds_per_read, num_reads)
    reading = (num_reads - share_needed * early_reads) * seconds_per_read
    num_reads += (1 - share_needed) * early_reads  # Some of those turn out not to be needed.

    seconds = trunk + _network_seconds(footprint, tokens) + max(reading, experts)
    return PromptForecast(tokens, float(seconds), int(num_reads * footprint.machines * footprint.expert_bytes), passes)


def share_of_prompt_time(sizes: Sizes, done: int, total: int) -> float:
    """Returns the share of a prompt's time that has passed, when `done` of its `total` tokens are reported as computed.

    Within a forward pass, the reports advance evenly. But each later pass is slower, since it attends to more.
    """
    footprint = sizes.footprint
    pass_ends = np.linspace(0, total, ceil_div(total, sizes.pass_rows) + 1)
    per_token = footprint.trunk_flops + footprint.expert_flops
    flops = [end * per_token + footprint.costs.attention_flops_up_to(end) for end in pass_ends]
    return float(np.interp(done, pass_ends, flops) / flops[-1]) if total else 1.0


def _scaled(speeds: Speeds, compute: float, disk: float) -> Speeds:
    """Returns the speeds of a machine whose processor is `compute` times as fast, and its drives `disk` times."""
    return speeds._replace(
        trunk=speeds.trunk * compute,
        experts=speeds.experts * compute,
        flops=speeds.flops * compute,
        disk=speeds.disk * disk,
        layer_overhead=speeds.layer_overhead / compute,
        read_overhead=speeds.read_overhead / compute,
        mirrors=tuple(mirror_speed * disk for mirror_speed in speeds.mirrors),
    )


def forecast(sizes: Sizes) -> Forecast:
    """Forecasts the speed of a plan. For this machine, the first call briefly times the kernels and the drive."""
    footprint = sizes.footprint
    speeds = machine_speeds(sizes)
    hit_rates, source = _hit_rates(sizes)
    if sizes.routing.experts_per_token and not source.startswith(GUESS):
        source = f"{GUESS}: as with all the experts"
    sizes = _as_routed(sizes, sizes.routing)
    prompt = sizes.options.prompt_tokens or min(PROMPT_TOKENS, sizes.context)
    position = min(sizes.run[0] if sizes.run else prompt, sizes.context)
    token_seconds = _token_seconds(sizes, speeds, hit_rates, position)

    # The ends of the ranges.
    if sizes.machine.chip:  # No Mac has run these kernels, so their speed is far less certain than a measured one.
        slow = _scaled(speeds, compute=0.4, disk=0.7)
        fast = _scaled(speeds, compute=1.4, disk=1)
    else:
        slow = _scaled(speeds, compute=0.75, disk=0.7)
        fast = _scaled(speeds, compute=1.25, disk=1.2)
    miss_error = 0.3 if source.startswith(GUESS) else 0.15  # the relative uncertainty of the miss rate
    slowest = _token_seconds(sizes, slow, [max(0, rate - miss_error * (1 - rate)) for rate in hit_rates], position)
    fastest = _token_seconds(sizes, fast, [rate + miss_error * (1 - rate) for rate in hit_rates], position)

    lengths = {prompt, min(PROMPT_TOKENS, sizes.context), min(LONG_PROMPT_TOKENS, sizes.context)}
    prompts = {tokens: forecast_prompt(sizes, speeds, tokens) for tokens in sorted(lengths)}
    first_token_seconds = prompts[prompt].seconds
    slowest_prompt, fastest_prompt = (forecast_prompt(sizes, each, prompt).seconds for each in (slow, fast))
    mid_answer_tps = _decode_tps(_token_seconds(sizes, speeds, hit_rates, position + ANSWER_TOKENS // 2))
    quantizing_seconds = footprint.trunk_weights / speeds.quantizing if sizes.trunk_bits else 0
    return Forecast(
        hit_rate=sum(hit_rates) / len(hit_rates),
        hit_rate_source=source,
        decode_tps=_decode_tps(token_seconds),
        decode_tps_range=(_decode_tps(slowest), _decode_tps(fastest)),
        decode_tps_at_full_context=_decode_tps(_token_seconds(sizes, speeds, hit_rates, sizes.context)),
        prompt_tokens=prompt,
        prompt_bytes_read=prompts[prompt].bytes_read,
        prefill_tps=prompt / first_token_seconds,
        prefill_tps_range=(prompt / slowest_prompt, prompt / fastest_prompt),
        load_seconds=1 + footprint.trunk_bytes(None) / speeds.disk + quantizing_seconds,
        first_token_seconds=first_token_seconds,
        prompts=list(prompts.values()),
        answer_seconds=first_token_seconds + ANSWER_TOKENS * sizes.batch / mid_answer_tps,
        token_seconds=token_seconds,
        limited_by=max(token_seconds, key=token_seconds.__getitem__),
        disk_bytes_per_second=speeds.disk,
    )
