"""Tiny GGUF builds that several test files use."""

import os

import synthetic
import synthetic_gguf
from support import SMALL

from mlx_kimi.utils.units import ceil_div

SIZES = {"num_experts": 3, "num_experts_per_token": 2, "moe_intermediate_size": 256, "routed_expert_hidden_size": 256}
TINY = synthetic.text_config("KMK", {"num_heads": 1, "head_dim": 32}, **SMALL | SIZES | {"attn_res_block_size": 12})
MODELS = {
    "deepseek4": synthetic_gguf.deepseek4,
    "glm": lambda: synthetic_gguf.glm((True, False, True, False)),
    "glm-5": synthetic_gguf.glm,
}


def cut(path, size):
    """Replaces a file by raw parts of `size` bytes, and returns their paths.

    Only the first 4 MiB of each part are copied, so the parts of a huge sparse file stay sparse.
    """
    total = path.stat().st_size
    count = ceil_div(total, size)
    parts = [path.with_name(f"{path.name}.part-{i + 1:02}-of-{count:02}") for i in range(count)]
    with path.open("rb") as whole:
        for i, part in enumerate(parts):
            whole.seek(i * size)
            part.write_bytes(whole.read(min(size, 2**22)))
            os.truncate(part, min(size, total - i * size))
    path.unlink()
    return parts
