"""mlx_kimi.evaluate"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import POSITIVE, Command, json_option, load_model, load_options, progress_bar
from mlx_kimi.utils.text_files import read_text


@click.command(cls=Command)
@click.option("--text", "--file", required=True, type=Path, metavar="FILE", help="The text to predict.")
@click.option("--reference", metavar="FOLDER|ID", help="A model to compare with, such as the unconverted one.")
@click.option("--reference-trunk-bits", metavar="auto|stored|8|6|5|4", default="auto", help="Its --trunk-bits.")
@click.option("--window", type=POSITIVE, default=512, show_default=True, help="Tokens that are read as one context.")
@click.option("--max-tokens", "-m", type=POSITIVE, help="Predict only so many.  [default: all]")
@load_options
@json_option
def evaluate(
    text: Path,
    reference: str | None,
    reference_trunk_bits: str,
    window: int,
    max_tokens: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Perplexity on a text, and KL divergence and top-1 agreement against a reference model."""
    from mlx_kimi import checkpoint
    from mlx_kimi.measure.evaluate import evaluate

    content, other = read_text(text), None
    options["context"] = options["context"] or window
    if reference is not None:
        checkpoint.open_local(reference)  # a mistake in it should not wait for the first model's run
        changes: dict[str, Any] = {
            "model": reference,
            "trunk_bits": reference_trunk_bits,
            "kv_bits": None,
            "mmproj": None,
            "mirror": (),
        }
        other = partial(load_model, **options | changes)
    with progress_bar("Predicting") as progress:
        r = evaluate(partial(load_model, **options), other, content, window, max_tokens, progress)
    if as_json:
        print(json.dumps(r))
        return
    print(f"Perplexity {r['perplexity']:.3f} over {r['tokens']:,} tokens, in windows of {window}.")
    if reference is not None:
        print(f"The reference's is {r['reference_perplexity']:.3f}.")
        print(f"KL divergence {r['kl_divergence']:.4f} ± {r['kl_standard_error']:.4f} nats a token.")
        print(f"Top-1 agreement {r['top1_agreement']:.1%}.")
