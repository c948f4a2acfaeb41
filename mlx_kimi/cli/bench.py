"""mlx_kimi.bench"""

import json
from typing import Any

import click

from mlx_kimi.cli.common import POSITIVE, Command, json_option, load_model, load_options, note, print_table
from mlx_kimi.utils.units import GB, format_size


@click.command(cls=Command)
@click.option("--prompt-tokens", "-p", type=POSITIVE, default=512, show_default=True)
@click.option("--generation-tokens", "-g", type=POSITIVE, default=32, show_default=True)
@click.option("--num-trials", "-n", type=POSITIVE, default=3, show_default=True)
@load_options
@json_option
def bench(prompt_tokens: int, generation_tokens: int, num_trials: int, as_json: bool, **options: Any) -> None:
    """Measure prefill and decode, beside this machine's limits. Measuring those takes 0.6 GB beyond the budget."""
    from mlx_kimi.measure.bench import bench

    with load_model(**options)[0] as model:
        note(model.plan.summary())
        result = bench(model, prompt_tokens, generation_tokens, num_trials)
    if as_json:
        print(json.dumps(result))
    else:
        _show(result)


def _show(r: dict[str, Any]) -> None:
    memory, disk = (f"{r[f'{name}_bytes_per_second'] / GB:.1f} GB/s" for name in ("memory", "disk"))
    print(f"Measured on {r['processor']}, backend {r['backend']}, io {r['io']}; medians of {r['trials']} trials.")
    print(f"Limits: memory {memory}, uncached reads {disk}, float32 products {r['product_flops'] / GB:.0f} GFLOP/s.\n")
    print_table(
        ["", "tokens", "tok/s", "limit", "share of limit"],
        [
            [
                label,
                r[f"{key}_tokens"],
                f"{r[f'{key}_tps']:.2f}",
                f"{r[f'{key}_limit_tps']:.2f}",
                f"{r[f'{key}_share_of_limit']:.0%}",
            ]
            for label, key in (("Prefill", "prompt"), ("Decode", "generation"))
        ],
    )
    parts = [
        ("trunk", "trunk", "memory"),
        ("experts", "experts", "memory"),
        ("waiting for the disk", "disk", "all its reads"),
    ]
    rows = [
        [label, f"{1e3 * r[f'{key}_seconds']:.1f}", f"{1e3 * r[f'{key}_limit_seconds']:.1f}", by]
        for label, key, by in parts
    ]
    print()
    print_table(
        ["A decoded token", "ms", "limit, ms", "set by"],
        [*rows, ["Python", f"{1e3 * r['python_seconds']:.1f}", "", ""]],
    )
    print(f"\nIt reuses {r['hit_rate']:.0%} of its experts and reads {format_size(r['bytes_read_per_token'])}.")
