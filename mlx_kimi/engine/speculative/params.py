"""`DraftParams`: one request's options for speculative decoding."""

from dataclasses import dataclass
from typing import Any

from mlx_kimi.memplan.options import MAX_DRAFT_TOKENS, uses_drafts
from mlx_kimi.utils.options import Flag, OptionSet, number, option


@dataclass(frozen=True)
class DraftParams(OptionSet):
    """With neither `draft` nor `draft_model`, a request uses the drafter that the model was loaded with."""

    draft: str | None = None  # "ngram" or "off"
    draft_model: Any = None  # a folder, a Hub id, one of mlx-lm's models, or such a model and its tokenizer
    num_draft_tokens: int = option(
        MAX_DRAFT_TOKENS,
        number(1, MAX_DRAFT_TOKENS, whole=True),
        Flag(f"The most tokens that speculative decoding guesses at a time.  [default: {MAX_DRAFT_TOKENS}]", int),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        uses_drafts(self.draft, self.draft_model)
