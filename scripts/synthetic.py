"""Writes Kimi checkpoints with random weights, in the release's layout or as containers (WASTE's model format).

The tests use tiny checkpoints, and the benchmarks use one with K3's real layer sizes. Nothing here uses mlx_kimi, so
this is an independent implementation of both formats, against which mlx_kimi's readers are tested.
"""

import base64
import itertools
import json
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from synthetic_shapes import Config, Shape, expert_shapes, is_k3, moe_layers, tensor_prefix, text_config, trunk_shapes

__all__ = [
    "Config",
    "expert_shapes",
    "moe_layers",
    "safetensors_header",
    "text_config",
    "trunk_shapes",
    "write_container",
    "write_release",
]

# The names of each model's special tokens, keyed by their offset from the first special token.
K3_SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>"}
K3_SPECIALS |= {i: f"<|media_{name}|>" for i, name in enumerate(["begin", "content", "end", "pad"], 18)}
LINEAR_SPECIALS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>"}
LINEAR_SPECIALS |= {10: "<|im_system|>", 17: "<|im_middle|>"}
_TOOL_MARKERS = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]
LINEAR_SPECIALS |= {i: f"<|tool_{name}|>" for i, name in enumerate(_TOOL_MARKERS, 11)}

_DTYPE_BYTES = {"F32": 4, "BF16": 2, "U8": 1, "U32": 4}
_TRUNK_FORMAT_CODES = {8: 2, 4: 3, 3: 7}  # a container's "fmt" for a trunk matrix, by bits per weight; 0 is float32
_TRUNK_GROUP = 128  # how many weights of a container's trunk matrix share one scale
_RECORD_HEADER_BYTES = 48
_RECORD_BLOCK_BYTES = 4096  # An expert's record is padded to a multiple of this size.


def _random_floats(random: np.random.Generator, name: str, shape: Shape) -> np.ndarray:
    """Returns float32 values for the tensor `name`, scaled so that activations stay near 1."""
    uniform = (random.random(shape, np.float32) - 0.5) * 12**0.5  # mean 0, variance 1
    if "norm" in name:
        return 1 + uniform / 8
    if name.endswith("e_score_correction_bias"):
        return uniform / 50
    if name.endswith("dt_bias"):
        return uniform / 2 - 2
    if name.endswith("A_log"):
        return uniform / 2
    return uniform if "embed_tokens" in name else uniform / shape[-1] ** 0.5


def _random_bytes(random: np.random.Generator, count: int) -> np.ndarray:
    return random.bit_generator.random_raw(math.ceil(count / 8)).view(np.uint8)[:count]


def _random_scales(random: np.random.Generator, count: int, mean: float) -> np.ndarray:
    return (mean * random.uniform(0.7, 1.3, count)).astype(np.float16)


def _ordinary_tokens() -> Iterator[bytes]:
    """Yields every single byte, then runs of two, three and four letters, of which the first may be a space."""
    letters = b"etaoinshrdlucmfwypvbgkqjxz"
    for byte in range(256):
        yield bytes([byte])
    for length in (2, 3, 4):
        yield from map(bytes, itertools.product(b" " + letters, *[letters] * (length - 1)))


def _write_vocabulary(path: Path, config: Config) -> dict[int, str]:
    """Writes a tiktoken vocabulary file, and returns the names of the special tokens that follow it, by id."""
    tokens = list(itertools.islice(_ordinary_tokens(), config["vocab_size"] - 256))
    path.write_text("".join(f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens)))
    specials = K3_SPECIALS if is_k3(config) else LINEAR_SPECIALS
    return {len(tokens) + offset: text for offset, text in specials.items()}


def _outer_config(config: Config) -> Config:
    """Returns the top-level keys of K3's config.json, which wraps the text config."""
    return {
        "model_type": "kimi_k31" if "dsa_config" in config else "kimi_k3",
        "architectures": ["KimiK3ForConditionalGeneration"],
        "eos_token_id": config["eos_token_id"],
    }


def safetensors_header(tensors: dict[str, tuple[str, Shape]], pad_to: int = 8) -> tuple[bytes, int]:
    """Returns the header of a safetensors file, and the size of the whole file.

    `tensors` gives each name's dtype and shape, in the order in which their data will follow.
    """
    entries = {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start = end
        end += math.prod(shape) * _DTYPE_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8 + pad_to % 8)
    return struct.pack("<Q", len(text)) + text, 8 + len(text) + end


def _release_tensors(config: Config, mxfp4: bool) -> dict[str, tuple[str, Shape]]:
    """Returns the safetensors dtype and the shape of every tensor in a release, by name."""
    tensors = {}
    for name, shape in trunk_shapes(config).items():
        tensors[name] = ("F32" if name.endswith(("_bias", "A_log")) else "BF16", shape)
    for layer, expert in itertools.product(moe_layers(config), range(config["num_experts"])):
        for matrix, (rows, cols) in expert_shapes(config).items():
            name = f"{tensor_prefix(config)}model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight"
            if mxfp4:
                tensors[f"{name}_packed"] = ("U8", (rows, cols // 2))
                tensors[f"{name}_scale"] = ("U8", (rows, cols // 32))
            else:
                tensors[name] = ("BF16", (rows, cols))
    return tensors


def _release_data(random: np.random.Generator, name: str, dtype: str, shape: Shape) -> np.ndarray:
    """Returns the random contents of one tensor of a release, as they are stored."""
    if name.endswith("_scale"):
        return _random_bytes(random, math.prod(shape)) % 2 + np.uint8(125 - round(math.log2(32 * shape[1]) / 2))
    if name.endswith("_packed"):
        return _random_bytes(random, math.prod(shape))
    values = _random_floats(random, name, shape)
    if dtype == "F32":
        return values
    return np.ascontiguousarray(values.view(np.uint16)[..., 1::2])  # A bfloat16 is the upper half of a float32.


def _shard_name(tensor_name: str, shard_count: int) -> str:
    """Returns the file that holds a tensor: each layer has a shard, and the last shard has all other tensors."""
    layer = re.search(r"layers\.(\d+)\.", tensor_name)
    number = int(layer[1]) + 1 if layer else shard_count
    return f"model-{number:05}-of-{shard_count:06}.safetensors"


def write_release(folder: Path, config: Config, seed: int = 0, mxfp4: bool = True, pad_to: int = 8) -> Path:
    """Creates `folder`, writes a sharded safetensors checkpoint in the layout of Moonshot's release, and returns it.

    A `pad_to` below 8 leaves the tensors' data misaligned in each shard.
    """
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    tensors = _release_tensors(config, mxfp4)
    index = {name: _shard_name(name, config["num_hidden_layers"] + 1) for name in tensors}
    for shard in sorted(set(index.values())):
        names = [name for name in tensors if index[name] == shard]
        names.sort(key=lambda name: (tensors[name][0] == "U8", name))
        with (folder / shard).open("wb") as file:
            file.write(safetensors_header({name: tensors[name] for name in names}, pad_to)[0])
            file.writelines(_release_data(random, name, *tensors[name]).data for name in names)
    specials = _write_vocabulary(folder / "tiktoken.model", config)
    added_tokens = {str(token): {"content": text} for token, text in specials.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added_tokens}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    whole_config = _outer_config(config) | {"text_config": config} if is_k3(config) else config
    (folder / "config.json").write_text(json.dumps(whole_config))
    return folder


def _trunk_tensor(random: np.random.Generator, name: str, shape: Shape, bits: int) -> tuple[Config, list[np.ndarray]]:
    """Returns the manifest entry and the stored arrays of one trunk tensor. Only large matrices are quantized."""
    if len(shape) != 2 or math.prod(shape) < 8192:
        return {"name": name, "fmt": 0, "shape": shape}, [_random_floats(random, name, shape)]
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        bits = 8
    rows, cols = shape
    groups = math.ceil(cols / _TRUNK_GROUP)
    row_bytes = groups * _TRUNK_GROUP * bits // 8
    if bits == 3:  # A row of 3-bit codes ends with one spare byte.
        row_bytes += 1
    codes = _random_bytes(random, rows * row_bytes)
    if bits == 4:  # Replace the lowest code with the code for zero, so that the weights' mean is zero.
        codes = np.array([(byte & 0x0F or 0x08) | (byte & 0xF0 or 0x80) for byte in range(256)], np.uint8)[codes]
    mean_scale = 12**0.5 / 2**bits / (1 if "embed_tokens" in name else cols**0.5)
    entry = {"name": name, "fmt": _TRUNK_FORMAT_CODES[bits], "shape": shape, "group": _TRUNK_GROUP}
    return entry, [codes, _random_scales(random, rows * groups, mean_scale)]


def _write_trunk(path: Path, random: np.random.Generator, config: Config, bits: int) -> list[Config]:
    """Writes a container's trunk.bin, and returns the manifest's entries for its tensors."""
    entries = []
    with path.open("wb") as file:
        for name, shape in sorted(trunk_shapes(config).items()):
            entry, parts = _trunk_tensor(random, name, shape, bits)
            entry |= {"off": file.tell(), "bytes": sum(part.nbytes for part in parts)}
            if entry["fmt"]:
                entry["scale_off"] = file.tell() + parts[0].nbytes
            entries.append(entry)
            file.writelines(part.data for part in parts)
    return entries


def _expert_quantization(stages: int, entries: int, index_bits: int) -> Config:
    """Returns the manifest's description of the experts' vector quantization."""
    if index_bits == 6:
        name = "VQ4P"
    elif stages == 2:
        name = "VQ2R"
    else:
        name = "VQ3R"
    return {
        "fmt": name,
        "stages": stages,
        "vec_dim": 8,
        "entries": entries,
        "index_block": 64,
        "index_bits": index_bits,
        "bits_per_weight": stages * index_bits / 8,
    }


def _write_codebooks(path: Path, random: np.random.Generator, layers: int, stages: int, entries: int) -> None:
    """Writes a codebook for each layer, expert matrix and stage. Each stage's vectors are half as large as the last."""
    with path.open("wb") as file:
        for book in range(3 * stages * layers):
            vectors = random.standard_normal((entries, 8)) / 2 ** (book % stages)
            file.write(struct.pack("<4sHBBII", b"WCBK", book, 4, 8, entries, 0))
            file.write((vectors - vectors.mean(axis=0)).astype(np.float16).data)


def _expert_record(
    random: np.random.Generator, config: Config, quant: Config, layer: int, expert: int, codebook_base: int
) -> bytes:
    """Returns one expert as a container stores it: a header, the three matrices' indices, then their row scales."""
    shapes = expert_shapes(config).values()
    vector_bytes = quant["stages"] * quant["index_bits"] // 8
    indices = [_random_bytes(random, math.ceil(rows / 64) * 64 * (cols // 8) * vector_bytes) for rows, cols in shapes]
    if quant["entries"] < 1 << quant["index_bits"]:
        indices = [part % quant["entries"] for part in indices]
    scales = [_random_scales(random, rows, cols**-0.5) for rows, cols in shapes]
    body = b"".join(part.data for part in indices + scales)
    blocks = math.ceil((_RECORD_HEADER_BYTES + len(body)) / _RECORD_BLOCK_BYTES)
    offsets = itertools.accumulate(map(len, indices), initial=_RECORD_HEADER_BYTES)
    format_code = 8 if quant["index_bits"] == 6 else 4
    fields = (layer, expert, format_code, 0, codebook_base, 0, 0, blocks, *offsets, zlib.crc32(body))
    header = struct.pack("<4sHHBBHHHI4II8x", b"WEXP", *fields)
    return (header + body).ljust(_RECORD_BLOCK_BYTES * blocks, b"\0")


def write_container(
    folder: Path,
    config: Config,
    seed: int = 0,
    trunk_bits: int = 4,
    stages: int = 3,
    entries: int = 256,
    index_bits: int = 8,
) -> Path:
    """Creates `folder`, writes a WASTE container with vector-quantized experts, and returns the folder.

    The last layer's codebooks come first, as they can after a resumed conversion.
    """
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    trunk = _write_trunk(folder / "trunk.bin", random, config, trunk_bits)
    quant = _expert_quantization(stages, entries, index_bits)
    _write_codebooks(folder / "codebooks.bin", random, len(moe_layers(config)), stages, entries)
    layers = {}
    for i, layer in enumerate(reversed(moe_layers(config))):
        name = f"experts-L{layer}.bin"
        codebook_base = 3 * stages * i
        with (folder / name).open("wb") as file:
            for expert in range(config["num_experts"]):
                file.write(_expert_record(random, config, quant, layer, expert, codebook_base))
            layers[str(layer)] = {
                "file": name,
                "experts": config["num_experts"],
                "bytes": file.tell(),
                "codebook_base": codebook_base,
            }
    specials = _write_vocabulary(folder / "tokenizer.model", config)
    (folder / "specials.json").write_text(json.dumps([{"id": token, "text": text} for token, text in specials.items()]))
    manifest = {
        "format_version": 0,
        "arch": "kimi-k3" if is_k3(config) else "kimi-linear",
        "tensor_prefix": tensor_prefix(config),
        "config": config | {"_outer": _outer_config(config)} if is_k3(config) else config,
        "expert_quant": quant,
        "layers": dict(reversed(layers.items())),
        "trunk": trunk,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))
    return folder
