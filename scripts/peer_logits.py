"""Writes tests/data/peers.npz: other engines' logits for the tests' tiny GGUF builds.

TOOLS is the folder with llama.cpp's programs, which run Kimi-Linear and Kimi K2. GMLX is a checkout of gmlx, whose
DeepSeek-V4 has the official graph's rounding.
"""

import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import click
import mlx.core as mx
import numpy as np
import synthetic_gguf

TEXT = "Rivers.run-down/to(the)sea,and.the.sea.is.never.full"  # Each of these characters is a token.
IDS = np.random.RandomState(0).randint(0, 256, 140)
# Regular expression substitutions, applied in order, that turn GGUF's tensor names into those of gmlx.
_RENAMES = [
    (r"^blk", "model.layers"),
    (r"^token_embd", "model.embed_tokens"),
    (r"^output_norm", "model.norm"),
    (r"^output_hc_(\w+).weight", r"model.hc_head.\1"),
    (r"^output", "lm_head"),
    (r"hc_(attn|ffn)_(\w+).weight", r"\1_hc.\2"),
    ("indexer.attn_q_b", "attn.indexer.wq_b"),
    ("indexer.proj", "attn.indexer.weights_proj"),
    ("indexer_compressor_", "attn.indexer.compressor."),
    ("attn_compressor_", "attn.compressor."),
    (r"compressor.(kv|gate)", r"compressor.w\1"),
    ("ape.weight", "ape"),
    (r"attn_(q|kv)_a_norm", r"attn.\1_norm"),
    (r"attn_(q_a|q_b|kv)", r"attn.w\1"),
    ("attn_output_", "attn.wo_"),
    ("attn_sinks.weight", "attn.attn_sink"),
    ("ffn_gate_inp", "ffn.gate"),
    ("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
    ("exp_probs_b.bias", "ffn.gate.e_score_correction_bias"),
    (r"ffn_(\w+)_shexp", r"ffn.shared_experts.\1_proj"),
    (r"ffn_(\w+)_exps", r"ffn.switch_mlp.\1_proj"),
]


def llama_cpp_logits(tools: Path, model: synthetic_gguf.Model) -> np.ndarray:
    """Returns the logits after `TEXT`."""
    with tempfile.TemporaryDirectory() as folder:
        path = synthetic_gguf.write(Path(folder, "tiny.gguf"), model)
        flags = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--save-logits", "--logits-output-dir", folder]
        subprocess.run([tools / "llama-debug", "-m", path, "-p", TEXT, *flags], check=True)
        assert len(np.fromfile(Path(folder, "llamacpp-tiny-tokens.bin"), np.int32)) == len(TEXT)
        return np.fromfile(Path(folder, "llamacpp-tiny.bin"), np.float32)


def gmlx_logits(checkout: Path) -> np.ndarray:
    """Returns every eighth logit for each of `IDS`."""
    sys.path.append(str(checkout))
    gmlx = import_module("gmlx.deepseek_v4_model")
    # gmlx also rounds the sliding window to float16, which is the type of its cache and no part of the graph.
    vars(gmlx)["_kv_qat_roundtrip"] = gmlx._compressor_fp8_qat
    # It computes a row of NaNs that it then discards, and on a CPU a look-up of NaN would crash.
    vars(gmlx)["_exp2i"] = lambda exponent, look_up=gmlx._exp2i: look_up(mx.nan_to_num(exponent))
    sizes = {"vocab_size": 266, "hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "head_dim": 80, "qk_rope_head_dim": 16, "q_lora_rank": 64, "sliding_window": 9}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_hash_layers": 1, "o_groups": 2, "o_lora_rank": 32}
    sizes |= {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 6}
    yarn = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 1024, "beta_fast": 32, "beta_slow": 1}
    model = gmlx.Model(gmlx.ModelArgs(**sizes, swiglu_limit=1.5, compress_ratios=[0, 4, 128, 4], rope_scaling=yarn))
    weights = {}
    for name, array in synthetic_gguf.weights(synthetic_gguf.deepseek4(128, 80)[2]).items():
        for pattern, new in _RENAMES:
            name = re.sub(pattern, new, name)
        weights[name] = mx.array(array.reshape(2, 32, -1) if "wo_a" in name else array)
    del weights["model.layers.0.ffn.gate.e_score_correction_bias"]  # That layer chooses its experts by token id.
    model.load_weights(list(weights.items())).eval()
    return np.array(model(mx.array(IDS)[None], model.make_cache())[0, :, ::8])


@click.command(help=__doc__)
@click.argument("tools", type=Path)
@click.argument("gmlx", type=Path)
def main(tools: Path, gmlx: Path) -> None:
    np.savez(
        Path(__file__).parents[1] / "tests/data/peers.npz",
        format_version=1,
        text=TEXT,
        kimi_linear=llama_cpp_logits(tools, synthetic_gguf.kimi_linear()),
        deepseek2=llama_cpp_logits(tools, synthetic_gguf.deepseek2()),
        ids=IDS,
        deepseek4=gmlx_logits(gmlx),
    )


if __name__ == "__main__":
    main()
