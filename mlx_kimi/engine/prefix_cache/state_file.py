"""`StateFile`: prefix cache entries in a file, for another process to continue from.

The file is made of segments. Each one's metadata names the model and its settings, and describes the `sequences` that
it adds. The last one's `kept` lists the sequences that still count, the most recently used first. A file of format
version 1 is one segment with one sequence.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import mlx.core as mx

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.cache import Selector
from mlx_kimi.engine.prefix_cache.entry import Entry
from mlx_kimi.engine.prefix_cache.segments import Metadata, StoredArray, read_segments, write_segment
from mlx_kimi.engine.prefix_cache.stored_sequence import StoredSequence, arrays_by_role, best_match, new_id
from mlx_kimi.errors import InputError
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import GB

FORMAT_VERSION = 2
DEFAULT_MAX_BYTES = 20 * GB  # about six long conversations of K3
PRIVATE = 0o600  # the file holds prompts
_DAMAGE = (RuntimeError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, OSError)


class Contents(NamedTuple):
    """What an open state file holds. One that is missing or empty holds nothing."""

    sequences: list[StoredSequence]  # the most recently used first
    arrays: dict[str, StoredArray]
    max_bytes: int  # the limit that was last given for a prompt cache file, or the default
    end: int  # of its last finished segment


class StateFile:
    """A `Store` of one file, which `write` replaces. To read another model's file, or a damaged one, is an error."""

    def __init__(self, model: Model, path: Path) -> None:
        self._model = model
        self.path = path

    def sequences(self) -> list[StoredSequence]:
        """Returns the file's sequences, the most recently used first. Nothing large is read."""
        with self._opened() as contents:
            return contents.sequences

    def headers(self) -> list[Entry]:
        """Returns the entries of the most recently used sequence, without their layers."""
        return [entry for sequence in self.sequences()[:1] for entry in sequence.headers]

    def cache_keys(self) -> list[list[int]]:
        return [sequence.key for sequence in self.sequences()]

    def is_usable(self, sequence: StoredSequence) -> bool:
        """Whether a sequence was computed with this model's arithmetic. If not, `read` skips it with a warning."""
        return self._arithmetic_difference(sequence) is None

    def read(self, key: list[int] | None, select: Selector) -> list[Entry]:
        """Returns the entries that `select` chooses, of the best sequence for `key`, or with no key, of the latest."""
        durable.check_output_path(self.path)
        if not self._model.runner.can_restore_cache:
            raise InputError("This model's kind of cache cannot be saved. Leave out the prompt cache file.")
        with self._opened() as contents:
            sequence = self._choose(contents.sequences, key)
            if sequence is None:
                return []
            lengths = select(sequence.headers)
            with self._reporting_damage():
                return self._read_entries(sequence, lengths, contents.arrays) if lengths else []

    def write(self, entries: list[Entry], next_turn: int | None) -> None:
        sequence, arrays = self._describe(entries, next_turn)
        with durable.replacing(self.path, PRIVATE) as file:
            write_segment(file, self._metadata([sequence], [sequence]), arrays)

    def _describe(self, entries: list[Entry], next_turn: int | None) -> tuple[StoredSequence, dict[str, mx.array]]:
        """Returns entries as a sequence to be stored, and its arrays by their names."""
        model, longest = self._model, entries[-1]
        arrays = arrays_by_role(entries)
        prefix = new_id()
        sequence = StoredSequence(
            key=longest.key[: longest.length],
            ranks={entry.length: entry.rank for entry in entries},
            next_turn=longest.length if next_turn is None else next_turn,
            trunk_bits=model.plan.trunk_bits,
            arithmetic=model.kernels.arithmetic,
            names={role: f"{prefix}/{role}" for role in arrays},
        )
        return sequence, {sequence.names[role]: array for role, array in arrays.items()}

    def _metadata(self, added: Sequence[StoredSequence], kept: Sequence[StoredSequence]) -> Metadata:
        return {
            "format_version": FORMAT_VERSION,
            **self._model.identity(),
            "sequences": [sequence.as_json() for sequence in added],
            "kept": [sequence.id for sequence in kept],
        }

    def _choose(self, sequences: list[StoredSequence], key: list[int] | None) -> StoredSequence | None:
        """Returns the sequence to read. Warns if a better one cannot be used, or if none is of any use."""

        def best_of(candidates: list[StoredSequence]) -> StoredSequence | None:
            return next(iter(candidates), None) if key is None else best_match(candidates, key)

        context = self._model.plan.context
        usable = [sequence for sequence in sequences if self.is_usable(sequence)]
        chosen = best_of([sequence for sequence in usable if len(sequence.key) <= context])
        missed = best_of(sequences) if usable else best_of(sequences) or next(iter(sequences), None)
        if chosen and missed and (key is None or chosen.match_length(key) == missed.match_length(key)):
            return chosen

        if missed and (difference := self._arithmetic_difference(missed)):
            notice = f"The state in {self.path} was computed {difference}, so its tokens are read again."
        elif missed:
            notice = (
                f"The state in {self.path} has {len(missed.key):,} tokens, which is more than the context, so it is "
                "not used. Load the model with that context or more."
            )
        else:
            notice = f"None of {self.path} was used, since no state in it matches the start of this prompt."
        if sequences:
            warnings.warn(notice, stacklevel=2)
        return chosen

    def _read_entries(
        self, sequence: StoredSequence, lengths: list[int], arrays: dict[str, StoredArray]
    ) -> list[Entry]:
        shared = self._model.make_cache()
        for index, layer in enumerate(shared):
            if not layer.is_recurrent:
                layer.restore(sequence.read(f"shared/{index}", arrays), len(sequence.key))
        entries = []
        for header in sequence.headers:
            if header.length in lengths:
                layers = list(shared)
                for index, layer in enumerate(shared):
                    if layer.is_recurrent:
                        layers[index] = layer.prefix(0)
                        layers[index].restore(sequence.read(f"at{header.length}/{index}", arrays), header.length)
                entries.append(
                    replace(header, layers=layers, logits=sequence.read(f"at{header.length}/logits", arrays))
                )
        return entries

    @contextmanager
    def _opened(self) -> Iterator[Contents]:
        """Opens the file. Its arrays can be read within the block, even if a writer replaces the file meanwhile."""
        with ExitStack() as stack:
            contents = Contents([], {}, DEFAULT_MAX_BYTES, 0)
            with self._reporting_damage(), suppress(FileNotFoundError):
                file = stack.enter_context(self.path.open("rb"))
                if file.peek(1):
                    contents = self._parse(file)
            yield contents

    def _parse(self, file: BinaryIO) -> Contents:
        arrays: dict[str, StoredArray] = {}
        descriptions: dict[str, Metadata] = {}
        last = None
        for last in read_segments(file):
            version = last.metadata["format_version"]
            if version not in (1, FORMAT_VERSION):
                raise InputError(f"{self.path} has format_version {version!r}. Upgrade mlx_kimi, or delete it.")
            arrays |= last.arrays
            if version == 1:
                descriptions[""] = last.metadata | {"names": {name: name for name in arrays}}
            else:
                descriptions |= {about["id"]: about for about in last.metadata["sequences"]}
        if last is None:
            raise ValueError("it has no safetensors header")
        kept = [""] if version == 1 else last.metadata["kept"]
        sequences = [StoredSequence.from_json(descriptions[each], arrays) for each in kept]
        self._require_same_model(last.metadata, sequences)
        return Contents(sequences, arrays, max(1, int(last.metadata.get("max_bytes", DEFAULT_MAX_BYTES))), last.end)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"{self.path} is not a prompt cache of mlx_kimi, or is damaged ({error}). "
                "Delete it, or give another file."
            ) from error

    def _require_same_model(self, metadata: Metadata, sequences: list[StoredSequence]) -> None:
        is_auto = self._model.plan.options.trunk_bits == "auto"
        for name, value in self._model.identity().items():
            # Under "auto" a file can come to hold sequences with several numbers of bits.
            may_differ = name == "trunk_bits" and (is_auto or any(each.trunk_bits == value for each in sequences))
            if metadata[name] != value and not may_differ:
                settings = f"other settings: its {name} is {metadata[name]}, not {value}"
                raise InputError(
                    f"{self.path} holds the state of {'another model' if name == 'model' else settings}. "
                    "Load the model as it was then, or give another file."
                )

    def _arithmetic_difference(self, sequence: StoredSequence) -> str | None:
        """Says how a sequence's arithmetic differs from the model's, if it does. Exact state suits a rounding model."""
        saved_bits = sequence.trunk_bits or "stored"
        bits = self._model.plan.trunk_bits or "stored"
        if saved_bits != bits:
            return f"with trunk_bits {saved_bits}, where auto now chose {bits}"
        kernels = self._model.kernels
        if sequence.arithmetic not in (kernels.arithmetic, kernels.exact_arithmetic):
            return f"with other arithmetic (version {sequence.arithmetic}, where this model's is {kernels.arithmetic})"
        return None


def saved_settings(path: Path) -> Metadata:
    """Returns a state file's last metadata, with the settings of the model that wrote it, or {} if there is none."""
    with suppress(*_DAMAGE):  # `read` says what is wrong with it
        if path.is_file():
            with path.open("rb") as file:
                return dict(list(read_segments(file))[-1].metadata)
    return {}
