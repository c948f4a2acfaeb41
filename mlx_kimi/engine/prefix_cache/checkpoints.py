"""Which positions of a prompt deserve a prefix cache entry, and in what order.

An entry of K3 takes 465 MB, so there may be room for only one or two. Each checkpoint therefore has a rank, and the
prefix cache keeps the best that fit. A position that is already computed can have a checkpoint only if it has an entry.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_kimi.text.prompt import ChatPositions, Document, Prompt

Ranks = dict[int, int]  # the rank of each checkpoint, by its position. Rank 1 is the best

LATEST_RANK = 4  # at worst, of a sequence's longest entry: the end of a reply, or where an interrupt goes back to
UNRANKED = 10_000  # of an entry that is at no checkpoint, such as an earlier turn's
FIRST_SPARE_RANK = 8

# Nothing says where a document ends and its question begins. So a long message gets a series of checkpoints, each at
# this share of the one after it. Wherever the question begins, one of them then holds at least that share of the
# document. The series is finer for a prompt that is computed only to be saved.
_STEP, _PREPARED_STEP = 0.86, 0.955
_MIN_FORK_GAIN = 64  # a fork that saves fewer tokens than this gets only a spare checkpoint
_MIN_INTERVAL, _MAX_INTERVALS = 256, 8


class Match(NamedTuple):
    """What earlier sequences have in common with a prompt."""

    lengths: Sequence[int]  # of the entries that it can continue from, shortest first
    fork: int  # where it parts from the most similar of them
    is_continuation: bool  # whether the longest entry is the end of a prompt or of a reply

    @property
    def start(self) -> int:
        return self.lengths[-1] if self.lengths else 0


def rank_checkpoints(prompt: Prompt, match: Match, is_prepared: bool) -> Ranks:
    """Returns a prompt's checkpoints. `is_prepared` means that it gets no reply, and is computed for later prompts."""
    end = len(prompt.ids)
    chat = prompt.chat or ChatPositions(0, 0, end, end, end)
    document, fork = prompt.document, match.fork
    first: list[int] = []  # these go before the next turn's checkpoint
    savings: list[tuple[int, int]] = []  # these go after it, in order of the tokens that each saves: (tokens, position)
    spare = [end, fork]

    is_fork_in_document = document is not None and document.start < fork < document.end and not match.is_continuation
    if document and is_fork_in_document and 4 * (fork - document.start) >= document.length:
        # Another question about the same document. The next one may share a little less than this one does, since two
        # questions can begin alike, so an entry that is safely before the fork matters most.
        safe = _at_or_after(_share_of(document._replace(end=fork), _STEP), fork, match)
        first += [safe, fork]
        savings.append((match.start - safe, match.start))
    elif fork - match.start >= _MIN_FORK_GAIN:
        savings.append((fork - match.start, fork))
    elif is_fork_in_document or fork < chat.system_end:  # such as a system prompt that holds the time
        savings.append((match.start, match.start))

    if document:
        nearest, *further = _series(document, _PREPARED_STEP if is_prepared else _STEP, match)
        last_break = document.last_break
        best = [nearest]
        if last_break is not None and last_break < nearest:  # probably a long question, which `nearest` lies inside
            best.insert(0, _at_or_after(last_break, document.end, match))
        # What is before a fork in the document has its checkpoints already.
        first += [position for position in best if not first or position > fork]
        savings.append((document.length // 2, further[0] if last_break is None else last_break))
        spare += [length for length in reversed(match.lengths) if document.start < length < document.end]
        spare += further
    if other := prompt.other_document:
        spare += [_series(other, _STEP, match)[0], other.last_break or 0]

    savings += [
        (chat.system_end, chat.system_end),
        (chat.last_user_start - chat.system_end, chat.last_user_start),
        (chat.next_user_turn - chat.last_user_start, chat.next_user_turn),
    ]
    main = [*first, chat.next_turn, *(position for _, position in sorted(savings, reverse=True))]
    spare += _intervals(end, [*main, *spare])
    spare.append(chat.messages_end)

    ranks: Ranks = {}
    for positions, best_rank in ((main, 1), (spare, FIRST_SPARE_RANK)):
        possible = [at for at in positions if at not in ranks and (match.start < at <= end or at in match.lengths)]
        ranks |= {position: rank for rank, position in enumerate(dict.fromkeys(possible), best_rank)}
    return ranks


def _share_of(document: Document, share: float) -> int:
    return document.start + math.ceil(share * document.length)


def _at_or_after(position: int, limit: int, match: Match) -> int:
    """Returns `position`, or if that is computed already, the first entry from there up to `limit`."""
    if position > match.start:
        return position
    return next((length for length in match.lengths if position <= length <= limit), position)


def _series(document: Document, step: float, match: Match) -> list[int]:
    """Returns checkpoints from near a document's end back to its middle."""
    count = math.ceil(math.log(0.5, step))
    return [_at_or_after(_share_of(document, step**power), document.end, match) for power in range(1, count + 1)]


def _intervals(end: int, others: list[int]) -> list[int]:
    """Returns evenly spaced positions that are near no other checkpoint. Those of a wider spacing come first.

    The spacing is a power of two, so that the same positions come again as a conversation grows.
    """
    spacing = _MIN_INTERVAL
    while spacing * _MAX_INTERVALS < end:
        spacing *= 2
    positions = [
        at for at in range(spacing, end, spacing) if not any(0 <= at - other < spacing / 4 for other in others)
    ]
    return sorted(positions, key=lambda position: math.gcd(position, spacing * _MAX_INTERVALS), reverse=True)
