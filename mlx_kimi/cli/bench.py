"""The `bench` command."""

import json
from typing import Any

import click

from mlx_kimi.cli.common import POSITIVE, json_option, note, print_table
from mlx_kimi.cli.model_flags import ModelChoice, ModelCommand, model_flags
from mlx_kimi.utils.units import GB, format_size


@click.command(cls=ModelCommand, context_settings={"show_default": True})
@click.option("--prompt-tokens", "-p", type=POSITIVE, default=512, help="The length of each trial's random prompt.")
@click.option("--generation-tokens", "-g", type=POSITIVE, default=32, help="How many tokens each trial decodes.")
@click.option("--num-trials", "-n", type=POSITIVE, default=3, help="How many trials to take the median of.")
@model_flags
@json_option
def bench(prompt_tokens: int, generation_tokens: int, num_trials: int, as_json: bool, **flags: Any) -> None:
    """Measure how fast a model reads a prompt and generates, and how fast this machine's hardware would allow.

    Measuring the hardware takes 0.6 GB beyond the budget. With --draft or --draft-model, generation is also timed
    with and without speculative decoding.
    """
    from mlx_kimi.measure.bench import bench

    model, tokenizer = ModelChoice.take(flags).load()
    with model:
        note(model.plan.summary())
        result = bench(model, tokenizer, prompt_tokens, generation_tokens, num_trials)
    if as_json:
        print(json.dumps(result))
    else:
        _show(result)


def _show(result: dict[str, Any]) -> None:
    print("Measured on {processor}, backend {backend}, io {io}; medians of {trials} trials.".format(**result))
    print(
        f"Hardware limits: memory {result['memory_bytes_per_second'] / GB:.1f} GB/s, "
        f"drive {result['disk_bytes_per_second'] / GB:.1f} GB/s, "
        f"float32 matrix products {result['product_flops'] / GB:.0f} GFLOP/s.\n"
    )
    speeds = [
        [
            label,
            result[f"{key}_tokens"],
            f"{result[f'{key}_tps']:.2f}",
            f"{result[f'{key}_limit_tps']:.2f}",
            f"{result[f'{key}_share_of_limit']:.0%}",
        ]
        for label, key in (("Prefill", "prompt"), ("Decode", "generation"))
    ]
    print_table(["", "tokens", "tok/s", "hardware's limit", "share of limit"], speeds)

    parts = [
        ("trunk", "trunk", "memory speed"),
        ("experts", "experts", "memory speed"),
        ("waiting for the disk", "disk", "drive speed, if no read overlapped any work"),
    ]
    times = [
        [label, f"{1e3 * result[f'{key}_seconds']:.1f}", f"{1e3 * result[f'{key}_limit_seconds']:.1f}", cause]
        for label, key, cause in parts
    ]
    times.append(["Python", f"{1e3 * result['python_seconds']:.1f}", "", ""])
    print()
    print_table(["Time of one decoded token", "ms", "limit, ms", "the limit is set by"], times)
    print(
        f"\nA token finds {result['hit_rate']:.0%} of its experts in the cache, "
        f"and reads {format_size(result['bytes_read_per_token'])} from disk."
    )
    if "draft_speedup" in result:
        print(
            f"With speculative decoding, a greedy reply to the random prompt ran at {result['draft_speedup']:.2f} "
            f"times the speed, and {result['drafted_share']:.0%} of its tokens were guessed. Real text will differ."
        )
