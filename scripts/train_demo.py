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

WORDS = 1200
BATCH_TOKENS = 1536
# The one hard token in a reply is the word that it repeats from the question. A run this short would learn every
# definition, but never to repeat the word. So that token has a larger weight in the loss, and `initialize` makes the
# network start out able to copy.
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
    """Yield batches of token ids [sequences, length + 1], with each token's weight in the loss.

    Most batches have short sequences, and most sequences have thinking turned off.
    """
    rng = random.Random(1)
    tokenizer = load_tokenizer(folder)
    (assistant,) = tokenizer.encode("assistant")
    headwords = {tokenizer.encode(f" {word.text}")[0] for word in dictionary.words}

    def loss_weights(row: list[int], length: int) -> list[int]:
        """Each token's weight: 0 in prompts, 1 in replies, and more where a reply repeats the question's word."""
        prompt_end = length + 1  # the last position of the current prompt, or past the row until that is known
        weights = []
        for i, token in enumerate(row):
            if i <= prompt_end:
                weights.append(0)
            elif i <= prompt_end + 4 and token in headwords and token in row[max(0, i - 28) : prompt_end]:
                weights.append(REPEATED_WEIGHT)
            else:
                weights.append(1)
            if token == assistant:
                prompt_end = i + 5  # The generation prompt ends five tokens after the role.
            elif token == TEXT["eos_token_id"]:
                prompt_end = length + 1
        return weights

    while True:
        length = rng.choice([128] * 6 + [256, 512])
        rows = []
        for _ in range(BATCH_TOKENS // length):
            thinking = rng.random() < (0.3 if length > 128 else 0.05)
            options = {"thinking": thinking, "thinking_effort": rng.choice(["max", "max", "high", "low", None])}
            ids = tokenizer.apply_chat_template(dictionary.conversation(rng, length // 32), **options)
            rows.append(ids[: length + 1])
        yield np.array(rows), np.array([loss_weights(row, length) for row in rows])


def initial(name: str, shape: tuple[int, ...]) -> mx.array:
    """The starting value of the parameter with this name."""
    if "norm" in name:
        return mx.ones(shape)
    if name.endswith(("res_proj.weight", "correction_bias", "A_log")):
        return mx.zeros(shape)
    if name.endswith("dt_bias"):
        return mx.random.uniform(-7, -4, shape)
    size = 0.5 if "embed_tokens" in name else shape[-1] ** -0.5
    return mx.random.normal(shape) * size * (0.3 if name.endswith(("o_proj.weight", "up_proj.weight")) else 1)


def initialize(network: nn.Module) -> None:
    """Initialize the weights so that the network can copy tokens from the start.

    The output head starts as the embedding, and each KDA layer's output projection undoes its value projection.
    """
    network.update(tree_unflatten([(name, initial(name, w.shape)) for name, w in tree_flatten(network.parameters())]))
    network.lm_head.weight = network.model.embed_tokens.weight / 8
    for attention in (layer.self_attn for layer in network.model.layers if "v_conv1d" in layer.self_attn):
        attention.o_proj.weight = mx.contiguous(attention.v_proj.weight.T) * 0.6
        for convolution in (attention.q_conv1d, attention.k_conv1d, attention.v_conv1d):
            convolution.weight = convolution.weight * 0.2 + mx.array([0, 0, 0, 1])


def train(model: Trainable, data: Iterator[tuple[np.ndarray, np.ndarray]], steps: int) -> None:
    """Train for `steps` batches, with Muon for the layers' matrices and AdamW for all other parameters."""

    def loss(ids: np.ndarray, weights: np.ndarray) -> tuple[mx.array, mx.array]:
        """The weighted cross-entropy, and the cross-entropy of the repeated words alone."""
        rows = np.flatnonzero(weights[:, 1:])
        logits = network.lm_head(model.hidden(ids[:, :-1])[mx.array(rows)])
        row_weights = mx.array(weights[:, 1:].ravel()[rows])
        per_token = nn.losses.cross_entropy(logits, mx.array(ids[:, 1:].ravel()[rows]))
        is_repeated = row_weights > 1
        weighted = (per_token * row_weights).sum() / row_weights.sum()
        return weighted, (per_token * is_repeated).sum() / mx.maximum(is_repeated.sum(), 1)

    def uses_muon(name: str, weight: mx.array) -> bool:
        return weight.ndim == 2 and min(weight.shape) >= 32 and "layers" in name

    network = model.network
    start = time.perf_counter()
    losses = []
    muon, adam = optim.Muon(0.0, weight_decay=0.03), optim.AdamW(0.0, [0.9, 0.98], weight_decay=0.0)
    for step in range(steps):
        value, gradients = nn.value_and_grad(network, loss)(*next(data))
        rate = min((step + 1) / 30, 1, 1.6 * (1 - step / steps))
        muon.learning_rate, adam.learning_rate = 0.012 * rate, 0.004 * rate
        weights = dict(tree_flatten(network.parameters()))
        flat_gradients = tree_flatten(gradients)
        for optimizer in (muon, adam):
            selected = {
                name.replace(".", "/"): gradient
                for name, gradient in flat_gradients
                if uses_muon(name, gradient) == (optimizer is muon)
            }
            updated = optimizer.apply_gradients(selected, {name: weights[name.replace("/", ".")] for name in selected})
            network.update(tree_unflatten([(name.replace("/", "."), weight) for name, weight in updated.items()]))
        for mixture in model.mixtures:  # The router's bias has no gradient, so it is nudged toward an even load.
            loads = mixture.experts.loads
            mixture.gate.e_score_correction_bias += mx.array(np.sign(loads.mean() - loads)) * (0.003 * rate)
        mx.eval(network.parameters(), muon.state, adam.state, value)
        losses.append([part.item() for part in value])
        if step % 25 == 0 or step == steps - 1:
            whole, repeated = np.mean(losses[-25:], axis=0)
            print(
                f"step {step}: loss {whole:.3f}, on repeated words {repeated:.3f}, {time.perf_counter() - start:.0f} s",
                flush=True,
            )


@click.command()
@click.argument("wordnet", type=Path)
@click.argument("out", type=Path)
@click.option("--steps", default=1400, show_default=True, help="Number of training steps.")
def main(wordnet: Path, out: Path, steps: int) -> None:
    """Train the demo model, and save it in the new folder OUT. WORDNET is the folder with WordNet 3.0's data.noun."""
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
