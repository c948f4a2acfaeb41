"""From the options `draft` and `draft_model` to a reply's drafter, and to its line in the plan."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.nn as nn

from mlx_kimi import checkpoint, text
from mlx_kimi.checkpoint import hub
from mlx_kimi.checkpoint.hub import outline
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.speculative.drafters import Ngrams, SmallModel
from mlx_kimi.engine.speculative.length_controller import Pacer
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.kernels import Kernels
from mlx_kimi.memplan.options import parse_count, parse_draft
from mlx_kimi.memplan.sizes import MAX_DRAFT_TOKENS
from mlx_kimi.text.tokenizer import IdsOnly

Name = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class DraftModel:
    network: nn.Module
    tokenizer: Any = None  # None: the large model's
    name: Name | None = None
    size: int = 0  # in memory, unless it is the caller's

    @classmethod
    def open(cls, name: Name, confirm: hub.Confirm = hub.ask_at_terminal) -> "DraftModel":
        """Reads no weights yet."""
        from mlx_kimi.engine.speculative.draft_network import open_draft  # importing mlx-lm takes seconds

        folder = _here(name) or hub.download(str(name), hub.MODEL_FILES, confirm)
        network, size, vocab_size = open_draft(folder)
        tokenizer = text.open_tokenizer(folder, checkpoint.read_config(folder), vocab_size)
        return cls(network, None if isinstance(tokenizer, IdsOnly) else tokenizer, name, size)

    def filled(self, kernels: Kernels) -> "DraftModel":
        from mlx_kimi.engine.speculative.draft_network import fill_draft

        fill_draft(self.network, kernels)
        return self


def _here(name: Name) -> Path | None:
    return checkpoint.local_path(name) or hub.cached(str(name), hub.MODEL_FILES)


def size(name: Name) -> int:
    """Of a draft model in memory. Nothing but headers is downloaded."""
    from mlx_kimi.engine.speculative.draft_network import open_draft

    if folder := _here(name):
        return open_draft(folder)[1]
    with outline.fetched(str(name)) as folder:
        return open_draft(folder)[1]


def pacer(
    model: Model, tokenizer: text.Tokenizer, draft: str | None = None, given: Any = None, most: int = MAX_DRAFT_TOKENS
) -> Pacer | None:
    """For one reply. If the plan has no room for it yet, room is made."""
    parse_draft(draft, given)
    most, chosen = parse_count(most, "num_draft_tokens", MAX_DRAFT_TOKENS), draft or model.draft
    if given is not None:
        chosen = _given(model, given)
    if chosen in (None, "off"):
        return None
    if not model.rewinds:
        raise UnsupportedError("This model's kind of cache cannot take a draft back. Give draft off.")
    _afford(model, 0)
    sparsity = min(1, model.plan.footprint.top_k / model.plan.footprint.experts)
    if isinstance(chosen, str):
        return Pacer(Ngrams(), most, sparsity)
    own = None if isinstance(tokenizer, IdsOnly) else chosen.tokenizer
    return Pacer(SmallModel(chosen.network, own, tokenizer, model.vocab_size), most, sparsity)


def _given(model: Model, given: Any) -> DraftModel:
    """One that is named stays loaded, until another is."""
    if isinstance(given, str | os.PathLike):
        for held in (model.draft, model.named_draft):
            if isinstance(held, DraftModel) and held.name == given:
                return held
        small, model.named_draft = DraftModel.open(given), None
        _afford(model, small.size + getattr(model.draft, "size", 0))
        model.named_draft = small.filled(model.kernels)
        return small
    parts = given if isinstance(given, tuple) and len(given) == 2 else (given,)
    if not isinstance(parts[0], nn.Module) or isinstance(parts[0], Model):
        raise InputError(f"draft_model must be a folder, a Hub id or a model of mlx-lm, not {type(given).__name__}.")
    return DraftModel(*parts)


def _afford(model: Model, model_bytes: int) -> None:
    planned = model.plan.options
    if not planned.drafts or model_bytes > planned.draft_model_bytes:
        options = replace(planned, drafts=True, draft_model_bytes=max(model_bytes, planned.draft_model_bytes))
        model.afford(replace(model.plan, options=options), "drafts", "Give the draft option to load")
