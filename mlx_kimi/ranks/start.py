"""What the ranks settle while they load."""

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
    """The experts that this process reads, which on one machine are all. Its files must have them."""
    share = Share(link.rank, link.count) if link else Share(0, 1)
    if link:
        link.require_same({"version": version("mlx-kimi"), "model": hashes.of_model(source)})
    if source.share not in (None, share):
        source.require_whole()
    for bank in source.banks.values():
        own = share.experts(bank.count)
        for expert in (*own[:1], *own[-1:]):  # a download reserves its space as zeros, and fills it from the start
            bank.probe(expert)
    return share


def lead(link: Link, pass_rows: int, designs: Designs) -> Helpers:
    """Returns once every other rank has its cache."""
    link.gather([pass_rows, designs])
    link.gather("ready")
    return Helpers(link)


def follow(link: Link) -> tuple[int, Designs]:
    """Rank 0's rows of a pass, and its designs: an expert's output must not depend on which rank has it."""
    pass_rows, designs = link.gather(None)[0]
    return pass_rows, Designs(*designs)


def serve_until_rank_zero_ends(link: Link, cache: ExpertCache, layers: Mapping[int, StreamedExperts]) -> NoReturn:
    link.gather("ready")
    serve(link, cache, layers)
    print(f"Rank {link.rank} has finished. It read {format_size(cache.stats.bytes_read)} of experts.", file=sys.stderr)
    raise SystemExit(0)
