"""A tokenized prompt, with its images and the positions at which its prefixes are worth caching."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from mlx_kimi.text.images import PromptImage


@dataclass(frozen=True)
class Prompt:
    """The model's input for one request."""

    ids: list[int]  # token ids, in which an image's pad token is repeated once for each of its embeddings
    checkpoints: Sequence[int] = ()  # checkpoint positions: lengths of prefixes that other prompts are likely to share
    images: dict[int, PromptImage] = field(default_factory=dict)  # images, keyed by the position of their first pad

    @classmethod
    def expand_images(cls, ids: list[int], checkpoints: Iterable[int], images: dict[int, PromptImage]) -> "Prompt":
        """Build a prompt by repeating each image's single pad token once for each of the image's embeddings.

        The keys of `images` are the pads' positions in `ids`. They and the checkpoint positions are shifted to match.
        """

        def shifted(position: int) -> int:
            return position + sum(image.tokens - 1 for pad, image in images.items() if pad < position)

        expanded: list[int] = []
        for position, token in enumerate(ids):
            if position in images:
                expanded += [token] * images[position].tokens
            else:
                expanded.append(token)
        return cls(
            expanded,
            [shifted(position) for position in checkpoints if position],
            {shifted(position): image for position, image in images.items()},
        )

    def cache_key(self) -> list[int]:
        """The prompt's key in the prefix cache: its ids, with each image's pads replaced by a hash of the image.

        The ids alone would not tell two images apart.
        """
        key = list(self.ids)
        for start, image in self.images.items():
            key[start : start + image.tokens] = [image.key] * image.tokens
        return key


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
