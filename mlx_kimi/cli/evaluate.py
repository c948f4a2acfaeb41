"""The `evaluate` command."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import POSITIVE, json_option, print_table, progress_bar, take_given
from mlx_kimi.cli.model_flags import ModelChoice, ModelCommand, model_flags
from mlx_kimi.utils.routing_options import Routing
from mlx_kimi.utils.text_files import read_text
from mlx_kimi.utils.units import format_size


@click.command(cls=ModelCommand)
@click.option("--text", "--file", required=True, type=Path, metavar="FILE", help="The text for the model to predict.")
@click.option(
    "--reference", metavar="FOLDER|ID", help="A second model to compare with, such as the one before a conversion."
)
@click.option(
    "--reference-trunk-bits",
    metavar="auto|stored|8|6|5|4",
    default="auto",
    help="The --trunk-bits to load the reference model with.  [default: auto]",
)
@click.option(
    "--window",
    type=POSITIVE,
    default=512,
    show_default=True,
    help="The text is cut into pieces of this many tokens, and each is predicted with no earlier context.",
)
@click.option("--max-tokens", "-m", type=POSITIVE, help="Predict only this many of the text's tokens.  [default: all]")
@click.option(
    "--trade-offs",
    is_flag=True,
    help="Also measure the loss and the speed of several values of --experts-per-token and --prefer-cached.",
)
@click.option("--max-kl", type=float, metavar="X", help="Do so, and name the fastest whose KL divergence is at most X.")
@model_flags
@json_option
def evaluate(
    text: Path,
    reference: str | None,
    reference_trunk_bits: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure a model's perplexity on a text, and how closely its predictions follow a reference model's."""
    from mlx_kimi import checkpoint
    from mlx_kimi.loading import catalogue
    from mlx_kimi.measure.evaluate import EvaluationOptions, for_reference, measure

    evaluation = EvaluationOptions(**take_given(flags, EvaluationOptions.names()))
    window = evaluation.window
    content = read_text(text, evaluation.max_characters)
    choice = ModelChoice.take(flags)
    if choice.options.for_planner().drafts:
        warnings.warn(
            "--draft and --draft-model have no effect here, since evaluate generates no tokens.", stacklevel=1
        )
    choice = choice.with_options(context=choice.options.context or window, draft=None, draft_model=None)
    load_reference = None
    if reference is not None:
        checkpoint.open_local(catalogue.resolved(reference))  # a mistake should not wait for the first model's run
        options = for_reference(choice.options, reference_trunk_bits)
        load_reference = replace(choice, name=reference, options=options).load
    with progress_bar("Predicting") as progress:
        result = measure(choice.load, load_reference, content, evaluation, progress)
    if as_json:
        print(json.dumps(result))
        return
    print(f"Perplexity {result['perplexity']:.3f} over {result['tokens']:,} tokens, in windows of {window}.")
    if reference is not None:
        print(f"The reference's perplexity is {result['reference_perplexity']:.3f}.")
        print(f"KL divergence {result['kl_divergence']:.4f} ± {result['kl_standard_error']:.4f} nats a token.")
        print(f"Top-1 agreement {result['top1_agreement']:.1%}.")
    if "settings" in result:
        print("\nEach setting against exact routing. Reads are simulated for this cache, and speeds are forecasts.")
        headings = ["setting", "KL divergence", "same top token", "read a token", "tokens a second"]
        print_table(headings, map(_setting_row, result["settings"]))
    if "fastest" in result:
        print(f"\nThe fastest within a KL divergence of {evaluation.max_kl:g}: {_setting_row(result['fastest'])[0]}")


def _setting_row(row: dict[str, Any]) -> list[str]:
    return [
        Routing.pick(row).as_flags() or "exact",
        f"{row['kl_divergence']:.4f} ± {row['kl_standard_error']:.4f}",
        f"{row['top1_agreement']:.1%}",
        format_size(row["bytes_per_token"]),
        f"{row['decode_tps']:.3g}",
    ]
