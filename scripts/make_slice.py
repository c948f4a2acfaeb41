"""Writes four layers of K3's real width, with random weights, for benchmarks.

    python scripts/make_slice.py FOLDER

FOLDER/slice.waste (6.3 GB) has VQ3R experts and a 4-bit trunk, and WASTE runs it too.
FOLDER/slice (12.5 GB) is in the release's layout, with MXFP4 experts and a bfloat16 trunk.
FOLDER/slice.gguf (10 GB) is in antirez's layout, with 2-bit experts.
"""

from collections.abc import Callable
from pathlib import Path

import click
import synthetic
import synthetic_gguf

# One dense layer and three MoE; three KDA and one MLA. WASTE refuses a block longer than the model.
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
