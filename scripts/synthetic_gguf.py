"""Writes GGUF builds with random weights for tests: K3 in antirez's layout, and the others in llama.cpp's.

The gguf package does the writing and the dequantizing, so both are independent of mlx_kimi.
"""

import base64
import math
import os
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import synthetic

Table = dict[str, tuple[str, tuple[int, ...]]]  # tensor name -> (GGUF type, shape)
Model = tuple[str, dict[str, Any], Table]  # architecture, keys and tensors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
_SCALE_OFFSETS = {"Q2_K": (80, 82), "Q4_K": (0, 2)}  # bytes at which a block has float16 scales; default: byte 0


def nbytes(kind: str, shape: tuple[int, ...]) -> int:
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return math.prod(shape) // block * size


def data(name: str, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a tensor's random stored data, seeded by its name and scaled so that activations stay near 1."""
    random = np.random.RandomState(int.from_bytes(name.encode()) % 2**31)  # Its stream is the same in every NumPy.
    if kind == "I32":
        return np.argsort(random.rand(shape[0], 4))[:, : shape[1]].astype(np.int32)
    if kind in ("F32", "F16", "BF16", "Q8_0"):
        values: np.ndarray = np.resize(
            random.uniform(-(3**0.5), 3**0.5, min(math.prod(shape), 2**22 + 1)).astype(np.float32), shape
        )
        if name.endswith("ssm_a"):  # It is -exp(A_log).
            values = -np.exp(values)
        elif "norm.weight" in name or re.search(r"ln\d?\.weight$", name):
            values = 1 + values / 8
        elif "embd" not in name:
            values = values / shape[-1] ** 0.5
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind])
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    noise = random.randint(0, 256, min(nbytes(kind, shape), 2**22 + 1), dtype=np.uint8)
    blocks = np.resize(noise, (nbytes(kind, shape) // size, size))
    if kind == "MXFP4":
        blocks[:, 0] = 126 - round(math.log2(shape[-1]) / 2)
    else:
        scale = {"Q2_K": 1 / 12, "Q4_K": 1 / 200, "IQ2_XXS": 1 / 50}[kind] / shape[-1] ** 0.5
        for offset, mean in zip(_SCALE_OFFSETS.get(kind, (0,)), (1, 1.5 if kind == "Q2_K" else 7.5), strict=False):
            blocks[:, offset : offset + 2] = np.array([scale * mean], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def weights(table: Table) -> dict[str, np.ndarray]:
    """Returns the dequantized weights of every tensor in `table`, as `write` would store them."""

    def decoded(name: str, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        stored = data(name, kind, shape)
        return stored if kind == "I32" else gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]).reshape(shape)

    return {name: decoded(name, kind, shape) for name, (kind, shape) in table.items()}


def write(path: Path, model: Model, sparse: bool = False) -> Path:
    """Writes `model` as a GGUF file. If `sparse`, the file has its full size but holds only its header."""
    architecture, keys, table = model
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        name = key if key.startswith(("tokenizer.", "general.", "clip.")) else f"{architecture}.{key}"
        is_count = type(value) is int and value >= 0  # llama.cpp insists that those are unsigned.
        writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, (kind, shape) in table.items():
        writer.add_tensor_info(name, shape, np.dtype("f4"), nbytes(kind, shape), gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        for name, (kind, shape) in table.items():
            end = file.seek(end + -end % 32) + nbytes(kind, shape)
            if not sparse:
                file.write(np.ascontiguousarray(data(name, kind, shape)).data)
        file.truncate(end + -end % 32)
    return path


def _stacks(layer: int, count: int, inner: int, width: int, kinds: tuple[str, str, str]) -> Table:
    """Returns a layer's three stacked expert tensors. `kinds` gives the types of gate, up and down."""
    gate, up, down = kinds
    return {
        f"blk.{layer}.ffn_gate_exps.weight": (gate, (count, inner, width)),
        f"blk.{layer}.ffn_up_exps.weight": (up, (count, inner, width)),
        f"blk.{layer}.ffn_down_exps.weight": (down, (count, width, inner)),
    }


def _antirez_type(name: str) -> str:
    """Returns the GGUF type in which antirez's K3 build stores a non-expert tensor."""
    if "shared_experts" in name:
        return "MXFP4"
    if name.endswith(("routed_expert_up_proj.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight")):
        return "Q8_0"
    if name.endswith(("A_log", "_bias", "conv1d.weight", "o_norm.weight")):
        return "F32"
    return "BF16"


def antirez(config: synthetic.Config, ranks: str | None = None) -> Model:
    """Describes a K3 build in antirez's layout. `ranks` is a tiktoken vocabulary; the default is made up."""
    table: Table = {name: (_antirez_type(name), shape) for name, shape in synthetic.trunk_shapes(config).items()}
    inner, width = synthetic.expert_shapes(config)["w1"]
    for layer in synthetic.moe_layers(config):
        table |= _stacks(layer, config["num_experts"], inner, width, ("IQ2_XXS", "IQ2_XXS", "Q2_K"))
    tokens = [bytes([byte]) for byte in range(256)] + [b"#%d" % i for i in range(config["vocab_size"] - 512)]
    keys = {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "context_length": config["max_position_embeddings"],
        "expert_count": config["num_experts"],
        "expert_used_count": config["num_experts_per_token"],
        "vision": True,
        "tokenizer.kimi-k3.tiktoken": ranks
        or "".join(f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens)),
    }
    return "kimi-k3", keys, table


def _common_parts(pretokenizer: str, layers: int) -> tuple[dict[str, Any], Table]:
    """Returns the metadata and tensors that GLM and DeepSeek share. `pretokenizer` names the tokenizer's split rule."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    added = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
    tokens = [*map(chr, printable), *map(chr, range(256, 324)), "12", "123", "34", "Ġa", *added]
    keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pretokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * 260 + [3] * 4 + [4] * 2,
        "tokenizer.ggml.merges": ["3 4", "1 2", "12 3", "Ġ a"],
        "tokenizer.ggml.bos_token_id": 260,
        "tokenizer.ggml.eos_token_id": 261,
        "tokenizer.chat_template": TEMPLATE,
        "context_length": 4096,
        "embedding_length": 256,
        "attention.head_count": 4,
        "attention.q_lora_rank": 64,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.indexer.head_count": 24,
        "attention.indexer.key_length": 32,
        "attention.indexer.top_k": 6,
        "rope.dimension_count": 16,
        "rope.freq_base": 10000.0,
        "expert_count": 4,
        "expert_used_count": 2,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
    }
    table: Table = {"token_embd": ("F16", (266, 256)), "output": ("Q8_0", (266, 256)), "output_norm": ("F32", (256,))}
    for i in range(layers):
        block: Table = {"attn_norm": ("F32", (256,)), "ffn_norm": ("F32", (256,))}
        block |= {"attn_q_a": ("Q4_K", (64, 256)), "attn_q_a_norm": ("F32", (64,))}
        table |= {f"blk.{i}.{name}": value for name, value in block.items()}
    return keys, table


def _mixture(layer: int, kinds: tuple[str, str, str]) -> Table:
    """Returns one layer's MoE tensors: the router, the shared expert and the routed experts."""
    block: Table = {f"ffn_{role}_shexp": ("Q8_0", (256, 256)) for role in ("gate", "up", "down")}
    block |= {"ffn_gate_inp": ("F32", (4, 256)), "exp_probs_b.bias": ("F32", (4,))}
    return {f"blk.{layer}.{name}": value for name, value in block.items()} | _stacks(layer, 4, 256, 256, kinds)


def _with_weight_suffix(table: Table) -> Table:
    return {
        name if name.endswith((".bias", ".weight", "ssm_a")) else f"{name}.weight": value
        for name, value in table.items()
    }


_EXPERT_TYPES = ("IQ2_XXS", "IQ2_XXS", "Q2_K"), ("MXFP4",) * 3, ("Q4_K",) * 3, ("Q2_K",) * 3


def glm(indexers: tuple[bool, ...] = (True,) * 4) -> Model:
    """Describes a tiny GLM build. `indexers` says which of its four layers have an indexer.

    A fifth block is for multi-token prediction, and the reader must drop it.
    """
    keys, table = _common_parts("glm4", 5)
    for i, has_indexer in enumerate((*indexers, True)):
        block: Table = {"attn_q_b": ("Q8_0", (4 * 48, 64)), "attn_output": ("Q8_0", (256, 4 * 64))}
        block |= {"attn_kv_a_mqa": ("Q8_0", (80, 256)), "attn_kv_a_norm": ("F32", (64,))}
        block |= {"attn_k_b": ("Q8_0", (4, 64, 32)), "attn_v_b": ("Q8_0", (4, 64, 64))}
        if has_indexer:
            block |= {"indexer.attn_q_b": ("Q8_0", (24 * 32, 64)), "indexer.attn_k": ("Q8_0", (32, 256))}
            block |= {
                "indexer.proj": ("F32", (24, 256)),
                "indexer.k_norm": ("F32", (32,)),
                "indexer.k_norm.bias": ("F32", (32,)),
            }
        if i == 0:
            block |= {f"ffn_{role}": ("Q4_K", (256, 256)) for role in ("gate", "up", "down")}
        table |= {f"blk.{i}.{name}": value for name, value in block.items()}
        if i > 0:
            table |= _mixture(i, _EXPERT_TYPES[i - 1])
    keys |= {"block_count": 5, "nextn_predict_layers": 1, "feed_forward_length": 256}
    return "glm-dsa", keys, _with_weight_suffix(table | {"blk.4.nextn.eh_proj": ("Q8_0", (256, 512))})


def deepseek4(high_ratio: int = 16, head_dim: int = 64) -> Model:
    """Describes a tiny DeepSeek-V4 build. Its SwiGLU limit is low enough that activations really are clipped.

    With a `head_dim` of 80, 64 channels have no RoPE, and the model rounds its activations.
    """
    ratios = [0, 4, high_ratio, 4]
    keys, table = _common_parts("joyai-llm", 4)

    def mixer(name: str, outputs: int, scales: int) -> Table:
        return {
            f"{name}_fn": ("F16", (outputs, 1024)),
            f"{name}_base": ("F32", (outputs,)),
            f"{name}_scale": ("F32", (scales,)),
        }

    for i, ratio in enumerate(ratios):
        block = mixer("hc_attn", 24, 3) | mixer("hc_ffn", 24, 3) | {"attn_sinks": ("F32", (4,))}
        block |= {"attn_q_b": ("Q8_0", (4 * head_dim, 64)), "attn_kv": ("Q8_0", (head_dim, 256))}
        block["attn_kv_a_norm"] = "F32", (head_dim,)
        block |= {"attn_output_a": ("Q8_0", (2 * 32, 2 * head_dim)), "attn_output_b": ("Q8_0", (256, 64))}
        compressors = {}
        if ratio > 0:
            compressors["attn"] = head_dim
        if ratio == 4:
            compressors["indexer"] = 32
        for name, size in compressors.items():
            width = 2 * size if ratio == 4 else size
            block |= {f"{name}_compressor_{role}": ("F16", (width, 256)) for role in ("kv", "gate")}
            block |= {f"{name}_compressor_ape": ("F16", (ratio, width)), f"{name}_compressor_norm": ("F32", (size,))}
        if ratio == 4:
            block |= {"indexer.attn_q_b": ("F16", (24 * 32, 64)), "indexer.proj": ("F16", (24, 256))}
        if i == 0:
            block["ffn_gate_tid2eid"] = "I32", (266, 2)
        table |= {f"blk.{i}.{name}": value for name, value in block.items()} | _mixture(i, _EXPERT_TYPES[i])
    keys |= {
        "block_count": 4,
        "hash_layer_count": 1,
        "swiglu_clamp_exp": [1.5] * 4,
        "attention.key_length": head_dim,
        "attention.output_group_count": 2,
        "attention.output_lora_rank": 32,
        "attention.sliding_window": 9,
        "attention.compress_ratios": [*ratios, 0],
        "attention.compress_rope_freq_base": 160000.0,
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 1024,
        "hyper_connection.count": 4,
        "hyper_connection.epsilon": 1e-6,
        "hyper_connection.sinkhorn_iterations": 20,
    }
    return "deepseek4", keys, _with_weight_suffix(table | mixer("output_hc", 4, 1))


def _latent_attention() -> Table:
    shapes = {"attn_output": (256, 4 * 64), "attn_kv_a_mqa": (80, 256), "attn_kv_a_norm": (64,)}
    return {
        name: ("F32", shape) for name, shape in (shapes | {"attn_k_b": (4, 64, 32), "attn_v_b": (4, 64, 64)}).items()
    }


def _in_float32(architecture: str, keys: dict[str, Any], table: Table) -> Model:
    """Completes a model of three layers with latent attention, which llama.cpp can run without rounding."""
    table |= {f"blk.0.ffn_{role}": ("F32", (256, 256)) for role in ("gate", "up", "down")}
    for layer in (1, 2):
        table |= _mixture(layer, ("F32",) * 3)
    keys = {key: value for key, value in keys.items() if "indexer" not in key} | {
        "block_count": 3,
        "leading_dense_block_count": 1,
        "feed_forward_length": 256,
        "expert_feed_forward_length": 256,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "attention.kv_lora_rank": 64,
        "attention.key_length": 80,
        "attention.value_length": 64,
        "attention.key_length_mla": 48,
        "attention.value_length_mla": 64,
    }
    return architecture, keys, _with_weight_suffix({name: ("F32", shape) for name, (_, shape) in table.items()})


def deepseek2() -> Model:
    """Describes a tiny Kimi K2 build, with YaRN."""
    keys, table = _common_parts("kimi-k2", 3)
    for i in range(3):
        block = _latent_attention() | {"attn_q_b": ("F32", (4 * 48, 64))}
        table |= {f"blk.{i}.{name}": value for name, value in block.items()}
    yarn = {"type": "yarn", "factor": 32.0, "original_context_length": 128, "yarn_log_multiplier": 0.1}
    keys |= {"attention.head_count_kv": 1} | {f"rope.scaling.{key}": value for key, value in yarn.items()}
    return _in_float32("deepseek2", keys, table)


def kimi_linear() -> Model:
    """Describes a tiny Kimi-Linear build, whose second layer has latent attention and whose others have KDA."""
    keys, table = _common_parts("kimi-k2", 3)
    table = {name: value for name, value in table.items() if "attn_q_a" not in name}
    del keys["attention.q_lora_rank"]
    shapes: dict[str, tuple[int, ...]] = {"ssm_beta": (4, 256), "ssm_a": (1, 1, 4, 1), "ssm_dt.bias": (128,)}
    shapes |= {"ssm_norm": (32,), "attn_output": (256, 128)}
    for letter in "qkv":
        shapes |= {f"attn_{letter}": (128, 256), f"ssm_conv1d_{letter}": (1, 128, 1, 4)}
    for gate in "fg":
        shapes |= {f"ssm_{gate}_a": (32, 256), f"ssm_{gate}_b": (128, 32)}
    kda: Table = {name: ("F32", shape) for name, shape in shapes.items()}
    for i, block in enumerate((kda, _latent_attention() | {"attn_q": ("F32", (4 * 48, 256))}, kda)):
        table |= {f"blk.{i}.{name}": value for name, value in block.items()}
    keys |= {"attention.head_count_kv": [0, 1, 0], "ssm.conv_kernel": 4, "kda.head_dim": 32}
    keys["tokenizer.ggml.bos_token_id"] = keys["tokenizer.ggml.eos_token_id"] = 261
    return _in_float32("kimi-linear", keys, table)


IMAGE_MARKERS = ("<|begin_of_image|>", "<|image|>", "<|end_of_image|>")


def glm_with_image_markers() -> Model:
    """Describes the tiny GLM-5.2, with the image's markers in the place of its tokens 257 to 259."""
    architecture, keys, table = glm((True, False, True, False))
    keys["tokenizer.ggml.tokens"][257:260] = IMAGE_MARKERS
    keys["tokenizer.ggml.token_type"][257:260] = [3] * 3
    return architecture, keys | {"tokenizer.ggml.merges": ["1 2"]}, table


def kimik25_projector() -> Model:
    """Describes a tiny projector for that model. Its two heads have the real tower's width, of 72."""
    width = 144
    layers: dict[str, tuple[int, ...]] = {"v.patch_embd": (width, 3, 14, 14), "v.post_ln": (width,)}
    layers |= {"mm.input_norm": (width,), "mm.1": (4 * width, 4 * width), "mm.2": (256, 4 * width)}
    block = {"ln1": (width,), "ln2": (width,), "attn_qkv": (3 * width, width), "attn_out": (width, width)}
    block |= {"ffn_up": (112, width), "ffn_down": (width, 112)}
    layers |= {f"v.blk.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    table: Table = {"v.position_embd.weight": ("F32", (5, 5, width))}
    for name, shape in layers.items():
        table |= {f"{name}.weight": ("F16" if len(shape) > 1 else "F32", shape), f"{name}.bias": ("F32", shape[:1])}
    vision = {"block_count": 2, "attention.head_count": 2, "patch_size": 14, "projector.scale_factor": 2}
    vision["image_max_pixels"] = 40 * 14**2
    keys = {"clip.projector_type": "kimik25"} | {f"clip.vision.{key}": value for key, value in vision.items()}
    return "clip", keys, table


def write_image(path: Path) -> Path:
    """Writes an image with transparency, which that projector must both scale down and pad."""
    from PIL import Image

    Image.fromarray(np.random.RandomState(0).randint(0, 256, (75, 150, 4), np.uint8)).save(path)
    return path
