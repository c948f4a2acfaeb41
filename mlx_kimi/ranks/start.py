"""The handshake among the ranks while they load a model."""

import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import NoReturn

from mlx_kimi.checkpoint import Checkpoint, hashes
from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.experts import ExpertCache, StreamedExperts
from mlx_kimi.kernels.tuning import Designs
from mlx_kimi.ranks.helpers import Helpers, serve
from mlx_kimi.ranks.link import Link
from mlx_kimi.utils.units import format_size


def take_share(link: Link | None, source: Checkpoint) -> Share:
    """Returns this rank's share of the experts, which on one machine is all. Raises if its files lack that share."""
    share = Share(link.rank, link.count) if link else Share(0, 1)
    if link:
        link.require_same({"version": version("mlx-kimi"), "model": hashes.of_model(source)})
    if source.share not in (None, share):
        source.require_whole()
    for bank in source.banks.values():
        # A download reserves its space as zeros and fills it from the start, so check both ends of the share.
        experts = share.experts(bank.count)
        for expert in (*experts[:1], *experts[-1:]):
            bank.probe(expert)
    return share


def lead(link: Link, block_rows: int, pass_rows: int, designs: Designs) -> tuple[Helpers, int]:
    """Rank 0's side of the handshake: sends its settings, and waits until every other rank has its expert cache.

    Returns the client for those ranks, and the most tokens in a forward pass that every rank has memory for.
    """
    link.gather([block_rows, pass_rows, designs])
    return Helpers(link), min(link.gather(pass_rows))


def follow(link: Link) -> tuple[int, int, Designs]:
    """The other ranks' side of the handshake: returns the arguments that rank 0 gave to `lead`.

    Every rank uses rank 0's kernel choices, because an expert's output must not depend on which rank computes it.
    """
    block_rows, pass_rows, designs = link.gather(None)[0]
    return block_rows, pass_rows, Designs(*designs)


def serve_until_rank_zero_ends(
    link: Link,
    cache: ExpertCache,
    layers: Mapping[int, StreamedExperts],
    pass_rows: int,
    slots_during: Callable[[int], int],
) -> NoReturn:
    """Tells rank 0 how long a pass this rank can take, computes experts for it until it ends, and exits the process."""
    link.gather(pass_rows)
    serve(link, cache, layers, slots_during)
    print(f"Rank {link.rank} has finished. It read {format_size(cache.stats.bytes_read)} of experts.", file=sys.stderr)
    raise SystemExit(0)
