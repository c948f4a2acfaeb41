"""Writes the benchmarks' "slice" in three formats: a model with four layers of K3's real size, and random weights.

    python scripts/make_slice.py FOLDER

FOLDER/slice.waste (6.3 GB) is in the WASTE engine's format, with VQ3R experts and the other weights in 4 bits.
FOLDER/slice (12.5 GB) is in the release's layout, with MXFP4 experts and the other weights in bfloat16.
FOLDER/slice.gguf (10 GB) is in the layout of antirez's GGUF build, with 2-bit experts.
"""

from collections.abc import Callable
from pathlib import Path

import click
import synthetic
import synthetic_gguf

# The first layer is dense and the other three are MoE. Three use KDA attention and the last uses MLA.
# WASTE refuses an attention residual block that has more layers than the model, so the block size is 4.
CONFIG = synthetic.text_config("KKKM", {}, num_experts=128, vocab_size=4096, attn_res_block_size=4)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    writers: dict[str, Callable[[Path, synthetic.Config], object]] = {
        "slice.waste": synthetic.write_container,
        "slice": synthetic.write_release,
        "slice.gguf": lambda path, config: synthetic_gguf.write(path, synthetic_gguf.antirez(config)),
    }
    for name, write in writers.items():
        if not (folder / name).exists():
            write(folder / name, CONFIG)
        print(folder / name)


if __name__ == "__main__":
    main()
