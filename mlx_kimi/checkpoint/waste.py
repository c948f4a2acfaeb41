"""Reads containers: the model format of the WASTE inference engine, and mlx_kimi's extension of that format.

A container is a folder with a manifest, one file for the trunk (the non-expert weights), one for the codebooks, and one
file of experts per layer.
"""

import struct
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import files
from mlx_kimi.checkpoint.ranges import Bank, Checkpoint, Checksum, Extent, Tensor
from mlx_kimi.checkpoint.waste_bank import WasteBank
from mlx_kimi.configs.kimi import KimiConfig, is_kimi
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.quants import VQ, Dense, Encoding, ExpertLayout, Mxfp4, Symmetric, mxfp4, symmetric, vq

MANIFEST, TRUNK, CODEBOOKS = "manifest.json", "trunk.bin", "codebooks.bin"
# The encoding that each `fmt` number in a manifest's trunk entries stands for.
TRUNK_FORMATS: dict[int, Encoding] = {0: Dense(mx.float32), 2: Symmetric(8), 3: Symmetric(4), 7: Symmetric(3)}
# The format version of a container with an architecture or encoding that WASTE lacks. WASTE's engine refuses it.
EXTENDED_VERSION = "mlx_kimi.1"
EXTENDED_TRUNK_FORMATS = TRUNK_FORMATS | {
    129: Dense(mx.bfloat16),
    130: Dense(mx.float16),
    133: Symmetric(5),
    134: Symmetric(6),
}
MIN_QUANTIZED_WEIGHTS = 65536  # A tensor with fewer weights than this is stored as float32.
CODEBOOK_HEADER = struct.Struct("<4sHBBII")  # magic, id, format, vec_dim, entries, 0


def read(folder: Path, on_fault: files.OnFault = files.fail) -> Checkpoint:
    """Opens the container in `folder`. If `on_fault` returns, the layer or the tensors at fault are left out."""
    path = folder / MANIFEST
    manifest = files.read_json(path)
    version = manifest.get("format_version")
    extended = version == EXTENDED_VERSION
    if not extended and (type(version) is not int or version != 0):
        raise UnsupportedError(
            f"{path} has format_version {version!r}. mlx_kimi reads 0 and {EXTENDED_VERSION!r} only."
        )
    with files.parsing(path):
        config = release_config(manifest)
        if not extended and not is_kimi(config):
            raise UnsupportedError(
                f"{path} describes a {config.get('model_type')!r} model. "
                "Of WASTE's containers, mlx_kimi runs those of Kimi K3 and Kimi-Linear only."
            )
        with Checkpoint(folder, config, {}, {}, {}, config_file=MANIFEST).naming_config_in_errors():
            model = None if extended else KimiConfig.from_dict(config)
        expert_quant = manifest["expert_quant"]
        encoding = Mxfp4() if extended and expert_quant["fmt"] == "MXFP4" else _expert_encoding(expert_quant, path)

        def layout(entry: dict[str, Any]) -> ExpertLayout:
            if model:
                inner, width = model.moe_intermediate_size, model.expert_width
            else:
                inner, width = map(_non_negative, entry["shape"])
            unit = vq.VECTOR if isinstance(encoding, VQ) else mxfp4.GROUP
            if width % unit or inner % unit:
                raise ValueError(f"its experts' sizes are not multiples of {unit}")
            return ExpertLayout.uniform(width, inner, encoding)

        formats = EXTENDED_TRUNK_FORMATS if extended else TRUNK_FORMATS
        tensors = {entry["name"]: _tensor(entry, formats, folder) for entry in manifest["trunk"]}
        if len(tensors) < len(manifest["trunk"]):
            raise ValueError("it lists a tensor twice")
        ends = {name: max(at + size for _, at, size in tensor.extents) for name, tensor in tensors.items()}
        size = 0
        with files.reporting(on_fault):
            if (size := files.size_of(folder / TRUNK)) < max(ends.values(), default=0):
                raise files.too_short(folder / TRUNK, size, max(ends.values()))
        tensors = {name: tensor for name, tensor in tensors.items() if ends[name] <= size}
        extents = [extent for tensor in tensors.values() for extent in tensor.extents]
        files.require_no_overlap([start for _, start, _ in extents], [start + size for _, start, size in extents])
        banks = {}
        for layer, entry in manifest["layers"].items():
            with files.reporting(on_fault):
                banks[int(layer)] = _bank(int(layer), entry, layout(entry), path)
        shapes = {name: tuple(map(_non_negative, shape)) for name, shape in manifest.get("expert_shapes", {}).items()}
        if any(
            shape[0] not in {entry["experts"] for entry in manifest["layers"].values()} for shape in shapes.values()
        ):
            raise ValueError("its expert_shapes are not those of its layers")
        trunk, vision = Checkpoint.divide(tensors)
        return Checkpoint(
            folder, config, trunk, vision, banks, has_checksums=True, config_file=MANIFEST, expert_shapes=shapes
        )


def release_config(manifest: dict[str, Any]) -> dict[str, Any]:
    """Rebuilds the model's original config.json from a container's manifest.

    A manifest stores K3's config inside out: the text model's keys at the top level, and the rest under `_outer`.
    """
    stored = manifest["config"]
    text = {key: value for key, value in stored.items() if key != "_outer"}
    config = {**stored["_outer"], "text_config": text} if stored.get("_outer") else text
    return config | {key: value for key, value in manifest.items() if key == "chat_defaults"}


def _expert_encoding(quant: dict[str, Any], manifest: Path) -> VQ:
    """Returns the VQ encoding that a manifest's `expert_quant` describes.

    Its numeric fields decide, because WASTE's converter gives the same `fmt` label to several encodings.
    """
    encoding = VQ(quant.get("stages", 3), quant.get("entries", 256), quant.get("index_bits", 8))
    bytewise = encoding.index_bits == 8 and encoding.stages in range(1, 7) and encoding.entries in range(1, 257)
    blocking = quant.get("vec_dim", vq.VECTOR), quant.get("index_block", vq.BLOCK)
    labelled = str(quant.get("fmt", "VQ")).upper().startswith("VQ")
    if not (labelled and blocking == (vq.VECTOR, vq.BLOCK) and (bytewise or encoding == VQ(4, 64, 6))):
        raise UnsupportedError(
            f"{manifest} has an unknown expert encoding: expert_quant is {quant}. "
            "mlx_kimi reads VQ3R, VQ2R, VQ4P and other byte-indexed VQ of up to 6 stages."
        )
    return encoding


def _non_negative(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no size or offset")
    return value


def _tensor(entry: dict[str, Any], formats: dict[int, Encoding], folder: Path) -> Tensor:
    """Validates one of the manifest's trunk entries, and returns its tensor."""
    encoding = formats.get(entry["fmt"])
    if encoding is None or (isinstance(encoding, Symmetric) and entry.get("group") != symmetric.GROUP):
        raise UnsupportedError(
            f"{folder / MANIFEST} stores {entry['name']} in an unknown encoding (fmt {entry['fmt']}, "
            f"group {entry.get('group')}). mlx_kimi reads F32, Q8G, Q4G and Q3G in groups of 128."
        )
    shaped = Tensor(tuple(map(_non_negative, entry["shape"])), encoding, ())
    parts = zip(encoding.parts(shaped.rows, shaped.cols), ("off", "scale_off"), strict=False)
    extents = tuple(Extent(folder / TRUNK, _non_negative(entry[key]), part.nbytes) for part, key in parts)
    if sum(extent.size for extent in extents) != entry["bytes"]:
        raise ValueError(f"the shape {entry['shape']} of {entry['name']} does not match its bytes")
    return Tensor(shaped.shape, encoding, extents, checksum=checksum_of(entry, extents))


def checksum_of(entry: dict[str, Any], extents: Sequence[Extent], way_out: str = files.REDOWNLOAD) -> Checksum | None:
    """Returns a trunk entry's checksum, which only mlx_kimi's converter writes. It covers the extents in order."""
    if "crc32" not in entry:
        return None
    if any(first.offset + first.size != second.offset for first, second in pairwise(extents)):
        raise ValueError(f"the scales of {entry['name']} do not follow its codes")
    whole = extents[0]._replace(size=sum(extent.size for extent in extents))
    return Checksum(entry["name"], whole, entry["crc32"], way_out)


def _bank(layer: int, entry: dict[str, Any], layout: ExpertLayout, manifest: Path) -> Bank:
    """Validates one of the manifest's layer entries, and returns that layer's bank with its codebooks loaded."""
    path = files.inside(manifest.parent, entry["file"], manifest)
    count = _non_negative(entry["experts"])
    total = _non_negative(entry["bytes"])
    base = _non_negative(entry["codebook_base"])
    if (size := files.size_of(path)) < total:
        raise files.too_short(path, size, total)
    codebooks = _codebooks(manifest.parent / CODEBOOKS, base, layout.down) if isinstance(layout.down, VQ) else ()
    bank = WasteBank(layer, count, layout, path, total // count, base, codebooks=tuple(codebooks))
    if total % count or bank.stride % 4096 or bank.stride < bank.offsets[-1]:
        raise ValueError(f"{total} bytes in {path.name} cannot be {count} experts of the config's shape")
    if isinstance(layout.down, VQ) and "codebooks_crc32" in entry:
        extent = _codebooks_extent(manifest.parent / CODEBOOKS, base, layout.down)
        bank.codebooks_checksum = Checksum(
            f"a codebook of layer {layer}", extent, entry["codebooks_crc32"], files.REDOWNLOAD
        )
    return bank


def _codebooks_extent(path: Path, base: int, encoding: VQ) -> Extent:
    size = CODEBOOK_HEADER.size + 2 * encoding.entries * vq.VECTOR
    return Extent(path, base * size, 3 * encoding.stages * size)


def _codebooks(path: Path, base: int, encoding: VQ) -> np.ndarray:
    """Reads one layer's codebooks, which start at number `base`, as [matrix (gate, up, down), stage, entry, 8].

    Only these are validated, because codebooks in the file that no layer uses may hold junk.
    """
    files.size_of(path)  # Raises a clear error if the file is missing or is a Git LFS pointer.
    records = files.read(_codebooks_extent(path, base, encoding)).reshape(3 * encoding.stages, -1)
    for index, record in enumerate(records, base):
        magic, stored_index, _, vector, entries, _ = CODEBOOK_HEADER.unpack_from(record.data)
        if (magic, stored_index, vector, entries) != (b"WCBK", index % 65536, vq.VECTOR, encoding.entries):
            raise CheckpointError(f"{path}: codebook {index} has a wrong header. {files.REDOWNLOAD}")
    codebooks = np.zeros((3, *encoding.codebook.shape), np.float16)
    vectors = records[:, CODEBOOK_HEADER.size :].copy().view(np.float16)
    codebooks[:, :, : encoding.entries] = vectors.reshape(3, encoding.stages, encoding.entries, vq.VECTOR)
    if not codebooks.any():
        raise CheckpointError(f"{path} is unfinished: codebook {base} is all zeros. {files.REDOWNLOAD}")
    return codebooks
