"""The `evaluate` command."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mlx_kimi.cli.common import POSITIVE, json_option, progress_bar
from mlx_kimi.cli.model_flags import ModelChoice, ModelCommand, model_flags
from mlx_kimi.utils.text_files import read_text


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
@model_flags
@json_option
def evaluate(
    text: Path,
    reference: str | None,
    reference_trunk_bits: str,
    window: int,
    max_tokens: int | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure a model's perplexity on a text, and how closely its predictions follow a reference model's."""
    from mlx_kimi import checkpoint
    from mlx_kimi.loading import catalogue
    from mlx_kimi.measure.evaluate import for_reference, measure

    content = read_text(text)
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
        result = measure(choice.load, load_reference, content, window, max_tokens, progress)
    if as_json:
        print(json.dumps(result))
        return
    print(f"Perplexity {result['perplexity']:.3f} over {result['tokens']:,} tokens, in windows of {window}.")
    if reference is not None:
        print(f"The reference's perplexity is {result['reference_perplexity']:.3f}.")
        print(f"KL divergence {result['kl_divergence']:.4f} ± {result['kl_standard_error']:.4f} nats a token.")
        print(f"Top-1 agreement {result['top1_agreement']:.1%}.")
