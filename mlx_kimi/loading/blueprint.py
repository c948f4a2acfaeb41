"""`Blueprint`: a network that has no weights yet, paired with the checkpoint that will supply them."""

import math
import re
import warnings
from abc import ABC, abstractmethod
from functools import cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.checkpoint import Bank, Checkpoint, Tensor, files, hashes, trunk, waste
from mlx_kimi.checkpoint.watch import FileWatch
from mlx_kimi.configs.common import text_config
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.experts import ExpertCache, StreamedExperts, slot_bytes
from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading import vision
from mlx_kimi.loading.finite import is_finite, not_finite_error
from mlx_kimi.loading.parameters import Parameter, parameters
from mlx_kimi.memplan.footprint import ActivationCosts, ModelFootprint, TrunkWeight
from mlx_kimi.model.layers import Embedding, Linear
from mlx_kimi.quants import Dense, Encoding
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import Progress

# The matrices that make attention's keys and values. Where they serve several heads they are small, yet on Granite they
# cause two thirds of a 4-bit trunk's loss. So there they get 6 bits, which the output head pays for by giving up two.
_SHARED_KEYS_AND_VALUES = re.compile(r".*\.(kv_a_proj_with_mqa|(kv|k|v)_b_proj|embed_q|unembed_out|attn_kv)\.weight")
_KEYS_AND_VALUES = re.compile(r".*\.[kv]_proj\.weight")


class Blueprint(ABC):
    """A network that has no weights yet, checked against a checkpoint's tensor names and shapes.

    Making one reads no weights. The planner takes its `footprint`, and the loader then calls `fill` to read the trunk
    (all weights but the routed experts). Each architecture has a subclass.
    """

    _dtype: mx.Dtype  # the activations' type, which the subclass sets

    def __init__(
        self,
        checkpoint: Checkpoint,
        network: nn.Module,
        root: nn.Module,
        tensors: dict[str, Tensor],
        kernels: Kernels,
    ) -> None:
        """`root` is the part of `network` that parameter names start from. `tensors` has a tensor for each name."""
        self.checkpoint = checkpoint
        self.network = network
        self.kernels = kernels
        self._tensors = tensors
        self._parameters = list(parameters(root))
        expert_layers = (module for module in root.modules() if isinstance(module, StreamedExperts))
        self._expert_layers = sorted(expert_layers, key=lambda module: module.layer)
        self._check_trunk()
        self.banks = {experts.layer: self._checked_bank(experts) for experts in self._expert_layers}
        if unused := [layer for layer in checkpoint.banks if layer not in self.banks and not self._is_drafting(layer)]:
            raise UnsupportedError(f"{checkpoint.folder} has experts in layer {unused[0]}, where its config has none.")

    def _is_drafting(self, layer: int) -> bool:
        """Whether a layer comes after the network's last, for multi-token prediction. Its experts are left out."""
        return False

    @abstractmethod
    def costs(self) -> ActivationCosts:
        """Returns the memory that running this network takes beside its weights."""

    @property
    @abstractmethod
    def top_k(self) -> int:
        """The number of routed experts that a token uses in each layer."""

    @abstractmethod
    def _is_per_head(self, name: str) -> bool:
        """Returns whether the named matrix stacks one matrix for each head, as the `per_head` kernel needs."""

    def read_array(self, name: str, tensor: Tensor) -> mx.array:
        """Reads a parameter that is a plain array, such as a norm's weight. A subclass may check or convert it."""
        return trunk.read_array(tensor)

    @cached_property
    def vocab_size(self) -> int:
        names = ("embed_tokens.weight", "embeddings.weight")
        return next(parameter.shape[0] for parameter in self._parameters if parameter.name.endswith(names))

    def footprint(self) -> ModelFootprint:
        """Returns the memory, disk and arithmetic that this model needs, for the planner."""
        config = text_config(self.checkpoint.config)
        max_context = config.get("max_position_embeddings") or config.get("model_max_length")
        banks = self.banks.values()
        slot_sizes = sorted(map(slot_bytes, banks), reverse=True)
        expert_paths = sorted({bank.record(0).reads[0].path for bank in banks})
        other_tensors = [*self.checkpoint.trunk.values(), *self.checkpoint.vision.values()]
        expert_disk_bytes = sum(bank.count * _expert_bytes(bank) for bank in banks)

        weights = []
        table_weights = 0
        for parameter in self._parameters:
            if isinstance(parameter.module, Embedding):  # An embedding table stays on disk.
                table_weights += math.prod(parameter.shape)
            else:
                weights.append(self._weight(parameter))
        # Codebooks are held both as stored, in float16, and as float32. That takes as much as three float16 copies.
        codebook_values = sum(codebook.size for bank in banks for codebook in bank.codebooks)
        weights.append(TrunkWeight(3, codebook_values, Dense(mx.float16), None))

        return ModelFootprint(
            weights=tuple(weights),
            costs=self.costs(),
            vocab_size=self.vocab_size,
            longest_context=max_context if isinstance(max_context, int) else 0,
            layers=len(banks),
            experts=max(bank.count for bank in banks),
            top_k=self.top_k,
            layout=max(banks, key=_expert_bytes).layout,
            expert_bytes=sum(map(_expert_bytes, banks)) // len(banks),
            slot_bytes=slot_sizes[0],
            smaller_slots=tuple(size for size in slot_sizes if size < slot_sizes[0]),
            convertible=is_kimi(self.checkpoint.config) and self.checkpoint.entry is None,
            disk_bytes=sum(map(_stored_bytes, other_tensors)) + expert_disk_bytes,
            table_weights=table_weights,
            tower=vision.vision_footprint(self.checkpoint),
            expert_files={path: files.size_of(path) for path in expert_paths if path.is_file()},
        )

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        """Returns the encodings and shapes that the kernels will meet, which the self-check at load must cover."""
        whole: list[Encoding] = []
        per_head: list[Encoding] = []
        for parameter in self._parameters:
            if parameter.is_matrix and isinstance(parameter.module, Linear):
                encodings = per_head if self._is_per_head(parameter.name) else whole
                encodings.append(self._weight(parameter).encoding_at(trunk_bits))
        per_head = list(dict.fromkeys(per_head))
        dequantized_at_load = [self.checkpoint.trunk[name].encoding for name in self.requantized(trunk_bits)]
        return KernelUse(
            dtype=self._dtype,
            trunk=list(dict.fromkeys(whole)),
            unpacked=[*dequantized_at_load, *per_head],
            per_head=per_head,
            experts=list(dict.fromkeys(bank.layout for bank in self.banks.values())),
        )

    def matrices(self) -> dict[str, TrunkWeight]:
        """Describes each matrix that may be quantized, by its name in the checkpoint."""
        weights = {}
        for name, parameter in self._stored_matrices():
            tensor = self._tensors[parameter.name]
            is_linear = isinstance(parameter.module, Linear)
            table = TrunkWeight(tensor.rows, tensor.cols, tensor.encoding, 8)
            weights[name] = self._weight(parameter) if is_linear else table
        return weights

    def linear_paths(self) -> dict[str, str]:
        """Returns the name in the checkpoint of each linear layer's matrix, by the layer's path in the network."""
        names = {id(parameter.module): name for name, parameter in self._stored_matrices()}
        modules = self.network.named_modules()
        return {
            path: names[id(module)] for path, module in modules if isinstance(module, Linear) and id(module) in names
        }

    def requantized(self, trunk_bits: int | None) -> dict[str, Encoding]:
        """Returns the new encoding of each matrix that loading with `trunk_bits` would quantize, by checkpoint name."""
        new_encodings = {}
        for name, parameter in self._stored_matrices():
            if isinstance(parameter.module, Linear):
                weight = self._weight(parameter)
                encoding = weight.encoding_at(trunk_bits)
                if encoding != weight.encoding:
                    new_encodings[name] = encoding
        return new_encodings

    def _stored_matrices(self) -> list[tuple[str, Parameter]]:
        """Returns each matrix with its name in the checkpoint, which can differ from its name in the network."""
        names = {tensor.extents: name for name, tensor in self.checkpoint.trunk.items()}
        matrices = (parameter for parameter in self._parameters if parameter.is_matrix)
        return [(names[self._tensors[parameter.name].extents], parameter) for parameter in matrices]

    def fill(self, trunk_bits: int | None, cache: ExpertCache, progress: Progress) -> nn.Module:
        """Reads the trunk into the network, connects its expert layers to `cache`, and returns the network.

        Tensors are read one at a time, in the order that they have in the files.
        """
        ordered = sorted(self._parameters, key=lambda parameter: self._tensors[parameter.name].extents[:1])
        total_bytes = sum(_stored_bytes(self._tensors[parameter.name]) for parameter in ordered)
        done_bytes = 0
        for parameter in ordered:
            self._read_parameter(parameter, trunk_bits, cache.store.watch)
            done_bytes += _stored_bytes(self._tensors[parameter.name])
            progress(done_bytes, total_bytes)
        self._check_unread()
        self.attach(cache)
        return self.network

    def _check_unread(self) -> None:
        """Checks the checksums that reading the parameters did not: the codebooks', and the embedding table's."""
        in_memory = (parameter for parameter in self._parameters if not isinstance(parameter.module, Embedding))
        checked = {self._tensors[parameter.name].checksum for parameter in in_memory}
        checked |= {tensor.checksum for tensor in self.checkpoint.vision.values()}  # as the first image loads them
        for checksum in self.checkpoint.checksums():
            if checksum not in checked:
                hashes.require_checksum(checksum)

    def _read_parameter(self, parameter: Parameter, trunk_bits: int | None, watch: FileWatch) -> None:
        name, module, attribute, _ = parameter
        tensor = self._tensors[name]
        if parameter.is_matrix and not tensor.checksum and trunk.is_blank(tensor):
            message = f"{tensor.extents[0].path} is unfinished: {name} is all zeros. {files.REDOWNLOAD}"
            if tensor.rows == self.vocab_size:
                raise CheckpointError(message)
            warnings.warn(message, stacklevel=2)  # An edited model may lack such a matrix on purpose.
        if not parameter.is_matrix:
            module[attribute] = self.read_array(name, tensor)
            mx.eval(module[attribute])
        elif isinstance(module, Embedding):
            module.look_up = partial(_embedding_rows, tensor, watch)
        else:
            encoding = self._weight(parameter).encoding_at(trunk_bits)
            module.set_matrix(trunk.read_matrix(tensor, encoding, self.kernels.unpack))
        # A NaN in most matrices shows up in the logits, and is traced then. One in a router would not, so check it now.
        may_be_router = tensor.rows == self._expert_layers[0].count
        if not parameter.is_matrix or may_be_router:
            self._require_finite(parameter)

    def require_finite(self, ids: list[int], routes: dict[int, np.ndarray]) -> None:
        """Raises an error that names the file, if any weight that a forward pass used is NaN or infinite.

        `ids` has the tokens of that pass, and `routes` has the experts that they chose, by layer.
        """
        for parameter in self._parameters:
            self._require_finite(parameter)
            if isinstance(parameter.module, Embedding) and not is_finite(parameter.module.look_up(mx.array(ids))):
                raise not_finite_error(self._tensors[parameter.name].extents, parameter.name)
        for experts in self._expert_layers:
            expert = experts.first_not_finite(routes[experts.layer])
            if expert is not None:
                reads = self.banks[experts.layer].record(expert).reads
                raise not_finite_error(reads, f"expert {expert} of layer {experts.layer}")

    def _require_finite(self, parameter: Parameter) -> None:
        name, module, attribute, _ = parameter
        if attribute:
            arrays = [module[attribute]]
        elif isinstance(module, Linear):
            arrays = list(module.matrix.parts)
        else:  # An embedding table is not in memory.
            return
        if not all(is_finite(array) for array in arrays if mx.issubdtype(array.dtype, mx.floating)):
            raise not_finite_error(self._tensors[name].extents, name)

    def fill_experts(self, cache: ExpertCache) -> dict[int, StreamedExperts]:
        """Prepares only the layers of routed experts, for a machine that runs nothing else."""
        within_experts = {id(module) for experts in self._expert_layers for module in experts.modules()}
        for parameter in self._parameters:
            if id(parameter.module) in within_experts:
                self._read_parameter(parameter, None, cache.store.watch)
        for bank in self.banks.values():
            if bank.codebooks_checksum:
                hashes.require_checksum(bank.codebooks_checksum)
        return self.attach(cache)

    def attach(self, cache: ExpertCache) -> dict[int, StreamedExperts]:
        """Connects the layers of routed experts to `cache`, and returns them by layer index."""
        for experts in self._expert_layers:
            experts.attach(cache)
        return {experts.layer: experts for experts in self._expert_layers}

    def _weight(self, parameter: Parameter) -> TrunkWeight:
        """Describes a parameter for the planner. One that is not a matrix counts as float32, and is never quantized."""
        tensor = self._tensors[parameter.name]
        if not parameter.is_matrix:
            return TrunkWeight(tensor.rows, tensor.cols, Dense(mx.float32), None)
        weight = TrunkWeight(tensor.rows, tensor.cols, trunk.lossless_encoding(tensor), parameter.module.min_bits)
        is_grouped = _KEYS_AND_VALUES.fullmatch(parameter.name) and tensor.rows < tensor.cols
        if not (is_grouped or _SHARED_KEYS_AND_VALUES.fullmatch(parameter.name) or tensor.rows == self.vocab_size):
            return weight
        is_converted = any(extent.path.name == waste.TRUNK for extent in tensor.extents)  # Its bits are chosen already.
        return weight._replace(bits_in_4_bit_trunk=8 if is_converted else 6)

    def _check_trunk(self) -> None:
        """Raises unless the checkpoint has exactly the tensors that the network needs, in the right shapes."""
        folder = self.checkpoint.folder
        faults = []
        for name, _, _, shape in self._parameters:
            if name not in self._tensors:
                faults.append(f"{folder} lacks the tensor {name}, which its config calls for.")
            elif (tensor := self._tensors[name]).shape != shape:
                faults.append(
                    f"{tensor.extents[0].path if tensor.extents else folder}: {name} has the shape "
                    f"{list(tensor.shape)}, but the config calls for {list(shape)}."
                )
        if faults:
            first, *others = (CheckpointError(f"{fault} {files.MISMATCH}") for fault in faults)
            first.others = tuple(others)
            raise first
        if unused := sorted(self._tensors.keys() - {parameter.name for parameter in self._parameters}):
            raise UnsupportedError(
                f"{folder} has tensors that its config does not call for, such as {unused[0]}. "
                "Ignoring them would run a different model. Restore the model's own config, or choose another build."
            )

    def _checked_bank(self, experts: StreamedExperts) -> Bank:
        """Returns the checkpoint's experts for this layer. Raises if they are missing or have the wrong shape."""
        bank = self.checkpoint.banks.get(experts.layer)
        if bank is None:
            raise CheckpointError(
                f"{self.checkpoint.folder} has no experts for layer {experts.layer}. {files.MISMATCH}"
            )
        found = (bank.count, bank.layout.inner, bank.layout.width)
        wanted = (experts.count, experts.inner, experts.width)
        if found != wanted:
            raise CheckpointError(
                f"{bank.record(0).reads[0].path}: the experts of layer {experts.layer} have the shape {list(found)}, "
                f"but the config calls for {list(wanted)}. {files.MISMATCH}"
            )
        return bank


def refuse_kv_bits(kv_bits: int | None) -> None:
    """Raises if `kv_bits` was given. An architecture whose cache cannot be quantized calls this."""
    if kv_bits is not None:
        raise UnsupportedError(
            "kv_bits is for the latent cache of Kimi models. For this one, dtype bfloat16 halves the cache."
        )


def _expert_bytes(bank: Bank) -> int:
    """Returns the most bytes that are read for one of a layer's experts."""
    return bank.max_bytes_and_reads()[0]


def _stored_bytes(tensor: Tensor) -> int:
    return sum(extent.size for extent in tensor.extents)


def _embedding_rows(table: Tensor, watch: FileWatch, ids: mx.array) -> mx.array:
    """Reads the embeddings of `ids` from the table on disk. A token that repeats is read only once."""
    distinct_ids, inverse = np.unique(np.array(ids), return_inverse=True)
    rows = trunk.read_rows(table, [range(row, row + 1) for row in distinct_ids.tolist()]).decode()
    watch.require_unchanged(piece.path for extent in table.extents for piece in files.pieces(extent))
    return rows[memory.from_numpy(inverse.reshape(ids.shape))]
