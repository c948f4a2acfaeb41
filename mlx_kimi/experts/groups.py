"""How a sweep divides a layer's experts into groups, whose outputs are computed and summed one group at a time.

The groups depend on the routes alone, and never on what is cached, so each token's sum is added in one fixed order.
"""

from collections.abc import Iterator

import numpy as np

from mlx_kimi.quants import ExpertLayout
from mlx_kimi.utils.units import ceil_div

# The outputs that exist at a time. An expert with more rows than this is a group by itself, and is computed in parts.
GROUP_ROWS = 2048


def expert_groups(counts: np.ndarray) -> Iterator[tuple[range, int]]:
    """Given each expert's number of rows, yields each group's consecutive experts and its number of parts."""
    first = num_rows = 0
    for expert, count in enumerate(counts.tolist()):
        if num_rows and num_rows + count > GROUP_ROWS:
            yield range(first, expert), ceil_div(num_rows, GROUP_ROWS)
            first, num_rows = expert, 0
        num_rows += count
    if num_rows:
        yield range(first, len(counts)), ceil_div(num_rows, GROUP_ROWS)


def group_bytes(layout: ExpertLayout) -> int:
    """Returns the peak size of one group's temporaries: its inputs and outputs with their copies, and hidden layers."""
    return 4 * GROUP_ROWS * (4 * layout.width + 3 * layout.inner)
