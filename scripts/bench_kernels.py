"""Times the C kernels against the reference implementations in MLX, in alternation, for one token at K3's sizes.

python scripts/bench_kernels.py
"""

import statistics

from mlx_kimi import kernels
from mlx_kimi.kernels import native, timing
from mlx_kimi.measure.workloads import workloads
from mlx_kimi.memplan.machine import processor_name

print(processor_name())
for operation, description, arguments, size, tokens, *_ in workloads():
    if tokens > 1 or operation not in ("linear", "experts", "unpack", "kda"):
        continue
    sets = {"ops": kernels.reference_kernels()} | {name: kernels.cpu_kernels(name) for name in native.variants()}
    rounds = [
        {name: timing.seconds(getattr(kernel_set, operation), arguments, 1) for name, kernel_set in sets.items()}
        for _ in range(3)
    ]
    for name in sets:
        speed = size / statistics.median(times[name] for times in rounds) / 1e9
        ratio = statistics.median(times["ops"] / times[name] for times in rounds)
        print(f"{operation:8} {description:9} {name:9} {speed:6.2f} GB/s {ratio:7.1f} × ops")
