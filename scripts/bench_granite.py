"""Compares decoding speed on Granite, a small MoE: mlx_kimi in as little as 1.2 GB, against mlx-lm in 6 GB.

python scripts/bench_granite.py

mlx-lm runs in float32. The two engines' runs alternate.
"""

import json
import subprocess
import sys

import mlx.core as mx
import mlx_lm

from mlx_kimi.memplan.machine import processor_name

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The history of the river"
TOKENS = 48
FLAGS = ["--model", MODEL, "-p", PROMPT, "-m", str(TOKENS), "--ignore-chat-template", "--trunk-bits", "stored"]

print(processor_name())
model, tokenizer = mlx_lm.load(MODEL)
model.set_dtype(mx.float32)
for _ in range(3):
    *_, theirs = mlx_lm.stream_generate(model, tokenizer, PROMPT, max_tokens=TOKENS)
    print(f"mlx-lm: {theirs.generation_tps:.2f} tok/s")
    for memory in ("--budget 1.2GB", "--budget 1.2GB --context 256", "--budget 4GB"):
        line = [sys.executable, "-m", "mlx_kimi", "generate", *FLAGS, *memory.split(), "--json"]
        ours = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
        speed, forecast = ours["generation_tps"], ours["plan"]["decode_tps"]
        print(f"{memory}: {speed:.2f} tok/s, {speed / theirs.generation_tps:.1f} × mlx-lm; forecast {forecast:.2f}")
