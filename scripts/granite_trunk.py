"""Measures what each kind of 4-bit trunk loses on Granite, on several texts. Prints docs/converting.md's table."""

from pathlib import Path

import click
import numpy as np

from mlx_kimi import checkpoint, load
from mlx_kimi.checkpoint import hub
from mlx_kimi.convert.conversion import RunOptions, convert
from mlx_kimi.convert.settings import Settings
from mlx_kimi.measure.predictions import differences, predictions
from mlx_kimi.utils.text_files import read_text

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 1024
WINDOW = 256
ByText = list[list[np.ndarray]]


def predict(folder: Path, texts: tuple[Path, ...], trunk_bits: str | int = "stored") -> ByText:
    model, tokenizer = load(folder, context=WINDOW, trunk_bits=trunk_bits)
    with model:
        encoded = (tokenizer.encode(read_text(text))[: TOKENS + 1] for text in texts)
        return [list(predictions(model, ids, WINDOW, lambda done, total: None)) for ids in encoded]


def print_row(label: str, references: ByText, predicted: ByText) -> None:
    losses = (differences(*pair)["kl_divergence"] for pair in zip(references, predicted, strict=True))
    print(f"| {label} | {' | '.join(f'{loss:.3f}' for loss in losses)} |", flush=True)


@click.command()
@click.argument("scratch", type=Path)
@click.argument("calibration", type=Path)
@click.argument("texts", type=Path, nargs=-1, required=True)
def main(scratch: Path, calibration: Path, texts: tuple[Path, ...]) -> None:
    """CALIBRATION must be another text than TEXTS. The folder SCRATCH keeps 3 GB of converted models.

    Run it with an empty XDG_CACHE_HOME, so that no trunk that was saved earlier is found.
    """
    source = checkpoint.open_or_download(GRANITE, hub.ask_at_terminal).folder
    text = read_text(calibration)

    def converted(name: str, settings: Settings) -> Path:
        convert(str(source), scratch / name, settings, RunOptions())
        return scratch / name

    original = predict(source, texts)
    print_row("Quantized at load", original, predict(source, texts, 4))
    saved = converted("trunk", Settings(trunk_only=True, calibrate=text))
    print_row("`--trunk-only --calibrate`", original, predict(saved, texts))

    unquantized = converted("stored", Settings("mxfp4", "stored"))
    original = predict(unquantized, texts)
    print_row("With MXFP4 experts: quantized at load", original, predict(unquantized, texts, 4))
    print_row("The same: a container's", original, predict(converted("default", Settings("mxfp4")), texts))
    calibrated = converted("calibrated", Settings("mxfp4", calibrate=text))
    print_row("The same: a container's, calibrated", original, predict(calibrated, texts))


if __name__ == "__main__":
    main()
