"""Builds one of mlx-lm's MoE networks for a checkpoint, and works out the memory that running it takes."""

from dataclasses import replace

import mlx.core as mx

from mlx_kimi.checkpoint import Checkpoint, Tensor, trunk
from mlx_kimi.configs.common import Keys, text_config
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError
from mlx_kimi.kernels import Kernels
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading.architectures import hosted_costs
from mlx_kimi.loading.architectures.hosted_tensors import HostedTensors
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ActivationCosts
from mlx_kimi.model.hosted.custom_experts import CustomExperts
from mlx_kimi.model.hosted.layers import Head, PerHead
from mlx_kimi.model.hosted.mla import shape_of
from mlx_kimi.model.hosted.model import Hosted
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import Dense

# The names that configs have for the number of experts that a token uses in each layer.
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
# The arrays as wide as the hidden state that exist for every row of a sweep. mlx-lm's layer holds four: its input,
# attention's output, their sum and its norm. A few hold two more. The experts add a copy of their input, and the sums.
_SWEPT_HIDDEN_STATES = 8
_SANITIZE_ARITHMETIC = "sanitize 2"  # Increase this whenever the rounding of derived tensors changes.


class HostedBlueprint(Blueprint):
    """A hosted model (mlx-lm's network, with our experts and kernels) that has no weights yet, and its checkpoint."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype) -> None:
        self._dtype = dtype
        self._derived: dict[str, mx.array] | None = None  # what `sanitize` derived, until it is in the network
        model_type = checkpoint.config.get("model_type")
        if Keys(text_config(checkpoint.config)).count("num_hidden_layers", 1) > len(checkpoint.trunk):
            raise CheckpointError("The model's config has more layers than it has tensors. Restore its own config.")
        try:
            network = Hosted(checkpoint.config)
            self._trace = hosted_costs.trace(network)
            self._sources = HostedTensors(checkpoint, network)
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
        tensors = dict(self._sources.tensors)
        network.replace_modules({name for name, tensor in tensors.items() if tensor.extents}, kernels, dtype)
        if any(len(tensor.shape) == 1 and not tensor.extents for tensor in tensors.values()):  # such as shifted norms
            kernels.network_arithmetic = f"{kernels.network_arithmetic} {_SANITIZE_ARITHMETIC}".strip()
        for experts in network.modules():
            if isinstance(experts, CustomExperts) and model_type == "gpt_oss":
                fused = f"model.layers.{experts.layer}.mlp.experts.gate_up_proj"
                experts.is_interleaved = bool({fused, f"{fused}.weight"} & checkpoint.expert_shapes.keys())
        modules = network.inner.named_modules()
        self._per_head_names = {f"{path}.weight" for path, module in modules if isinstance(module, PerHead)}
        for name in self._per_head_names:
            tensors[name] = replace(tensors[name], shape=(tensors[name].rows, tensors[name].cols))
        super().__init__(checkpoint, network, network.inner, tensors, kernels)

    def _is_drafting(self, layer: int) -> bool:
        return 0 <= layer - len(self.network.inner.layers) < max(1, self._sources.num_drafting)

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
        if experts.custom_hidden:  # Each expert's output and its bias, and the activation's steps, are arrays too.
            hidden_states += 2 * self.top_k * experts.width
            expert_mlp += 5 * experts.inner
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
        if tensor.extents:
            array = trunk.read_array(tensor)
        else:
            self._derived = self._derived or self._sources.derive()
            array = self._derived.pop(name)
        may_cast = getattr(self.network.inner, "cast_predicate", lambda _: True)
        return mx.contiguous(array.astype(self._dtype if may_cast(name) else mx.float32))
