"""Measures how decoding scales with more drives and more machines, using simulated drives.

python scripts/bench_drives.py FOLDER/slice.waste

The model is the four-layer slice of K3 that make_slice.py writes. First, three drives with speeds in the ratio 2:1:1
are compared with one drive. Then two ranks (processes that stand for Macs) are compared with one. The runs alternate.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from throttle import throttled

import mlx_kimi

SPEED = 200e6  # the simulated drive's bytes per second: slow enough that two cores can stand for several machines
TOKENS = 10
folder = Path(sys.argv[1]).absolute()


def throughput(speeds: dict[Path, float]) -> float:
    """Returns the read rate during decoding, compute time included, as a share of the drives' combined speed."""
    model, tokenizer = mlx_kimi.load(folder, expert_cache="400MiB", io="direct", mirror=list(speeds)[1:])
    with model, throttled(speeds):
        steps = mlx_kimi.stream_generate(model, tokenizer, [1], TOKENS)
        next(steps)
        before = model.stats
        began = time.perf_counter()
        list(steps)
        return (model.stats - before).bytes_read / (time.perf_counter() - began) / sum(speeds.values())


def generate_on_ranks(count: int) -> dict:
    """Runs `generate --json` on `count` ranks, each with a simulated drive, and returns its result."""
    flags = f"generate --io direct --expert-cache 400MiB --ignore-chat-template -p hi -m {TOKENS} --json --model"
    line = [sys.executable, str(Path(__file__).with_name("throttle.py")), str(SPEED), *flags.split(), str(folder)]
    if count > 1:
        line = [str(Path(sys.executable).with_name("mlx.launch")), "-n", str(count), "--", *line]
    return json.loads(subprocess.run(line, stdin=subprocess.PIPE, capture_output=True, check=True).stdout)


with tempfile.TemporaryDirectory() as scratch:
    mirrors = [Path(scratch, name) for name in "ab"]
    for mirror in mirrors:  # The drives are simulated, so symbolic links can stand for copies.
        mirror.mkdir()
        for bank in folder.glob("experts-*"):
            (mirror / bank.name).symlink_to(bank)
    for _ in range(2):
        one = throughput({folder: SPEED / 2})
        three = throughput({folder: SPEED / 2, **dict.fromkeys(mirrors, SPEED / 4)})
        print(f"One drive reads at {one:.0%} of its speed, three at {three:.0%} of their combined speed.", flush=True)
for _ in range(2):
    alone = generate_on_ranks(1)
    pair = generate_on_ranks(2)
    shares = [f"{rank['bytes_read'] / pair['experts']['bytes_read']:.0%}" for rank in pair["experts_by_rank"]]
    print(
        f"Two ranks: {pair['generation_tps'] / alone['generation_tps']:.2f} times the speed of one, "
        f"same tokens: {pair['tokens'] == alone['tokens']}, reading {' and '.join(shares)} of the bytes.",
        flush=True,
    )
