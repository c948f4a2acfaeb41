"""Compares a process's real peak memory, as the system reports it, with the plan's.

The slices (a few layers of K3's real size, with random weights) take 19 GB of disk.
"""

import json
import os
import random
import shutil
from pathlib import Path

import hosted_models
import make_slice
import pytest
from support import GRANITE, K3, command
from synthetic import write_container, write_release


def peak_share(model, prompt_words, flags):
    """Generates in a new process, checks that it stays within its plan, and returns its peak as a share of the plan."""
    prompt = " ".join(random.Random(0).choices(["the", "sea", "to", "an", "it", "on", "so", "he"], k=prompt_words))
    done = command(
        "generate", "--model", model, "-p", prompt, "--ignore-chat-template", "-m", 24, "--json", *flags.split()
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    real = result["peak_memory_bytes"]
    plan = result["plan"]
    print(f"{Path(model).name} {flags}: {result['prompt_tokens']} tokens, {real / plan['peak_bytes']:.1%} of the plan")
    print(f"  decode {result['generation_tps']:.1f} tok/s, forecast {plan['decode_tps']:.1f}")
    assert real <= plan["peak_bytes"] <= plan["budget_bytes"]
    return real / plan["peak_bytes"]


def test_a_model_larger_than_its_budget(tmp_path):
    config = K3 | {"num_experts": 128, "moe_intermediate_size": 2048, "routed_expert_hidden_size": 768}
    folder = write_container(tmp_path / "model", config)
    assert sum(file.stat().st_size for file in folder.iterdir()) > 600e6
    assert peak_share(folder, 300, "--budget 550MB") >= 0.75


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    """MLX_KIMI_SLICES names a folder that make_slice.py wrote, to save writing them again."""
    if kept := os.environ.get("MLX_KIMI_SLICES"):
        yield Path(kept)
        return
    folder = tmp_path_factory.mktemp("slices")
    write_container(folder / "slice.waste", make_slice.CONFIG)
    write_release(folder / "slice", make_slice.CONFIG)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words", "flags"),
    [
        ("slice.waste", 3, "--budget 2.6GB"),
        ("slice.waste", 3, "--budget 8GB --context 128k --kv-bits 8"),
        ("slice.waste", 300, "--budget 2.5GB --context 1024"),
        ("slice.waste", 1200, "--budget 5GB --context 8k"),
        ("slice", 30, "--budget 3GB --trunk-bits 4"),
        ("slice", 30, "--budget 4.5GB --trunk-bits 8 --dtype bfloat16"),
        ("slice", 200, "--budget 7GB --trunk-bits stored"),
    ],
)
def test_slice(name, words, flags, slices):
    assert peak_share(slices / name, words, flags) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (5, "--budget 1.2GB --trunk-bits stored"),
        (5, "--budget 600MB --trunk-bits 4 --context 512"),
        (5, "--budget 4GB --context 8k"),
        (400, "--budget 900MB --trunk-bits 8 --context 1024"),
        (3500, "--budget 1.2GB"),
        (3500, "--budget 3GB --context 4096 --dtype bfloat16"),
    ],
)
def test_granite(words, flags):
    assert peak_share(GRANITE, words, flags) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("deepseek_v32", {"kv_lora_rank": 128, "num_attention_heads": 16, "index_topk": 128}),
        ("qwen3_next", {"head_dim": 64}),
        ("afmoe", {"head_dim": 64, "sliding_window": 512}),
    ],
)
def test_a_hosted_models_sweep(name, sizes, tmp_path):
    hosted_models.write(tmp_path, name, "stacked", hidden_size=4096, max_position_embeddings=8192, **sizes)
    assert peak_share(tmp_path, 1800, "--budget 1.6GB --context 6144") >= 0.75
