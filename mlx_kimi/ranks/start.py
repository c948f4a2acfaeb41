"""The handshake among the ranks while they load a model."""

import sys
from collections.abc import Mapping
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


def lead(link: Link, pass_rows: int, designs: Designs) -> Helpers:
    """Rank 0's side of the handshake: sends its settings, and waits until every other rank has its expert cache."""
    link.gather([pass_rows, designs])
    link.gather("ready")
    return Helpers(link)


def follow(link: Link) -> tuple[int, Designs]:
    """The other ranks' side of the handshake: returns rank 0's maximum tokens per forward pass and its kernel choices.

    Every rank uses those, because an expert's output must not depend on which rank computes it.
    """
    pass_rows, designs = link.gather(None)[0]
    return pass_rows, Designs(*designs)


def serve_until_rank_zero_ends(link: Link, cache: ExpertCache, layers: Mapping[int, StreamedExperts]) -> NoReturn:
    """Tells rank 0 that this rank is ready, computes experts for it until it ends, and then exits the process."""
    link.gather("ready")
    serve(link, cache, layers)
    print(f"Rank {link.rank} has finished. It read {format_size(cache.stats.bytes_read)} of experts.", file=sys.stderr)
    raise SystemExit(0)
