"""Trains the demo, a miniature K3, and saves it in the release's layout. docs/demo.md has the whole recipe."""

import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

import click
import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from demo_text import Dictionary, write_vocabulary
from mlx.utils import tree_flatten, tree_unflatten
from synthetic import text_config
from trainable import Trainable

from mlx_kimi import load_tokenizer
from mlx_kimi.config import KimiConfig

WORDS, ROWS = 1200, 1536
TEXT = text_config(
    "KKKM",
    {"num_heads": 4, "head_dim": 32},
    vocab_size=3584,
    hidden_size=256,
    max_position_embeddings=8192,
    attn_res_block_size=2,
    num_attention_heads=2,
    q_lora_rank=64,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=32,
    v_head_dim=64,
    intermediate_size=384,
    num_shared_experts=1,
    num_experts=16,
    num_experts_per_token=2,
    moe_intermediate_size=128,
    routed_expert_hidden_size=128,
)
CONFIG = {
    "model_type": "kimi_k3",
    "architectures": ["KimiK3ForConditionalGeneration"],
    "chat_defaults": {"thinking": False},
    "text_config": TEXT,
}


def batches(dictionary: Dictionary, folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ids [sequences, length + 1], and which of them are the model's to write. Some are long, and some think."""
    draw, tokenizer = random.Random(1), load_tokenizer(folder)
    (assistant,), end = tokenizer.encode("assistant"), TEXT["eos_token_id"]
    while True:
        length, ids, written = draw.choice([128] * 6 + [256, 512]), [], []
        for _ in range(ROWS // length):
            thinking = draw.random() < (0.3 if length > 128 else 0.05)
            options = {"thinking": thinking, "thinking_effort": draw.choice(["max", "max", "high", "low", None])}
            row = tokenizer.apply_chat_template(dictionary.conversation(draw, length // 32), **options)[: length + 1]
            prompt_ends, mask = length + 1, []
            for i, token in enumerate(row):  # the generation prompt ends five tokens after the role
                mask.append(i > prompt_ends)
                prompt_ends = i + 5 if token == assistant else length + 1 if token == end else prompt_ends
            ids.append(row)
            written.append(mask)
        yield np.array(ids), np.array(written)


def initial(name: str, shape: tuple[int, ...]) -> mx.array:
    if "norm" in name:
        return mx.ones(shape)
    if name.endswith(("res_proj.weight", "correction_bias", "A_log")):
        return mx.zeros(shape)
    if name.endswith("dt_bias"):
        return mx.random.uniform(-7, -2, shape)
    size = 0.5 if "embed_tokens" in name else shape[-1] ** -0.5
    return mx.random.normal(shape) * size * (0.3 if name.endswith(("o_proj.weight", "up_proj.weight")) else 1)


def train(model: Trainable, data: Iterator[tuple[np.ndarray, np.ndarray]], steps: int) -> None:
    def loss(ids: np.ndarray, written: np.ndarray) -> mx.array:
        rows = np.flatnonzero(written[:, 1:])
        logits = network.lm_head(model.hidden(ids[:, :-1])[mx.array(rows)])
        return nn.losses.cross_entropy(logits, mx.array(ids[:, 1:].ravel()[rows])).mean()

    def inner(name: str, weight: mx.array) -> bool:
        return weight.ndim == 2 and min(weight.shape) >= 32 and "layers" in name

    network, began, losses = model.network, time.perf_counter(), []
    muon, adam = optim.Muon(0.0, weight_decay=0.03), optim.AdamW(0.0, [0.9, 0.98], weight_decay=0.0)
    for step in range(steps):
        value, gradients = nn.value_and_grad(network, loss)(*next(data))
        rate = min((step + 1) / 30, 1, 1.6 * (1 - step / steps))
        muon.learning_rate, adam.learning_rate = 0.012 * rate, 0.004 * rate
        weights, flat = dict(tree_flatten(network.parameters())), tree_flatten(gradients)
        for optimizer in (muon, adam):
            own = {name.replace(".", "/"): g for name, g in flat if inner(name, g) == (optimizer is muon)}
            updated = optimizer.apply_gradients(own, {name: weights[name.replace("/", ".")] for name in own})
            network.update(tree_unflatten([(name.replace("/", "."), weight) for name, weight in updated.items()]))
        for mixture in model.mixtures:  # the router's bias has no gradient: it is nudged toward an even load
            loads = mixture.experts.loads
            mixture.gate.e_score_correction_bias += mx.array(np.sign(loads.mean() - loads)) * (0.003 * rate)
        mx.eval(network.parameters(), muon.state, adam.state, value)
        losses.append(value.item())
        if step % 25 == 0 or step == steps - 1:
            print(f"step {step}: loss {np.mean(losses[-25:]):.3f}, {time.perf_counter() - began:.0f} s", flush=True)


@click.command()
@click.argument("wordnet", type=Path)
@click.argument("out", type=Path)
@click.option("--steps", default=1500, show_default=True)
def main(wordnet: Path, out: Path, steps: int) -> None:
    """WORDNET is the folder with WordNet 3.0's data.noun, and OUT a new folder."""
    out.mkdir(parents=True)
    (out / "config.json").write_text(json.dumps(CONFIG, indent=1))
    notice = (line[4:].strip() for line in (wordnet / "data.noun").read_text().splitlines() if line.startswith(" "))
    (out / "LICENSE").write_text("\n".join(["This model was trained on WordNet 3.0, whose licence is:\n", *notice, ""]))
    dictionary = Dictionary(wordnet, WORDS)
    write_vocabulary(out, dictionary, TEXT["vocab_size"])
    mx.random.seed(0)
    model = Trainable(KimiConfig.from_dict(CONFIG))
    shapes = [(name, weight.shape) for name, weight in tree_flatten(model.network.parameters())]
    model.network.update(tree_unflatten([(name, initial(name, shape)) for name, shape in shapes]))
    train(model, batches(dictionary, out), steps)
    weights = {f"language_model.{name}": weight for name, weight in tree_flatten(model.network.parameters())}
    mx.save_safetensors(out / "model.safetensors", weights)


if __name__ == "__main__":
    main()
