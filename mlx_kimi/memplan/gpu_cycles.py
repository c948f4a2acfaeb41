"""What the Metal kernels cost, in cycles of one lane for each weight. `scripts/gpu_counts.py --save` counts them."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_kimi.quants import GGML, VQ, Encoding

FORMAT_VERSION = 1
PATH = Path(__file__).with_name("gpu_cycles.json")
# Assumed for a random look-up in threadgroup memory, where lanes collide. A count of instructions cannot show that.
LOOKUP_CYCLES = 20
_LOOKUPS = "threadgroup_loads_per_weight"


def key(encoding: Encoding) -> str:
    """Of an encoding's kernel for one token. VQ3R's is the table design."""
    return "gguf_mxfp4" if encoding == GGML["MXFP4"] else encoding.name


@functools.cache
def stored() -> dict[str, Any]:
    return json.loads(PATH.read_text("utf-8"))


def decode_cycles(encoding: Encoding) -> float:
    """For one token, in the faster of the encoding's designs."""
    kernels, stages = stored()["kernels"], 1.0
    if isinstance(encoding, VQ) and key(encoding) not in kernels:  # the cost grows with the stages
        encoding, stages = VQ(2), encoding.stages / 2
    designs = [kernels[name] for name in (key(encoding), f"{key(encoding)}_codebook") if name in kernels]
    return stages * min(max(design["cycles_per_weight"], LOOKUP_CYCLES * design[_LOOKUPS]) for design in designs)


def prefill_cycles(encoding: Encoding) -> float:
    """For each token of a full tile. Without decoding it would be 1."""
    kernels = stored()["kernels"]
    return kernels.get(f"{key(encoding)}_64_tokens", kernels["vq4p_64_tokens"])["cycles_per_weight"] / 64


def save(counts: Mapping[str, Mapping[str, Any]], sources_digest: str) -> None:
    kernels = {
        name: {figure: row[figure] for figure in ("cycles_per_weight", _LOOKUPS)} for name, row in counts.items()
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in kernels.items())
    head = json.dumps({"format_version": FORMAT_VERSION, "sources_digest": sources_digest})
    PATH.write_text(f'{head[:-1]}, "kernels": {{\n{lines}\n}}}}\n', "utf-8")
