"""The cost of the Metal kernels, in GPU cycles for each weight, from which a Mac's speed is forecast.

A cycle is one cycle of one SIMD lane. The figures are counted from the kernels' instructions, and not timed on a Mac.
`scripts/gpu_counts.py --save` counts them and writes gpu_cycles.json.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_kimi.quants import GGML, VQ, Encoding

FORMAT_VERSION = 1
PATH = Path(__file__).with_name("gpu_cycles.json")
# The assumed cost of a random look-up in threadgroup memory, where lanes collide. Instruction counts cannot show it.
LOOKUP_CYCLES = 20
_LOOKUPS = "threadgroup_loads_per_weight"


def key(encoding: Encoding) -> str:
    """Returns the name under which the counts of an encoding's one-token kernel are stored.

    VQ3R has two designs of that kernel. This name is the table design's, and the other's has "_codebook" appended.
    """
    return "gguf_mxfp4" if encoding == GGML["MXFP4"] else encoding.name


@functools.cache
def stored() -> dict[str, Any]:
    """Returns the contents of gpu_cycles.json."""
    return json.loads(PATH.read_text("utf-8"))


def decode_cycles(encoding: Encoding) -> float:
    """Returns the cycles for each weight to multiply one token by a matrix, in the encoding's fastest kernel."""
    kernels = stored()["kernels"]
    scale = 1.0
    if isinstance(encoding, VQ) and key(encoding) not in kernels:  # Its cost is in proportion to its stages.
        scale = encoding.stages / 2
        encoding = VQ(2)
    designs = [kernels[name] for name in (key(encoding), f"{key(encoding)}_codebook") if name in kernels]
    return scale * min(max(design["cycles_per_weight"], LOOKUP_CYCLES * design[_LOOKUPS]) for design in designs)


def prefill_cycles(encoding: Encoding) -> float:
    """Returns the cycles for each weight and token, in a full tile of 64 tokens. Without dequantizing it would be 1."""
    kernels = stored()["kernels"]
    return kernels.get(f"{key(encoding)}_64_tokens", kernels["vq4p_64_tokens"])["cycles_per_weight"] / 64


def save(counts: Mapping[str, Mapping[str, Any]], sources_digest: str) -> None:
    """Writes gpu_cycles.json, with one kernel a line. `sources_digest` identifies the sources that were counted."""
    kernels = {
        name: {figure: row[figure] for figure in ("cycles_per_weight", _LOOKUPS)} for name, row in counts.items()
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in kernels.items())
    head = json.dumps({"format_version": FORMAT_VERSION, "sources_digest": sources_digest})
    PATH.write_text(f'{head[:-1]}, "kernels": {{\n{lines}\n}}}}\n', "utf-8")
