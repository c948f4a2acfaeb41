"""Compares mlx_kimi with llama.cpp on GGUFs of Granite that llama.cpp itself has quantized.

TOOLS is the folder with llama.cpp's programs. The importance matrix comes from CALIBRATION, and perplexity is measured
on TEXT. SCRATCH keeps 5 GB of models between runs. It fails if token ids differ, or a perplexity by more than 1%.
"""

import json
import re
import subprocess
from pathlib import Path

import click
import granite_gguf
import mlx.core as mx
import numpy as np
from huggingface_hub import snapshot_download

import mlx_kimi

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512


def run(program: Path, *arguments: object) -> str:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise click.ClickException(f"{program.name} failed: {done.stderr[-2000:]}")
    return done.stdout + done.stderr


def their_ids(tools: Path, model: Path, text: Path) -> list[int]:
    output = run(
        tools / "llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape", "--no-parse-special", "--log-disable"
    )
    return json.loads(output[: output.index("]") + 1])


def their_perplexity(tools: Path, model: Path, text: Path, windows: int) -> float:
    """Flash attention is off, because on a CPU it sums in float16, which alone moves the perplexity by 1%."""
    options = ["-c", WINDOW, "--chunks", windows, "--no-escape", "--flash-attn", "off"]
    output = run(tools / "llama-perplexity", "-m", model, "-f", text, *options)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def our_perplexity(model: mlx_kimi.Model, ids: list[int], windows: int) -> float:
    """Scores as llama-perplexity does: each window starts with no context, and only its second half counts."""
    losses = []
    for start in range(0, windows * WINDOW, WINDOW):
        window = ids[start : start + WINDOW]
        logits = np.array(model(mx.array([window]))[0, WINDOW // 2 : -1]).astype(np.float64)
        peaks = logits.max(axis=1)
        log_sums = peaks + np.log(np.exp(logits - peaks[:, None]).sum(axis=1))
        losses.append(log_sums - logits[np.arange(len(logits)), window[WINDOW // 2 + 1 :]])
    return float(np.exp(np.mean(losses)))


@click.command(help=__doc__)
@click.argument("tools", type=Path)
@click.argument("text", type=Path)
@click.argument("calibration", type=Path)
@click.argument("scratch", type=Path)
@click.option("--types", default="F16,Q4_K_M,IQ4_XS,IQ2_XXS", show_default=True)
@click.option("--windows", default=4, show_default=True, help=f"The number of windows of {WINDOW} tokens.")
def main(tools: Path, text: Path, calibration: Path, scratch: Path, types: str, windows: int) -> None:
    scratch.mkdir(exist_ok=True)
    source, importance = scratch / "F16.gguf", scratch / "importance.dat"
    if not source.exists():
        granite_gguf.write(Path(snapshot_download(GRANITE)), source)
    if not importance.exists():
        run(
            tools / "llama-imatrix",
            "-m",
            source,
            "-f",
            calibration,
            "-o",
            importance,
            "-c",
            WINDOW,
            "--chunks",
            3,
            "--no-ppl",
        )
    failures = []
    for kind in types.split(","):
        path = scratch / f"{kind}.gguf"
        if not path.exists():
            run(tools / "llama-quantize", "--imatrix", importance, source, path, kind)
        model, tokenizer = mlx_kimi.load(path, trunk_bits="stored")
        with model:
            ids = tokenizer.encode(text.read_text("utf-8"))
            ours = our_perplexity(model, ids, windows)
        theirs = their_perplexity(tools, path, text, windows)
        same_ids = ids == their_ids(tools, path, text)
        print(
            f"{kind}: {len(ids):,} ids {'agree' if same_ids else 'DIFFER'}. Perplexity {ours:.3f} here, and "
            f"{theirs:.3f} in llama.cpp ({ours / theirs - 1:+.2%}).",
            flush=True,
        )
        if not same_ids or abs(ours / theirs - 1) > 0.01:
            failures.append(kind)
    if failures:
        raise click.ClickException(f"These differ from llama.cpp: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
