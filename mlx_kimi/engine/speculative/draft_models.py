"""From a request's draft options to its drafter, with any draft model loaded and counted in the plan."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.nn as nn

from mlx_kimi import checkpoint, text
from mlx_kimi.checkpoint import hub
from mlx_kimi.checkpoint.hub import outline
from mlx_kimi.engine.governor import MemoryGovernor
from mlx_kimi.engine.speculative.drafters import ModelDrafter, NgramDrafter
from mlx_kimi.engine.speculative.length_controller import Drafter, DraftLengthController
from mlx_kimi.engine.speculative.params import DraftParams
from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import Kernels
from mlx_kimi.text.tokenizer import IdsOnly

ModelName = str | os.PathLike[str]  # a folder or a Hub id


@dataclass(frozen=True, eq=False)
class DraftModel:
    """A small model of mlx-lm's that guesses tokens. It stays whole in memory."""

    network: nn.Module
    tokenizer: Any = None  # None means that it has the target model's vocabulary
    name: ModelName | None = None
    nbytes: int = 0  # its memory while it runs; 0 for a model that the caller loaded, which the plan does not count

    @classmethod
    def open(cls, name: ModelName, confirm: hub.Confirm = hub.ask_at_terminal) -> "DraftModel":
        """Finds or downloads a draft model and works out its size. Its weights wait for `read_weights`."""
        from mlx_kimi.engine.speculative.draft_network import open_network  # importing mlx-lm takes seconds

        folder = _local_folder(name) or hub.download_to_cache(str(name), hub.MODEL_FILES, confirm)
        network, nbytes, vocab_size = open_network(folder)
        tokenizer = text.open_tokenizer(folder, checkpoint.read_config(folder), vocab_size)
        return cls(network, None if isinstance(tokenizer, IdsOnly) else tokenizer, name, nbytes)

    def read_weights(self, kernels: Kernels) -> None:
        from mlx_kimi.engine.speculative.draft_network import read_weights

        read_weights(self.network, kernels)


def _local_folder(name: ModelName) -> Path | None:
    return checkpoint.local_path(name) or hub.cached(str(name), hub.MODEL_FILES)


def draft_model_bytes(name: ModelName) -> int:
    """Returns the memory that a draft model would take. Of a model on the Hub, only the headers are fetched."""
    from mlx_kimi.engine.speculative.draft_network import open_network

    if folder := _local_folder(name):
        return open_network(folder).nbytes
    with outline.fetched(str(name)) as folder:
        return open_network(folder).nbytes


class Drafters:
    """A loaded model's drafters: the one that it was loaded with, and the last draft model that a request named."""

    def __init__(
        self, default: str | DraftModel | None, governor: MemoryGovernor, kernels: Kernels, can_roll_back: bool
    ) -> None:
        self._default = default
        self._last_named: DraftModel | None = None
        self._governor = governor
        self._kernels = kernels
        self._can_roll_back = can_roll_back

    def make_controller(self, params: DraftParams, tokenizer: text.Tokenizer) -> DraftLengthController | None:
        """Returns a new drafter for one request, or None if drafts are off. It makes room in the plan if need be."""
        chosen = (params.draft or self._default) if params.draft_model is None else self._resolve(params.draft_model)
        if chosen in (None, "off"):
            return None
        if not self._can_roll_back:
            raise UnsupportedError("This model's kind of cache cannot take a draft back. Give draft off.")
        self._governor.reserve_for_drafts()
        footprint = self._governor.plan.footprint
        drafter: Drafter
        if isinstance(chosen, DraftModel):
            draft_tokenizer = None if isinstance(tokenizer, IdsOnly) else chosen.tokenizer
            drafter = ModelDrafter(chosen.network, draft_tokenizer, tokenizer, footprint.vocab_size)
        else:
            drafter = NgramDrafter()
        return DraftLengthController(drafter, params.num_draft_tokens, min(1, footprint.top_k / footprint.experts))

    def close(self) -> None:
        self._default = self._last_named = None

    def _resolve(self, given: Any) -> DraftModel:
        """Turns the `draft_model` option into a model. One given by name stays loaded until another is named."""
        if not isinstance(given, str | os.PathLike):
            return _from_caller(given)
        for loaded in (self._default, self._last_named):
            if isinstance(loaded, DraftModel) and loaded.name == given:
                return loaded
        model = DraftModel.open(given)
        self._last_named = None
        default_bytes = self._default.nbytes if isinstance(self._default, DraftModel) else 0
        self._governor.reserve_for_drafts(model.nbytes + default_bytes)
        model.read_weights(self._kernels)
        self._last_named = model
        return model


def _from_caller(given: Any) -> DraftModel:
    """Wraps one of mlx-lm's models, or the model and tokenizer that `mlx_lm.load` returns."""
    network, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not isinstance(network, nn.Module) or any(isinstance(part, StreamedExperts) for part in network.modules()):
        raise InputError(f"draft_model must be a folder, a Hub id or a model of mlx-lm, not {type(given).__name__}.")
    return DraftModel(network, tokenizer)
