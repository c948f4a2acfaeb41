"""Measures the accuracy that Granite, a real trained MoE, loses in each encoding. Prints docs/converting.md's table."""

import json
import shutil
from pathlib import Path

import click
import mlx.core as mx
import numpy as np

from mlx_kimi import checkpoint, load
from mlx_kimi.checkpoint import hub
from mlx_kimi.convert.conversion import RunOptions, convert
from mlx_kimi.convert.settings import Settings
from mlx_kimi.measure.predictions import divergence, predictions
from mlx_kimi.utils.text_files import read_text

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 4096
WINDOW = 512


def write_affine3(source: Path, out: Path) -> float:
    """Copy the model with only its experts quantized, to 3 bits as mlx-lm would. Returns their relative error."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    weights = dict(mx.load(source / "model.safetensors"))  # type: ignore[arg-type]
    sums = np.zeros(2)  # the sum of squared errors, and the sum of squared weights
    for name in [name for name in weights if name.endswith("_linear.weight")]:
        original = weights[name].astype(mx.float32)
        stem = name.removesuffix("weight")
        parts = mx.quantize(weights[name], 64, 3)
        weights |= dict(zip((name, f"{stem}scales", f"{stem}biases"), parts, strict=True))
        difference = mx.dequantize(*parts, 64, 3).astype(mx.float32) - original
        sums += [np.square(np.asarray(array)).sum() for array in (difference, original)]
    mx.save_safetensors(out / "model.safetensors", weights)
    config = checkpoint.read_config(source) | {"quantization": {"group_size": 64, "bits": 3}}
    (out / "config.json").write_text(json.dumps(config))
    return float(np.sqrt(sums[0] / sums[1]))


@click.command()
@click.argument("text", type=Path)
@click.argument("calibration", type=Path)
@click.argument("scratch", type=Path)
def main(text: Path, calibration: Path, scratch: Path) -> None:
    """Evaluate each encoding on the file TEXT.

    CALIBRATION is a different text, for the calibrated conversion. The folder SCRATCH keeps 6 GB of converted models.
    """
    source = checkpoint.open_or_download(GRANITE, hub.ask_at_terminal).folder
    reference: list[np.ndarray] = []  # the log probabilities of the first row, which is the original model

    def row(label: str, folder: Path, error: float | None = None, trunk_bits: str | int = "stored") -> None:
        model, tokenizer = load(folder, context=WINDOW, trunk_bits=trunk_bits)
        with model:
            ids = tokenizer.encode(read_text(text))[: TOKENS + 1]
            logs = list(predictions(model, ids, WINDOW, lambda done, total: None))
        if not reference:
            reference.extend(logs)
        perplexity = np.exp(-np.mean([logprobs[token] for logprobs, token in zip(logs, ids[1:], strict=True)]))
        kl, same = np.array(
            [(divergence(a, b), a.argmax() == b.argmax()) for a, b in zip(reference, logs, strict=True)]
        ).T
        figures = f"{perplexity:.2f} | {kl.mean():.4f} ± {kl.std() / len(kl) ** 0.5:.4f} | {same.mean():.1%}"
        print(f"| {label} | {'' if error is None else f'{error:.1%}'} | {figures} |", flush=True)

    row("Original, bfloat16", source)
    conversions = {
        "VQ3R": Settings(trunk_bits="stored"),
        "VQ3R, calibrated": Settings(trunk_bits="stored", calibrate=read_text(calibration)),
        "VQ3R, greedy": Settings(trunk_bits="stored", effort=0),
        "MXFP4": Settings("mxfp4", "stored"),
    }
    for i, (label, settings) in enumerate(conversions.items()):
        errors = convert(str(source), scratch / str(i), settings, RunOptions())["layer_errors"]
        row(label, scratch / str(i), float(np.mean(list(errors.values()))))
    row("MLX affine, 3 bits", scratch / "affine3", write_affine3(source, scratch / "affine3"))
    for bits in (8, 6, 5):
        row(f"Trunk quantized to {bits} bits", source, trunk_bits=bits)


if __name__ == "__main__":
    main()
