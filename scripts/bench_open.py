"""Measures how long a safetensors checkpoint takes to open and to plan: the first time, and with its saved index.

python scripts/bench_open.py FOLDER

FOLDER is a checkpoint, or reference/kimi-k3 of the outside fixtures, from which K3's headers are rebuilt. Each figure
comes from a new process, without the imports. The user's own cache folder is not touched.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from synthetic_k3 import write_sparse_release

from mlx_kimi import checkpoint, plan
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import format_size

ROUNDS = 2
TASKS: dict[str, Callable[[Path], object]] = {"open": checkpoint.open_path, "plan": partial(plan, ram="64GiB")}


def measure(task: str, folder: Path) -> str:
    """Runs a task once, and describes its time and the memory that it adds to the process."""
    before = memory.held()
    cpu, wall = time.process_time(), time.perf_counter()
    _result = TASKS[task](folder)  # The result's memory counts as kept.
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    peak, kept = format_size(memory.peak() - before), format_size(memory.held() - before)
    return f"{cpu:.2f} s of CPU, {wall:.2f} s in all, {peak} at the peak, {kept} kept"


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if (folder / "tensors.tsv").exists():
            write_sparse_release(Path(scratch), folder)
            folder = Path(scratch)
        for task in [*TASKS] * ROUNDS:
            os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)
            for when in ("first", "later"):
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    print(f"{task}, {when}: {process.apply(measure, (task, folder))}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
