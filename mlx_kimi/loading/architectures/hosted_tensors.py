"""Matches a checkpoint's tensors with the parameters of one of mlx-lm's networks.

mlx-lm's `sanitize` renames and rearranges a checkpoint's tensors. Running it on lazy placeholders shows which tensors
it passes through unchanged, and those are read straight from the files. The few that it derives from others, such as
DeepSeek's absorbed projections, are computed at load.

Each tensor is used once, or is left out by `sanitize` or by a rule here, or makes the blueprint refuse the checkpoint.
"""

import re

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchGLU

from mlx_kimi.checkpoint import Checkpoint, Tensor, trunk
from mlx_kimi.checkpoint.release import DRAFTING_BLOCK, LAYER_PREFIX
from mlx_kimi.configs.common import Keys, text_config
from mlx_kimi.model.hosted.custom_experts import PROJECTIONS
from mlx_kimi.model.hosted.model import Hosted
from mlx_kimi.quants import Dense

_OTHER_MODALITY = re.compile(
    r"(?:model\.)?(?:visual|vision_(?:tower|model|embedder)|multi_modal_projector|patch_merge_mlp|audio_tower"
    r"|embed_(?:audio|vision))\..+"
)
_IN_LAYER = re.compile(LAYER_PREFIX + ".+")


class HostedTensors:
    """`tensors` has the checkpoint's trunk under the network's names. A derived tensor has no extents."""

    def __init__(self, checkpoint: Checkpoint, network: Hosted) -> None:
        self._network = network
        self._stored = _with_prefix(checkpoint.trunk, network)
        self._expert_shapes = checkpoint.expert_shapes
        self._num_layers = len(network.inner.layers)
        self.num_drafting = Keys(text_config(checkpoint.config)).count("num_nextn_predict_layers", 0, minimum=0)
        modules = dict(network.inner.named_modules())
        is_tied = not any(path.rpartition(".")[2] == "lm_head" for path in modules)
        streamed = [path for path, module in modules.items() if isinstance(module, SwitchGLU)]
        expert_matrices = {
            f"{path}.{name}{end}" for path in streamed for name in PROJECTIONS for end in ("", ".weight")
        }

        placeholders = {name: mx.zeros(tensor.shape) for name, tensor in self._stored.items()}
        stored_names = {id(placeholder): name for name, placeholder in placeholders.items()}
        self.tensors: dict[str, Tensor] = {}
        self._unchanged: set[str] = set()
        for name, array in self._sanitize(placeholders).items():
            is_copy_of_embedding = is_tied and name in ("lm_head.weight", "language_model.lm_head.weight")
            if is_copy_of_embedding or self._is_left_out(name):
                continue
            if id(array) in stored_names:
                self.tensors[name] = self._stored[stored_names[id(array)]]
                self._unchanged.add(stored_names[id(array)])
            elif name not in expert_matrices:
                self.tensors[name] = Tensor(array.shape, Dense(mx.float32), ())

    def derive(self) -> dict[str, mx.array]:
        """Runs `sanitize` again with real weights, and returns the tensors that it derives."""
        names = [name for name, tensor in self.tensors.items() if not tensor.extents]
        if not names:
            return {}
        weights = {}
        for name, tensor in self._stored.items():
            is_source = name not in self._unchanged and not self._is_left_out(name)
            weights[name] = _read_as_stored(tensor) if is_source else mx.zeros(tensor.shape)
        sanitized = self._sanitize(weights)
        return {name: sanitized[name] for name in names}

    def _is_left_out(self, name: str) -> bool:
        """Whether a tensor is for drafting, which a layer after the last may be too, or for images or sound."""
        if in_layer := _IN_LAYER.fullmatch(name):
            return 0 <= int(in_layer[1]) - self._num_layers < self.num_drafting
        return bool(DRAFTING_BLOCK.fullmatch(name) or _OTHER_MODALITY.fullmatch(name))

    def _sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Runs the model's `sanitize`. It is shown the routed experts, from which some tell a release from MLX's."""
        experts: dict[str, mx.array] = {}
        for name, shape in self._expert_shapes.items():
            if "*" in name:
                experts |= dict.fromkeys((name.replace("*", str(i)) for i in range(shape[0])), mx.zeros(shape[1:]))
            else:
                experts[name] = mx.zeros(shape)
        sanitized = getattr(self._network.inner, "sanitize", dict)(weights | experts)
        untouched = set(map(id, experts.values()))
        return {name: array for name, array in sanitized.items() if id(array) not in untouched}


def _read_as_stored(tensor: Tensor) -> mx.array:
    """Keeps a float tensor's type, so that any arithmetic in `sanitize` rounds as it does in mlx-lm."""
    array = trunk.read_array(tensor)
    return array.astype(tensor.encoding.dtype) if isinstance(tensor.encoding, Dense) else array


def _with_prefix(tensors: dict[str, Tensor], network: Hosted) -> dict[str, Tensor]:
    """Gives back the "language_model." that a `Checkpoint` drops from names, if the network's names have it."""
    if "language_model" not in network.inner or any(name.startswith("model.language_model.") for name in tensors):
        return tensors
    return {
        f"language_model.{name}" if name.startswith(("model.", "lm_head.")) else name: tensor
        for name, tensor in tensors.items()
    }
