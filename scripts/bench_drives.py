"""The slice on simulated drives: three at 2:1:1 against one, and two ranks against one, in turn.

python scripts/bench_drives.py FOLDER/slice.waste
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from throttle import throttled

import mlx_kimi

SPEED, TOKENS = 200e6, 10  # of the first drive: slow enough that two cores can stand for several machines
folder = Path(sys.argv[1]).absolute()


def throughput(speeds: dict[Path, float]) -> float:
    """Of decoding, arithmetic included, as a share of the drives' sum."""
    model, tokenizer = mlx_kimi.load(folder, expert_cache="400MiB", io="direct", mirror=list(speeds)[1:])
    with model, throttled(speeds):
        steps = mlx_kimi.stream_generate(model, tokenizer, [1], TOKENS)
        next(steps)
        before, began = model.stats, time.perf_counter()
        list(steps)
        return (model.stats - before).bytes_read / (time.perf_counter() - began) / sum(speeds.values())


def ranks(count: int) -> dict:
    flags = f"generate --io direct --expert-cache 400MiB --ignore-chat-template -p hi -m {TOKENS} --json --model"
    line = [sys.executable, str(Path(__file__).with_name("throttle.py")), str(SPEED), *flags.split(), str(folder)]
    launch = [str(Path(sys.executable).with_name("mlx.launch")), "-n", str(count), "--"] * (count > 1)
    return json.loads(subprocess.run(launch + line, stdin=subprocess.PIPE, capture_output=True, check=True).stdout)


with tempfile.TemporaryDirectory() as scratch:
    mirrors = [Path(scratch, name) for name in "ab"]
    for mirror in mirrors:  # the drives are simulated, so links will do
        mirror.mkdir()
        for bank in folder.glob("experts-*"):
            (mirror / bank.name).symlink_to(bank)
    for _ in range(2):
        one, three = (
            throughput({folder: SPEED / 2}),
            throughput({folder: SPEED / 2, **dict.fromkeys(mirrors, SPEED / 4)}),
        )
        print(f"One drive: {one:.0%} of its speed. Three: {three:.0%} of their sum.", flush=True)
for _ in range(2):
    alone, pair = ranks(1), ranks(2)
    shares = [f"{own['bytes_read'] / pair['experts']['bytes_read']:.0%}" for own in pair["experts_by_rank"]]
    print(
        f"Two ranks: {pair['generation_tps'] / alone['generation_tps']:.2f} times one's speed, "
        f"the same tokens: {pair['tokens'] == alone['tokens']}, reading {' and '.join(shares)}.",
        flush=True,
    )
