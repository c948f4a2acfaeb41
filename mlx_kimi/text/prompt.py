"""A prompt as the model reads it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from mlx_kimi.text.images import PromptImage


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # with an image's pad repeated for each of its rows
    checkpoints: Sequence[int] = ()  # lengths of prefixes that other prompts are likely to share
    images: dict[int, PromptImage] = field(default_factory=dict)  # by the position of their first row

    @classmethod
    def around(cls, ids: list[int], checkpoints: Iterable[int], pictures: dict[int, PromptImage]) -> "Prompt":
        """From ids that have one pad for each image, at the keys of `pictures`."""

        def moved(at: int) -> int:
            return at + sum(picture.tokens - 1 for pad, picture in pictures.items() if pad < at)

        wide = [i for at, i in enumerate(ids) for _ in range(pictures[at].tokens if at in pictures else 1)]
        return cls(wide, [moved(mark) for mark in checkpoints if mark], {moved(at): p for at, p in pictures.items()})

    def cache_key(self) -> list[int]:
        """Ids alone would not tell two images apart."""
        keys = list(self.ids)
        for at, picture in self.images.items():
            keys[at : at + picture.tokens] = [picture.key] * picture.tokens
        return keys


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
