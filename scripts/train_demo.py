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
from mlx_kimi.configs.kimi import KimiConfig

WORDS, ROWS = 1200, 1536
# A reply's one hard token is the word that it repeats from the question. Left to itself, a run this short learns every
# definition and never that. So that token counts for more, and the network starts out able to copy: see `initialize`.
REPEATED_WEIGHT = 8
TEXT = text_config(
    "KKKM",
    {"num_heads": 4, "head_dim": 32},
    vocab_size=3328,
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
    """Ids [sequences, length + 1], and each one's weight in the loss. Some are long, and some think."""
    draw, tokenizer = random.Random(1), load_tokenizer(folder)
    (assistant,), end = tokenizer.encode("assistant"), TEXT["eos_token_id"]
    headwords = {tokenizer.encode(f" {word.text}")[0] for word in dictionary.words}
    while True:
        length, ids, written = draw.choice([128] * 6 + [256, 512]), [], []
        for _ in range(ROWS // length):
            thinking = draw.random() < (0.3 if length > 128 else 0.05)
            options = {"thinking": thinking, "thinking_effort": draw.choice(["max", "max", "high", "low", None])}
            row = tokenizer.apply_chat_template(dictionary.conversation(draw, length // 32), **options)[: length + 1]
            prompt_ends, mask = length + 1, []
            for i, token in enumerate(row):  # the generation prompt ends five tokens after the role
                repeats = i <= prompt_ends + 4 and token in headwords and token in row[max(0, i - 28) : prompt_ends]
                mask.append(0 if i <= prompt_ends else REPEATED_WEIGHT if repeats else 1)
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
        return mx.random.uniform(-7, -4, shape)
    size = 0.5 if "embed_tokens" in name else shape[-1] ** -0.5
    return mx.random.normal(shape) * size * (0.3 if name.endswith(("o_proj.weight", "up_proj.weight")) else 1)


def initialize(network: nn.Module) -> None:
    """The head starts as the embedding, and KDA's output projection undoes its value projection."""
    network.update(tree_unflatten([(name, initial(name, w.shape)) for name, w in tree_flatten(network.parameters())]))
    network.lm_head.weight = network.model.embed_tokens.weight / 8
    for attention in (layer.self_attn for layer in network.model.layers if "v_conv1d" in layer.self_attn):
        attention.o_proj.weight = mx.contiguous(attention.v_proj.weight.T) * 0.6
        for convolution in (attention.q_conv1d, attention.k_conv1d, attention.v_conv1d):
            convolution.weight = convolution.weight * 0.2 + mx.array([0, 0, 0, 1])


def train(model: Trainable, data: Iterator[tuple[np.ndarray, np.ndarray]], steps: int) -> None:
    def loss(ids: np.ndarray, weights: np.ndarray) -> tuple[mx.array, mx.array]:
        """Also that of the repeated words alone."""
        rows = np.flatnonzero(weights[:, 1:])
        logits, shares = (
            network.lm_head(model.hidden(ids[:, :-1])[mx.array(rows)]),
            mx.array(weights[:, 1:].ravel()[rows]),
        )
        each = nn.losses.cross_entropy(logits, mx.array(ids[:, 1:].ravel()[rows]))
        return (each * shares).sum() / shares.sum(), (each * (shares > 1)).sum() / mx.maximum((shares > 1).sum(), 1)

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
        losses.append([part.item() for part in value])
        if step % 25 == 0 or step == steps - 1:
            whole, repeated = np.mean(losses[-25:], axis=0)
            print(
                f"step {step}: loss {whole:.3f}, on repeated words {repeated:.3f}, {time.perf_counter() - began:.0f} s",
                flush=True,
            )


@click.command()
@click.argument("wordnet", type=Path)
@click.argument("out", type=Path)
@click.option("--steps", default=1400, show_default=True)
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
    initialize(model.network)
    train(model, batches(dictionary, out), steps)
    weights = {f"language_model.{name}": weight for name, weight in tree_flatten(model.network.parameters())}
    mx.save_safetensors(out / "model.safetensors", weights)


if __name__ == "__main__":
    main()
