"""A network without weights, matched with the checkpoint that has them."""

import math
from abc import ABC, abstractmethod
from functools import cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.checkpoint import Bank, Checkpoint, Extent, Tensor, files, trunk
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.experts import ExpertCache, StreamedExperts, slot_bytes
from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading import vision
from mlx_kimi.loading.parameters import Parameter, parameters
from mlx_kimi.memplan.footprint import ActivationCosts, ModelFootprint, TrunkWeight
from mlx_kimi.model.layers import Embedding, Linear
from mlx_kimi.quants import Dense, Encoding
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import Progress


class Blueprint(ABC):
    _dtype: mx.Dtype  # of the activations

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: nn.Module,
        root: nn.Module,
        tensors: dict[str, Tensor],
        kernels: Kernels,
    ) -> None:
        """`tensors` has a tensor for each parameter of `root`, by its name there."""
        self.checkpoint, self.network, self.kernels, self._tensors = checkpoint, network, kernels, tensors
        self._parameters = list(parameters(root))
        self._streamed = sorted((m for m in root.modules() if isinstance(m, StreamedExperts)), key=lambda m: m.layer)
        self._check_trunk()
        self.banks = {experts.layer: self._bank(experts) for experts in self._streamed}

    @abstractmethod
    def costs(self) -> ActivationCosts: ...

    @property
    @abstractmethod
    def top_k(self) -> int: ...

    def read_small(self, name: str, tensor: Tensor) -> mx.array:
        return trunk.read_array(tensor)

    @cached_property
    def vocab_size(self) -> int:
        return next(
            p.shape[0] for p in self._parameters if p.name.endswith(("embed_tokens.weight", "embeddings.weight"))
        )

    def footprint(self) -> ModelFootprint:
        banks, config = self.banks.values(), text_config(self.checkpoint.config)
        longest = config.get("max_position_embeddings") or config.get("model_max_length")
        largest, tower = max(banks, key=lambda bank: bank.max_bytes_and_reads()[0]), self.checkpoint.vision.values()
        stored = sum(extent.size for tensor in (*self.checkpoint.trunk.values(), *tower) for extent in tensor.extents)
        codebooks = sum(book.size for bank in banks for book in bank.codebooks)
        weights = [self._weight(p) for p in self._parameters if not isinstance(p.module, Embedding)]
        paths = sorted({bank.record(0).reads[0].path for bank in banks})
        slots = sorted(map(slot_bytes, banks), reverse=True)
        return ModelFootprint(
            weights=(*weights, TrunkWeight(3, codebooks, Dense(mx.float16), None)),  # as stored, and as float32
            costs=self.costs(),
            vocab_size=self.vocab_size,
            longest_context=longest if isinstance(longest, int) else 0,
            layers=len(banks),
            experts=max(bank.count for bank in banks),
            top_k=self.top_k,
            layout=largest.layout,
            expert_bytes=sum(bank.max_bytes_and_reads()[0] for bank in banks) // len(banks),
            slot_bytes=slots[0],
            smaller_slots=tuple(size for size in slots if size < slots[0]),
            convertible=is_kimi(self.checkpoint.config) and self.checkpoint.entry is None,
            disk_bytes=stored + sum(bank.count * bank.max_bytes_and_reads()[0] for bank in banks),
            table_weights=sum(math.prod(p.shape) for p in self._parameters if isinstance(p.module, Embedding)),
            tower=vision.vision_footprint(self.checkpoint),
            expert_files={path: files.size_of(path) for path in paths if path.is_file()},
        )

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        """What the self-check must cover, for a trunk of this width."""
        held = self._held_encodings(trunk_bits)
        quantized_again = [self.checkpoint.trunk[name].encoding for name in self.requantized(trunk_bits)]
        per_head = list(dict.fromkeys(encoding for name, encoding in held.items() if self._is_per_head(name)))
        return KernelUse(
            dtype=self._dtype,
            trunk=list(dict.fromkeys(encoding for name, encoding in held.items() if not self._is_per_head(name))),
            unpacked=[*quantized_again, *per_head],
            per_head=per_head,
            experts=list(dict.fromkeys(bank.layout for bank in self.banks.values())),
        )

    def _held_encodings(self, trunk_bits: int | None) -> dict[str, Encoding]:
        linear = (p for p in self._parameters if p.attribute is None and isinstance(p.module, Linear))
        return {p.name: self._weight(p).encoding_at(trunk_bits) for p in linear}

    @abstractmethod
    def _is_per_head(self, name: str) -> bool:
        """Whether the matrix of this name is multiplied by `per_head`."""

    def min_bits(self) -> dict[str, int]:
        """For each matrix that may be stored narrower, by its name in the checkpoint."""
        return {name: getattr(p.module, "min_bits", 8) for name, p in self._stored_matrices()}

    def requantized(self, trunk_bits: int | None) -> dict[str, Encoding]:
        """The matrices that loading at this width would encode anew, and how."""
        weights = {name: self._weight(p) for name, p in self._stored_matrices() if isinstance(p.module, Linear)}
        return {name: new for name, w in weights.items() if (new := w.encoding_at(trunk_bits)) != w.encoding}

    def _stored_matrices(self) -> list[tuple[str, Parameter]]:
        names = {tensor.extents: name for name, tensor in self.checkpoint.trunk.items()}
        return [(names[self._tensors[p.name].extents], p) for p in self._parameters if p.attribute is None]

    def fill(self, trunk_bits: int | None, cache: ExpertCache, progress: Progress) -> nn.Module:
        """Reads the trunk, a tensor at a time, in the order of its files."""
        ordered = sorted(self._parameters, key=lambda p: self._tensors[p.name].extents[:1])
        sizes = [sum(extent.size for extent in self._tensors[p.name].extents) for p in ordered]
        done, total = 0, sum(sizes)
        for parameter, size in zip(ordered, sizes, strict=True):
            (name, module, attribute, _), tensor = parameter, self._tensors[parameter.name]
            is_table = attribute is None and tensor.rows == self.vocab_size
            if is_table and tensor.extents and files.is_blank(tensor.extents[0]):
                raise CheckpointError(
                    f"{tensor.extents[0].path} is unfinished: {name} is all zeros. {files.REDOWNLOAD}"
                )
            if attribute is not None:
                module[attribute] = self.read_small(name, tensor)
                mx.eval(module[attribute])
            elif isinstance(module, Embedding):
                module.look_up = partial(_embedding_rows, tensor)
            else:
                module.hold(
                    trunk.read_matrix(tensor, self._weight(parameter).encoding_at(trunk_bits), self.kernels.unpack)
                )
            if attribute is not None or tensor.rows == self._streamed[0].count:  # a router would hide its NaN
                self._require_finite(parameter)
            done += size
            progress(done, total)
        self.attach(cache)
        return self.network

    def require_finite(self, ids: list[int], routes: dict[int, np.ndarray]) -> None:
        """Of all the weights that a pass used, given its tokens and each layer's routes."""
        for parameter in self._parameters:
            self._require_finite(parameter)
            if isinstance(parameter.module, Embedding) and not _is_finite(parameter.module.look_up(mx.array(ids))):
                raise _not_finite(self._tensors[parameter.name].extents, parameter.name)
        for experts in self._streamed:
            if (number := experts.first_not_finite(routes[experts.layer])) is not None:
                reads = self.banks[experts.layer].record(number).reads
                raise _not_finite(reads, f"expert {number} of layer {experts.layer}")

    def _require_finite(self, parameter: Parameter) -> None:
        name, module, attribute, _ = parameter
        arrays = [module[attribute]] if attribute else module.matrix.parts if isinstance(module, Linear) else []
        if not all(_is_finite(array) for array in arrays if mx.issubdtype(array.dtype, mx.floating)):
            raise _not_finite(self._tensors[name].extents, name)

    def attach(self, cache: ExpertCache) -> dict[int, StreamedExperts]:
        """The routed experts alone, by their layer."""
        for experts in self._streamed:
            experts.attach(cache)
        return {experts.layer: experts for experts in self._streamed}

    def _weight(self, parameter: Parameter) -> TrunkWeight:
        tensor = self._tensors[parameter.name]
        if parameter.attribute is not None:
            return TrunkWeight(tensor.rows, tensor.cols, Dense(mx.float32), None)
        return TrunkWeight(tensor.rows, tensor.cols, trunk.lossless_encoding(tensor), parameter.module.min_bits)

    def _check_trunk(self) -> None:
        folder = self.checkpoint.folder
        for name, _, _, shape in self._parameters:
            if name not in self._tensors:
                raise CheckpointError(
                    f"{folder} lacks the tensor {name}, which its config calls for. {files.REDOWNLOAD}"
                )
            if (tensor := self._tensors[name]).shape != shape:
                raise CheckpointError(
                    f"{tensor.extents[0].path if tensor.extents else folder}: {name} has the shape "
                    f"{list(tensor.shape)}, but the config calls for {list(shape)}. {files.REDOWNLOAD}"
                )
        if unused := sorted(self._tensors.keys() - {p.name for p in self._parameters}):
            raise UnsupportedError(
                f"{folder} has tensors that its config does not call for, such as {unused[0]}. "
                "Ignoring them would run a different model. Restore the model's own config, or choose another build."
            )

    def _bank(self, experts: StreamedExperts) -> Bank:
        bank = self.checkpoint.banks.get(experts.layer)
        if bank is None:
            raise CheckpointError(
                f"{self.checkpoint.folder} has no experts for layer {experts.layer}. {files.REDOWNLOAD}"
            )
        found, wanted = ((b.count, f.inner, f.width) for b, f in ((bank, bank.layout), (experts, experts)))
        if found != wanted:
            raise CheckpointError(
                f"{bank.record(0).reads[0].path}: the experts of layer {experts.layer} have the shape {list(found)}, "
                f"but the config calls for {list(wanted)}. {files.REDOWNLOAD}"
            )
        return bank


def refuse_kv_bits(kv_bits: int | None) -> None:
    """Raises if `kv_bits` was given. An architecture whose cache cannot be quantized calls this."""
    if kv_bits is not None:
        raise UnsupportedError(
            "kv_bits is for the latent cache of Kimi models. For this one, dtype bfloat16 halves the cache."
        )


def _not_finite(extents: tuple[Extent, ...], what: str) -> CheckpointError:
    paths = " or ".join(dict.fromkeys(str(extent.path) for extent in extents))
    return CheckpointError(f"{paths}: {what} has weights that are not finite (NaN or infinite). {files.REDOWNLOAD}")


def _is_finite(array: mx.array) -> bool:
    """By its bits, since MLX is slow at this on a CPU and NumPy has no bfloat16."""
    exponent = {mx.float32: 0x7F800000, mx.bfloat16: 0x7F80, mx.float16: 0x7C00}[array.dtype]
    bits = memory.raw(array).view(f"<u{array.dtype.size}")
    return all(((bits[at : at + 2**22] & exponent) != exponent).all() for at in range(0, len(bits), 2**22))


def _embedding_rows(table: Tensor, ids: mx.array) -> mx.array:
    distinct, where = np.unique(np.array(ids), return_inverse=True)
    rows = trunk.read_rows(table, [range(row, row + 1) for row in distinct.tolist()]).decode()
    return rows[memory.from_numpy(where.reshape(ids.shape))]
