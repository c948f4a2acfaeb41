"""What the tests share: tiny models, the outside fixtures, and small helpers."""

import json
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from synthetic import text_config, write_container, write_release

import mlx_kimi
from mlx_kimi.cli import main

ROOT = Path(__file__).parents[1]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ON_A_MAC = mx.metal.is_available()
SHARD, INDEX = "model-00002-of-000005.safetensors", "model.safetensors.index.json"  # of the tiny "k3"
TOLERANCE = 3e-5
IDS = np.random.default_rng(1).integers(0, 256, 21).tolist()

SMALL = {
    "vocab_size": 576,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "num_experts": 12,
    "num_experts_per_token": 3,
    "moe_intermediate_size": 96,
    "routed_expert_hidden_size": 64,
    "attn_res_block_size": 2,
}
K3 = text_config("KKMK", {"num_heads": 2, "head_dim": 64}, **SMALL)
LINEAR = text_config(
    "KMK",
    {"num_heads": 2, "head_dim": 64, "gate_lower_bound": None, "use_full_rank_gate": None},
    **SMALL
    | dict.fromkeys(["attn_res_block_size", "q_lora_rank", "mla_use_output_gate", "routed_expert_hidden_size"])
    | {"hidden_act": "silu", "num_shared_experts": 1, "routed_scaling_factor": 2.446},
)
# Switches in combinations that neither release has, and sizes that leave a tail everywhere.
ODD = text_config(
    "MKKM",
    {"num_heads": 3, "head_dim": 24, "gate_lower_bound": None, "short_conv_kernel_size": 3},
    **SMALL
    | {"hidden_size": 136, "kv_lora_rank": 40, "qk_rope_head_dim": 4, "moe_intermediate_size": 72}
    | {"routed_expert_hidden_size": 88, "latent_moe_use_norm": False, "moe_renormalize": False}
    | {"num_shared_experts": 0, "first_k_dense_replace": 0, "moe_layer_freq": 2, "num_experts": 260},
)
# Few tensors, and one that is large enough for a container to quantize.
BRIEF = text_config("KMM", {"num_heads": 1, "head_dim": 32}, **SMALL | {"num_experts": 4, "intermediate_size": 512})
INDEXER = {"index_num_heads": 24, "index_head_dim": 32, "index_topk": 12}
MODELS = {
    "brief": lambda folder: write_release(folder, BRIEF),
    "brief-other": lambda folder: write_release(folder, BRIEF, seed=1),
    "k3": lambda folder: write_release(folder, K3),
    "k3-misaligned": lambda folder: write_release(folder, K3, pad_to=3),
    "linear": lambda folder: write_release(folder, LINEAR, mxfp4=False),
    "odd": lambda folder: write_release(folder, ODD, mxfp4=False),
    "k3-vq3r": lambda folder: write_container(folder, K3),
    "k3-vq4p": lambda folder: write_container(folder, K3, trunk_bits=8, stages=4, entries=64, index_bits=6),
    "linear-vq2r": lambda folder: write_container(folder, LINEAR, trunk_bits=3, stages=2),
    "linear-vq6r": lambda folder: write_container(folder, LINEAR, stages=6, entries=16),
    "odd-vq3r": lambda folder: write_container(folder, ODD),
}


def shared(*parts):
    """A path among the outside fixtures, which are not distributed with the project."""
    path = Path(os.environ.get("MLX_KIMI_FIXTURES", ROOT.parent / "shared")).joinpath(*parts)
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is absent")
    return path


def error(got, wanted):
    got, wanted = (np.array(a.astype(mx.float32)) if isinstance(a, mx.array) else a for a in (got, wanted))
    assert got.shape == wanted.shape
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def logits(model, ids, chunks=None):
    """Of all `ids`, fed in chunks of these sizes, the last of which repeats."""
    cache, out, sizes = model.make_cache(), [], list(chunks or [len(ids)])
    while len(ids):
        size = sizes.pop(0) if len(sizes) > 1 else sizes[0]
        out.append(np.array(model(mx.array(ids[:size])[None], cache=cache)[0].astype(mx.float32)))
        ids = ids[size:]
    return np.concatenate(out)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def patch_bytes(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def command(*arguments, **options):
    """Runs `python -m mlx_kimi …` in a process of its own."""
    line = [sys.executable, "-m", "mlx_kimi", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=580, **options)


def contents(folder):
    """Every file below a folder, by its name there."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def invoke(*arguments, **options):
    """A command in this process, which is quicker than `command`."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def reported(*arguments):
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments):
    done = invoke(*arguments)
    assert done.exit_code in (1, 2), done.output
    return done.stderr


def scripted(tokenizer, reply):
    """A logits processor that makes any model write `reply`, whose markers are real ones, and then stop."""
    ids, start = [*tokenizer.encode(reply, allow_special_tokens=True), min(tokenizer.eos_token_ids)], []

    def process(tokens, logits):
        start[:] = start or [len(tokens)]
        return mx.where(mx.arange(logits.shape[1]) == ids[len(tokens) - start[0]], 0, -mx.inf)[None]

    return process


@contextmanager
def passes(model):
    """The rows of each pass over the experts meanwhile."""
    rows, first = [], min(model.experts.store.banks)
    with model.observing(lambda layer, routes: layer == first and rows.append(len(routes))):
        yield rows


def in_blocks(model, rows):
    """Makes any pass of more than `rows` tokens a sweep."""
    model.governor.adopt(replace(model.plan, block_rows=rows))
    return model


def load_error(folder, **options):
    """The one-line message with which loading or running a model fails."""
    with pytest.raises(mlx_kimi.Error) as caught, mlx_kimi.load(folder, **options)[0] as model:
        logits(model, IDS * 10)
    assert "\n" not in str(caught.value)
    return str(caught.value)
