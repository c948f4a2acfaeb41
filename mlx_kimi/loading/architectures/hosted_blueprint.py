"""Builds one of mlx-lm's MoE networks for a checkpoint, and works out the memory that running it takes."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.checkpoint import Checkpoint, Tensor, trunk
from mlx_kimi.configs.common import Keys, text_config
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError
from mlx_kimi.experts import ExpertCache
from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading.architectures import hosted_costs
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ActivationCosts
from mlx_kimi.model.hosted.mla import shape_of
from mlx_kimi.model.hosted.model import Head, Hosted, PerHead
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import Dense
from mlx_kimi.utils.units import Progress

# The names that configs have for the number of experts that a token uses in each layer.
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
# The arrays as wide as the hidden state that exist for every row of a sweep. mlx-lm's layer holds four: its input,
# attention's output, their sum and its norm. A few hold two more. The experts add a copy of their input, and the sums.
_SWEPT_HIDDEN_STATES = 8


class HostedBlueprint(Blueprint):
    """A hosted model (mlx-lm's network, with our experts and kernels) that has no weights yet, and its checkpoint.

    mlx-lm's `sanitize` renames and rearranges a checkpoint's tensors. Running it on lazy placeholders shows which
    tensors it passes through unchanged, and those are read straight from the files. The few that it derives from
    others, such as DeepSeek's absorbed projections, are computed at load.
    """

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype) -> None:
        self._dtype = dtype
        self._derived: dict[str, mx.array] = {}  # the tensors that `sanitize` derived, until they are in the network
        self._placeholders = {name: mx.zeros(tensor.shape) for name, tensor in checkpoint.trunk.items()}
        model_type = checkpoint.config.get("model_type")
        if Keys(text_config(checkpoint.config)).count("num_hidden_layers", 1) > len(checkpoint.trunk):
            raise CheckpointError("The model's config has more layers than it has tensors. Restore its own config.")
        try:
            network = Hosted(checkpoint.config)
            self._trace = hosted_costs.trace(network)
            sanitized = _sanitize(network, self._placeholders)
        except Error:
            raise
        except Exception as error:  # mlx-lm does not validate the config, so it can raise anything.
            raise UnsupportedError(
                f"mlx-lm cannot build a {model_type} model from {checkpoint.folder}: {type(error).__name__}: {error}"
            ) from error
        if not checkpoint.banks:
            raise UnsupportedError(
                f"{checkpoint.folder} has no routed experts that mlx_kimi can stream. Run it with mlx-lm."
            )
        if not any(path.endswith("lm_head") for path, _ in network.named_modules()):
            sanitized.pop("lm_head.weight", None)  # The head is tied to the embedding, so this is only a copy.
        placeholder_names = {id(placeholder): name for name, placeholder in self._placeholders.items()}
        tensors = {}
        stored_names = {}  # the checkpoint's name for each tensor that `sanitize` left unchanged, by the network's name
        for name, array in sanitized.items():
            if id(array) in placeholder_names:
                stored_names[name] = placeholder_names[id(array)]
                tensors[name] = checkpoint.trunk[stored_names[name]]
            else:  # A derived tensor has no bytes in any file.
                tensors[name] = Tensor(array.shape, Dense(mx.float32), ())
        self._unchanged_names = set(stored_names.values())
        network.replace_modules(set(stored_names), kernels, dtype)
        modules = network.inner.named_modules()
        self._per_head_names = {f"{path}.weight" for path, module in modules if isinstance(module, PerHead)}
        for name in self._per_head_names:
            tensors[name] = replace(tensors[name], shape=(tensors[name].rows, tensors[name].cols))
        super().__init__(checkpoint, network, network.inner, tensors, kernels)

    @property
    def top_k(self) -> int:
        config = text_config(self.checkpoint.config)
        for key in _TOP_K_KEYS:
            if isinstance(config.get(key), int):
                return config[key]
        return self._expert_layers[0].count  # The config does not say, so assume the worst: all of them.

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        use = replace(super().kernel_use(trunk_bits), head_widths=self._trace.head_widths)
        if not self.network.mla_modules:
            return use
        shape = shape_of(self.network.mla_modules[0])
        floats = [Dense(self._dtype)]  # the encoding of the caches, and of projections that were computed at load
        return replace(
            use,
            trunk=list(dict.fromkeys([*use.trunk, *floats])) if self.network.indexers else use.trunk,
            per_head=use.per_head or floats,
            head_widths=(shape.key_width + shape.shared_width, shape.value_width),
            latents=(shape.rank, shape.rank + shape.shared_width),
            latent_cache=floats[0],
        )

    def _is_per_head(self, name: str) -> bool:
        return name in self._per_head_names

    def costs(self) -> ActivationCosts:
        network, traced = self.network, self._trace
        layers = len(network.inner.layers)
        per_token = traced.values_per_token * self._dtype.size
        per_token += per_token // layers  # One layer's cache at a time is copied as it grows.
        state = traced.state_bytes + traced.window_values * self._dtype.size
        recurrent_layers = sum(opener is not None for opener in network.openers)

        # The floats that each token of a block holds.
        experts = self._expert_layers[0]
        hidden_states = (2 * self.top_k + 6) * experts.width  # mostly its experts' outputs, before and after weighting
        expert_mlp = 3 * experts.inner  # the gate, the up projection and their product
        linear_layers = [module for module in network.modules() if isinstance(module, Linear)]
        widest_output = max(layer.rows for layer in linear_layers if not isinstance(layer, Head | PerHead))

        logits = 4 * FLOAT32_BYTES * self.vocab_size  # with the copies that sampling makes
        next_state = 2 * state // max(1, recurrent_layers)  # A layer makes its next state, and then a copy of that.
        costs = ActivationCosts(
            state=state,
            per_token=per_token,
            per_token_at_8_bits=0,
            per_row=FLOAT32_BYTES * (hidden_states + expert_mlp + 4 * widest_output),
            per_sweep_row=FLOAT32_BYTES * _SWEPT_HIDDEN_STATES * experts.width if network.can_sweep else 0,
            per_score=0,
            per_block_row=0,
            workspace=logits + next_state,
            attention_flops=0,
            per_draft_row=FLOAT32_BYTES * recurrent_layers * experts.width,  # Each such layer keeps its input.
        )
        if network.mla_modules:
            costs = hosted_costs.with_mla(costs, network, self._dtype)
        else:
            costs = hosted_costs.with_plain_attention(costs, traced, text_config(self.checkpoint.config))
        return costs._replace(per_token_at_8_bits=costs.per_token)

    def read_array(self, name: str, tensor: Tensor) -> mx.array:
        """Returns a plain parameter in the activations' type, or in float32 if mlx-lm's model forbids casting it."""
        array = trunk.read_array(tensor) if tensor.extents else self._derived.pop(name)
        may_cast = getattr(self.network.inner, "cast_predicate", lambda _: True)
        return mx.contiguous(array.astype(self._dtype if may_cast(name) else mx.float32))

    def fill(self, trunk_bits: int | None, cache: ExpertCache, progress: Progress) -> nn.Module:
        """Runs `sanitize` again with real weights for the tensors that it derives, and then reads the trunk."""
        derived_names = {name for name, tensor in self._tensors.items() if not tensor.extents}
        if derived_names:
            sources = {
                name: trunk.read_array(tensor)
                for name, tensor in self.checkpoint.trunk.items()
                if name not in self._unchanged_names
            }
            sanitized = _sanitize(self.network, self._placeholders | sources)
            self._derived = {name: sanitized[name] for name in derived_names}
            del sources, sanitized
        return super().fill(trunk_bits, cache, progress)


def _sanitize(network: Hosted, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Runs the model's `sanitize`, if it has one, on a copy of `weights`, since some models change their argument."""
    if not hasattr(network.inner, "sanitize"):
        return dict(weights)
    return network.inner.sanitize(dict(weights))
