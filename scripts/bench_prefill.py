"""Runs one long random prompt, and compares its reads, memory and time with the plan's.

python scripts/bench_prefill.py SLICES/slice.waste --tokens 4096 --budget 3.8GB
"""

import signal
import time

import click
import numpy as np

import mlx_kimi
from mlx_kimi.memplan.forecast import forecast_prompt
from mlx_kimi.memplan.speeds import machine_speeds
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import format_size

_TIMER_SECONDS = 0.05


@click.command(help=__doc__)
@click.argument("folder")
@click.option("--tokens", default=4096)
@click.option("--budget", default="3.8GB")
def main(folder: str, tokens: int, budget: str) -> None:
    model, tokenizer = mlx_kimi.load(folder, budget=budget, context=tokens + 2)
    ids = np.random.default_rng(0).integers(0, model.vocab_size, tokens).tolist()
    reports: list[tuple[float, float]] = []  # the time of each progress report, and the share that it reported
    signals: list[float] = []  # A timer's signals wait for Python just as Ctrl-C would.
    signal.signal(signal.SIGALRM, lambda *_: signals.append(time.perf_counter()))

    def on_progress(done: int, total: int) -> None:
        reports.append((time.perf_counter() - began, done / total))

    with model:
        steps = mlx_kimi.stream_generate(model, tokenizer, ids, 2, prompt_progress_callback=on_progress)
        signal.setitimer(signal.ITIMER_REAL, _TIMER_SECONDS, _TIMER_SECONDS)
        began = time.perf_counter()
        next(steps)
        seconds = time.perf_counter() - began
        signal.setitimer(signal.ITIMER_REAL, 0)
        bytes_read = model.stats.bytes_read
        list(steps)  # so that the peak includes restoring the expert cache
    plan = model.plan.for_run(tokens, 2)
    peak = memory.peak()
    forecast = forecast_prompt(plan, machine_speeds(plan), tokens)
    all_experts = plan.footprint.all_experts * plan.footprint.expert_bytes
    print(f"{tokens / seconds:.1f} tok/s. The forecast is {forecast.seconds / seconds:.2f} times the real time.")
    print(f"Read {bytes_read / all_experts:.3f} of the experts, forecast {forecast.bytes_read / all_experts:.3f}.")
    print(f"The peak was {format_size(peak)}, which is {peak / plan.peak_bytes:.1%} of the plan's.")
    print(f"Progress was off by at most {max(abs(at / seconds - share) for at, share in reports):.1%} of the time.")
    print(f"A signal waited at most {np.diff(signals).max():.2f} s.")


if __name__ == "__main__":
    main()
