"""Measures lossy routing on Granite with a fifth of its experts cached. Prints the rows of docs/trade-offs.md's table.

It also decodes the same text a token at a time, and compares the bytes really read with those that `evaluate` counts.
"""

from pathlib import Path

import click
import mlx.core as mx

import mlx_kimi
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.text_files import read_text

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 256


def load(**options: float | None) -> tuple[mlx_kimi.Model, mlx_kimi.Tokenizer]:
    footprint = mlx_kimi.plan(GRANITE, ram=16).footprint
    cache_bytes = footprint.all_experts // 5 * footprint.slot_bytes
    return mlx_kimi.load(GRANITE, context=WINDOW, expert_cache=cache_bytes, **options)  # type: ignore[arg-type]


def decoded_bytes_per_token(text: str, num_tokens: int, routing: Routing) -> float:
    model, tokenizer = load(**vars(routing))
    with model:
        for position, token in enumerate(tokenizer.encode(text)[:num_tokens]):
            if position % WINDOW == 0:
                cache = model.make_cache()
            model(mx.array([[token]]), cache=cache)
        return model.stats.bytes_read / num_tokens


@click.command(help=__doc__)
@click.argument("file", type=Path)
@click.option("--tokens", default=768, show_default=True)
def main(file: Path, tokens: int) -> None:
    text = read_text(file)
    model, tokenizer = load()
    with model:
        rows = mlx_kimi.evaluate(model, tokenizer, text, window=WINDOW, max_tokens=tokens, trade_offs=True)["settings"]
    for row in rows:
        routing = Routing(experts_per_token=row["experts_per_token"], prefer_cached=row["prefer_cached"])
        share = row["bytes_per_token"] / rows[0]["bytes_per_token"]
        label = routing.as_flags() or "Exact"
        print(f"| {label} | {share:.2f} | {row['kl_divergence']:.3f} | {row['top1_agreement']:.0%} |")
        if routing in (Routing(), Routing(prefer_cached=0.5)):
            real = decoded_bytes_per_token(text, tokens, routing)
            print(f"`evaluate` counts {row['bytes_per_token'] / real:.3f} times the bytes of decoding.", flush=True)


if __name__ == "__main__":
    main()
