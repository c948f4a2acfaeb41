"""Kimi checkpoints with random weights, in the release's layout and as WASTE containers.

The tests use tiny ones, and the benchmarks one of K3's width. Nothing here uses mlx_kimi, so these
files are a second reading of the formats.
"""

import base64
import itertools
import json
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Config = dict[str, Any]
Shape = tuple[int, ...]

K3_SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>"}
K3_SPECIALS |= {i: f"<|media_{name}|>" for i, name in enumerate(["begin", "content", "end", "pad"], 18)}
LINEAR_SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>"}
LINEAR_SPECIALS |= {10: "<|im_system|>", 17: "<|im_middle|>"}
_CALLS = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]
LINEAR_SPECIALS |= {i: f"<|tool_{name}|>" for i, name in enumerate(_CALLS, 11)}


def text_config(attention: str, linear_attn: Config, **changes: Any) -> Config:
    """K3's own sizes, but for `changes`. `attention` has a K or an M for each layer."""
    kda, mla = ([i + 1 for i, kind in enumerate(attention) if kind == wanted] for wanted in "KM")
    gates: Config = {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}
    gates |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True, **linear_attn}
    config: Config = {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "vocab_size": 163840,
        "hidden_size": 7168,
        "num_hidden_layers": len(attention),
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "attn_res_block_size": 12,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "linear_attn_config": {"kda_layers": kda, "full_attn_layers": mla, **_present(gates)},
        "num_attention_heads": 96,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "first_k_dense_replace": 1,
        "intermediate_size": 33792,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "moe_renormalize": True,
        "routed_scaling_factor": 1.0,
    } | changes
    return _present(config | {"eos_token_id": config["vocab_size"] - 254})


def _present(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def _is_k3(c: Config) -> bool:
    return c["hidden_act"] == "situ"


def moe_layers(c: Config) -> list[int]:
    layers = range(c["first_k_dense_replace"], c["num_hidden_layers"])
    return [layer for layer in layers if layer % c.get("moe_layer_freq", 1) == 0]


def expert_shapes(c: Config) -> dict[str, Shape]:
    inner, width = c["moe_intermediate_size"], c.get("routed_expert_hidden_size") or c["hidden_size"]
    return {"w1": (inner, width), "w3": (inner, width), "w2": (width, inner)}


def _attention_shapes(c: Config, layer: int) -> dict[str, Shape]:
    width, kda = c["hidden_size"], c["linear_attn_config"]
    if layer + 1 in kda["kda_layers"]:
        heads, dim = kda["num_heads"], kda["head_dim"]
        p = heads * dim
        shapes: dict[str, Shape] = {f"{x}_proj": (p, width) for x in "qkv"}
        shapes |= {f"{x}_conv1d": (p, 1, kda["short_conv_kernel_size"]) for x in "qkv"}
        shapes |= {"f_a_proj": (dim, width), "f_b_proj": (p, dim), "b_proj": (heads, width), "o_norm": (dim,)}
        shapes |= {"dt_bias": (p,), "A_log": (128,) if _is_k3(c) else (1, 1, heads, 1), "o_proj": (width, p)}
        if kda.get("use_full_rank_gate"):
            return shapes | {"g_proj": (p, width)}
        return shapes | {"g_a_proj": (dim, width), "g_b_proj": (p, dim)}
    heads, rank, nope, rope = (
        c[k] for k in ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
    )
    queries, values = heads * (nope + rope), heads * c["v_head_dim"]
    shapes = {"kv_a_proj_with_mqa": (rank + rope, width), "kv_a_layernorm": (rank,)}
    shapes |= {"kv_b_proj": (heads * nope + values, rank), "o_proj": (width, values)}
    shapes |= {"g_proj": (values, width)} if c.get("mla_use_output_gate") else {}
    if dsa := c.get("dsa_config"):
        count, dim = dsa["index_num_heads"], dsa["index_head_dim"]
        own = {"wq_b": (count * dim, c["q_lora_rank"]), "wk": (dim, width), "weights_proj": (count, width)}
        shapes |= {
            f"indexer.{name}": shape for name, shape in (own | {"k_norm": (dim,), "k_norm.bias": (dim,)}).items()
        }
    if low := c.get("q_lora_rank"):
        return shapes | {"q_a_proj": (low, width), "q_a_layernorm": (low,), "q_b_proj": (queries, low)}
    return shapes | {"q_proj": (queries, width)}


def trunk_shapes(c: Config) -> dict[str, Shape]:
    width, vocab = c["hidden_size"], c["vocab_size"]

    def feed_forward(name: str, inner: int) -> dict[str, Shape]:
        return {
            f"{name}.gate_proj": (inner, width),
            f"{name}.up_proj": (inner, width),
            f"{name}.down_proj": (width, inner),
        }

    def mixing(site: str) -> dict[str, Shape]:
        return {f"{site}_norm": (width,), f"{site}_proj": (1, width)} if c.get("attn_res_block_size") else {}

    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    shapes |= mixing("model.output_attn_res")
    for layer in range(c["num_hidden_layers"]):
        own = {f"self_attn.{name}": shape for name, shape in _attention_shapes(c, layer).items()}
        own |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        own |= mixing("self_attention_res") | mixing("mlp_res")
        if layer in moe_layers(c):
            moe = {"gate": (c["num_experts"], width), "gate.e_score_correction_bias": (c["num_experts"],)}
            if c["num_shared_experts"]:
                moe |= feed_forward("shared_experts", c["num_shared_experts"] * c["moe_intermediate_size"])
            if latent := c.get("routed_expert_hidden_size"):
                moe |= {"routed_expert_down_proj": (latent, width), "routed_expert_up_proj": (width, latent)}
                moe |= {"routed_expert_norm": (latent,)} if c.get("latent_moe_use_norm") else {}
            own |= {f"block_sparse_moe.{name}": shape for name, shape in moe.items()}
        else:
            own |= feed_forward("mlp", c["intermediate_size"])
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    prefix = "language_model." * _is_k3(c)
    return {prefix + name + ".weight" * (not name.endswith(("bias", "A_log"))): shape for name, shape in shapes.items()}


def _floats(random: np.random.Generator, name: str, shape: Shape) -> np.ndarray:
    """Sized so that activations stay near 1."""
    uniform = (random.random(shape, np.float32) - 0.5) * 12**0.5
    if "norm" in name:
        return 1 + uniform / 8
    if name.endswith("e_score_correction_bias"):
        return uniform / 50
    if name.endswith(("dt_bias", "A_log")):
        return uniform / 2 - 2 * name.endswith("dt_bias")
    return uniform if "embed_tokens" in name else uniform / shape[-1] ** 0.5


def _bytes(random: np.random.Generator, count: int) -> np.ndarray:
    return random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]


def _scales(random: np.random.Generator, count: int, size: float) -> np.ndarray:
    return (size * random.uniform(0.7, 1.3, count)).astype(np.float16)


def _write_tokenizer(folder: Path, c: Config, name: str) -> dict[int, str]:
    """Bytes, then pairs and triples of letters. Gives the special tokens."""
    letters = b" etaoinshrdlucmfwypvbgkqjxz"
    longer = (bytes(t) for n in (2, 3, 4) for t in itertools.product(letters, *[letters[1:]] * (n - 1)))
    tokens = list(itertools.islice(itertools.chain((bytes([b]) for b in range(256)), longer), c["vocab_size"] - 256))
    (folder / name).write_text("".join(f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens)))
    return {len(tokens) + i: text for i, text in (K3_SPECIALS if _is_k3(c) else LINEAR_SPECIALS).items()}


def _outer(c: Config) -> Config:
    return {
        "model_type": "kimi_k31" if "dsa_config" in c else "kimi_k3",
        "architectures": ["KimiK3ForConditionalGeneration"],
        "eos_token_id": c["eos_token_id"],
    }


def safetensors_header(tensors: dict[str, tuple[str, Shape]], pad_to: int = 8) -> tuple[bytes, int]:
    """The start of a file with these (dtype, shape)s in this order, and the size of the whole file."""
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"F32": 4, "BF16": 2, "U8": 1}[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8 + pad_to % 8)
    return struct.pack("<Q", len(text)) + text, 8 + len(text) + end


def write_release(folder: Path, c: Config, seed: int = 0, mxfp4: bool = True, pad_to: int = 8) -> Path:
    """A shard for each layer, and one for the rest. A `pad_to` below 8 leaves the data misaligned."""
    random, prefix = np.random.default_rng(seed), "language_model." * _is_k3(c)
    folder.mkdir(parents=True)
    tensors = {
        name: ("F32" if name.endswith(("_bias", "A_log")) else "BF16", shape) for name, shape in trunk_shapes(c).items()
    }
    for layer, expert, (matrix, (rows, cols)) in itertools.product(
        moe_layers(c), range(c["num_experts"]), expert_shapes(c).items()
    ):
        name = f"{prefix}model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight"
        packed = {f"{name}_packed": ("U8", (rows, cols // 2)), f"{name}_scale": ("U8", (rows, cols // 32))}
        tensors |= packed if mxfp4 else {name: ("BF16", (rows, cols))}

    def data(name: str, dtype: str, shape: Shape) -> np.ndarray:
        if name.endswith("_scale"):
            return _bytes(random, math.prod(shape)) % 2 + np.uint8(125 - round(math.log2(32 * shape[1]) / 2))
        if name.endswith("_packed"):
            return _bytes(random, math.prod(shape))
        values = _floats(random, name, shape)
        return values if dtype == "F32" else np.ascontiguousarray(values.view(np.uint16)[..., 1::2])

    count = c["num_hidden_layers"] + 1
    numbers = {
        name: int(name.split("layers.")[1].split(".")[0]) + 1 if "layers." in name else count for name in tensors
    }
    index = {name: f"model-{number:05}-of-{count:06}.safetensors" for name, number in numbers.items()}
    for shard in sorted(set(index.values())):
        names = sorted((name for name in tensors if index[name] == shard), key=lambda n: (tensors[n][0] == "U8", n))
        with (folder / shard).open("wb") as file:
            file.write(safetensors_header({name: tensors[name] for name in names}, pad_to)[0])
            file.writelines(data(name, *tensors[name]).data for name in names)
    specials = {str(i): {"content": text} for i, text in _write_tokenizer(folder, c, "tiktoken.model").items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": specials}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(_outer(c) | {"text_config": c} if _is_k3(c) else c))
    return folder


def _trunk_entries(random: np.random.Generator, c: Config, bits: int) -> Iterator[tuple[Config, list[np.ndarray]]]:
    for name, shape in sorted(trunk_shapes(c).items()):
        if len(shape) != 2 or math.prod(shape) < 8192:
            yield {"name": name, "fmt": 0, "shape": shape}, [_floats(random, name, shape)]
            continue
        own = 8 if name.endswith(("embed_tokens.weight", "lm_head.weight")) else bits
        rows, groups = shape[0], -(-shape[1] // 128)
        codes = _bytes(random, rows * (16 * own * groups + (own == 3)))
        if own == 4:  # the lowest code becomes zero, so that the weights have no mean
            codes = np.array([(b & 15 or 8) | (b & 240 or 128) for b in range(256)], np.uint8)[codes]
        size = 12**0.5 / 2**own / (1 if "embed_tokens" in name else shape[1] ** 0.5)
        entry = {"name": name, "fmt": {8: 2, 4: 3, 3: 7}[own], "shape": shape, "group": 128}
        yield entry, [codes, _scales(random, rows * groups, size)]


def _record(random: np.random.Generator, c: Config, quant: Config, layer: int, expert: int, base: int) -> bytes:
    shapes, width = expert_shapes(c).values(), quant["stages"] * quant["index_bits"] // 8
    indices = [_bytes(random, -(-rows // 64) * 64 * (cols // 8) * width) for rows, cols in shapes]
    if quant["entries"] < 1 << quant["index_bits"]:
        indices = [part % quant["entries"] for part in indices]
    body = b"".join(part.data for part in [*indices, *(_scales(random, rows, cols**-0.5) for rows, cols in shapes)])
    blocks, offsets = -(-(48 + len(body)) // 4096), itertools.accumulate(map(len, indices), initial=48)
    code = 8 if quant["index_bits"] == 6 else 4
    header = struct.pack(
        "<4sHHBBHHHI4II8x", b"WEXP", layer, expert, code, 0, base, 0, 0, blocks, *offsets, zlib.crc32(body)
    )
    return (header + body).ljust(4096 * blocks, b"\0")


def write_container(
    folder: Path,
    c: Config,
    seed: int = 0,
    trunk_bits: int = 4,
    stages: int = 3,
    entries: int = 256,
    index_bits: int = 8,
) -> Path:
    """The codebooks of the last layer come first, as they can after a resumed conversion."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    trunk, layers = [], {}
    with (folder / "trunk.bin").open("wb") as file:
        for entry, parts in _trunk_entries(random, c, trunk_bits):
            entry |= {"off": file.tell(), "bytes": sum(part.nbytes for part in parts)}
            trunk.append(entry | ({"scale_off": file.tell() + parts[0].nbytes} if entry["fmt"] else {}))
            file.writelines(part.data for part in parts)
    quant: Config = {
        "fmt": "VQ4P" if index_bits == 6 else "VQ2R" if stages == 2 else "VQ3R",
        "stages": stages,
        "vec_dim": 8,
    }
    quant |= {
        "entries": entries,
        "index_block": 64,
        "index_bits": index_bits,
        "bits_per_weight": stages * index_bits / 8,
    }
    with (folder / "codebooks.bin").open("wb") as file:
        for book in range(3 * stages * len(moe_layers(c))):
            vectors = random.standard_normal((entries, 8)) / 2 ** (book % stages)
            file.write(struct.pack("<4sHBBII", b"WCBK", book, 4, 8, entries, 0))
            file.write((vectors - vectors.mean(axis=0)).astype(np.float16).data)
    for i, layer in enumerate(reversed(moe_layers(c))):
        name, base = f"experts-L{layer}.bin", 3 * stages * i
        with (folder / name).open("wb") as file:
            file.writelines(_record(random, c, quant, layer, expert, base) for expert in range(c["num_experts"]))
            layers[str(layer)] = {
                "file": name,
                "experts": c["num_experts"],
                "bytes": file.tell(),
                "codebook_base": base,
            }
    specials = [{"id": i, "text": text} for i, text in _write_tokenizer(folder, c, "tokenizer.model").items()]
    (folder / "specials.json").write_text(json.dumps(specials))
    manifest = {
        "format_version": 0,
        "arch": "kimi-k3" if _is_k3(c) else "kimi-linear",
        "tensor_prefix": "language_model." * _is_k3(c),
        "config": c | {"_outer": _outer(c)} if _is_k3(c) else c,
        "expert_quant": quant,
        "layers": dict(reversed(layers.items())),
        "trunk": trunk,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))
    return folder
