"""A reference implementation of Kimi's text model in float64 NumPy. It shares no code with mlx_kimi, not even readers.

In the equations, `c` is the config and `w(name)` looks up one of a module's weights.
"""

import json
import math

import mlx.core as mx
import numpy as np
from synthetic import expert_shapes, moe_layers

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def read(folder):
    """Returns the text config and all the dequantized weights of a release or a container."""
    config, weights = (_read_container if (folder / "manifest.json").exists() else _read_release)(folder)
    return config, {name.removeprefix("language_model."): value for name, value in weights.items()}


def _read_release(folder):
    config = json.loads((folder / "config.json").read_text())
    stored = {}
    for shard in folder.glob("model*.safetensors"):
        stored |= {name: np.array(array.astype(mx.float32), float) for name, array in mx.load(str(shard)).items()}
    for name in [name for name in stored if name.endswith("_packed")]:
        packed, scales = stored.pop(name).astype(int), stored.pop(name.replace("_packed", "_scale"))
        values = E2M1[np.stack([packed % 16, packed // 16], axis=-1)].reshape(len(packed), -1)
        stored[name.removesuffix("_packed")] = values * 2.0 ** (scales.repeat(32, axis=1) - 127)
    return config.get("text_config", config), stored


def _integers(data, bits):
    """Unpacks fields of `bits` bits along the last axis, least significant first."""
    stream = np.unpackbits(data, axis=-1, bitorder="little")
    return stream.reshape(*data.shape[:-1], -1, bits) @ (1 << np.arange(bits))


def _read_container(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    config, quant = manifest["config"], manifest["expert_quant"]
    trunk = np.fromfile(folder / "trunk.bin", np.uint8)
    weights = {}
    for entry in manifest["trunk"]:
        data, shape = trunk[entry["off"] :][: entry["bytes"]], entry["shape"]
        if entry["fmt"] == 0:
            weights[entry["name"]] = data.view(np.float32).reshape(shape).astype(float)
            continue
        bits = {2: 8, 3: 4, 7: 3}[entry["fmt"]]
        rows = np.prod(shape[:-1])
        split = entry["scale_off"] - entry["off"]
        codes, scales = data[:split].reshape(rows, -1), data[split:].view(np.float16).reshape(rows, -1)
        if bits == 8:
            q = codes.view(np.int8)
        else:
            q = _integers(codes[:, : 16 * bits * scales.shape[1]], bits) - 2 ** (bits - 1)
        weights[entry["name"]] = (q * scales.astype(float).repeat(128, axis=1))[:, : shape[-1]].reshape(shape)
    stages = quant["stages"]
    books = np.fromfile(folder / "codebooks.bin", np.float16).reshape(-1, 1 + quant["entries"], 8)[:, 1:].astype(float)
    for layer, bank in manifest["layers"].items():
        for expert, record in enumerate(np.fromfile(folder / bank["file"], np.uint8).reshape(bank["experts"], -1)):
            offsets = record[20:36].view(np.uint32)
            scales = record[offsets[3] :].view(np.float16).astype(float)
            for m, (name, (rows, cols)) in enumerate(expert_shapes(config).items()):
                blocks = record[offsets[m] : offsets[m + 1]].reshape(math.ceil(rows / 64), cols // 8, 64, -1)
                index = _integers(blocks, quant["index_bits"]).swapaxes(1, 2).reshape(-1, cols // 8, stages)[:rows]
                matrix = books[bank["codebook_base"] + m * stages + np.arange(stages), index].sum(axis=2)
                key = f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight"
                weights[key] = matrix.reshape(rows, cols) * scales[:rows, None]
                scales = scales[rows:]
    return config, weights


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def rms(x, weight, eps):
    return weight * x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def kda(c, w, x):
    settings, tokens = c["linear_attn_config"], len(x)
    heads, dim = settings["num_heads"], settings["head_dim"]

    def convolved(name):
        taps = w(f"{name}_conv1d")[:, 0].T
        y = np.pad(x @ w(f"{name}_proj").T, [(len(taps) - 1, 0), (0, 0)])
        y = sum(tap * y[j : j + tokens] for j, tap in enumerate(taps))
        return (y * sigmoid(y)).reshape(tokens, heads, dim)

    q, k, v = map(convolved, "qkv")
    q, k = (a / np.sqrt((a * a).sum(axis=-1, keepdims=True) + 1e-6) for a in (q, k))
    z = (x @ w("f_a_proj").T @ w("f_b_proj").T + w("dt_bias")).reshape(tokens, heads, dim)
    rate, bound = np.exp(w("A_log").ravel()[:heads, None]), settings.get("gate_lower_bound")
    g = bound * sigmoid(rate * z) if bound else -rate * np.logaddexp(0, z)
    beta = sigmoid(x @ w("b_proj").T)
    state = np.zeros((heads, dim, dim))
    out = []
    for t in range(tokens):
        state = state * np.exp(g[t])[..., None]
        state += np.einsum("h,hk,hv->hkv", beta[t], k[t], v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        out.append(np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(dim))
    gate = x @ w("g_proj").T if settings.get("use_full_rank_gate") else x @ w("g_a_proj").T @ w("g_b_proj").T
    return (rms(np.array(out), w("o_norm"), c["rms_norm_eps"]).reshape(tokens, -1) * sigmoid(gate)) @ w("o_proj").T


def indexer_mask(c, w, x):
    """Returns K3.1's attention mask: the visible positions that the indexer chooses for each token."""
    indexer = within(w, "indexer")
    latent = rms(x @ w("q_a_proj").T, w("q_a_layernorm"), 1e-6)
    keys = x @ indexer("wk").T
    keys = rms(keys - keys.mean(-1, keepdims=True), indexer("k_norm"), 1e-5) + indexer("k_norm.bias")
    products = (latent @ indexer("wq_b").T).reshape(len(x), -1, keys.shape[1]) @ keys.T
    scores = np.einsum("th,ths->ts", x @ indexer("weights_proj").T / 64, np.maximum(products, 0))
    ranks = np.argsort(np.argsort(np.where(np.tri(len(x)), -scores, np.inf)))
    return (ranks < c["dsa_config"]["index_topk"]) * np.tri(len(x))


def mla(c, w, x):
    tokens, heads, nope, rank = len(x), c["num_attention_heads"], c["qk_nope_head_dim"], c["kv_lora_rank"]
    if c.get("q_lora_rank"):
        q = rms(x @ w("q_a_proj").T, w("q_a_layernorm"), 1e-6) @ w("q_b_proj").T
    else:
        q = x @ w("q_proj").T
    q = q.reshape(tokens, heads, -1).swapaxes(0, 1)
    latent = x @ w("kv_a_proj_with_mqa").T
    kv = (rms(latent[:, :rank], w("kv_a_layernorm"), 1e-6) @ w("kv_b_proj").T).reshape(tokens, heads, -1).swapaxes(0, 1)
    scores = q[..., :nope] @ kv[..., :nope].swapaxes(1, 2) + q[..., nope:] @ latent[:, rank:].T
    mask = indexer_mask(c, w, x) if c.get("dsa_config") else np.tri(tokens)
    weights = softmax(np.where(mask, scores / np.sqrt(q.shape[-1]), -np.inf))
    out = (weights @ kv[..., nope:]).swapaxes(0, 1).reshape(tokens, -1)
    return (out * sigmoid(x @ w("g_proj").T) if c.get("mla_use_output_gate") else out) @ w("o_proj").T


def feed_forward(c, w, x, names=("gate_proj", "up_proj", "down_proj")):
    a, b = x @ w(names[0]).T, x @ w(names[1]).T
    if c["hidden_act"] == "silu":
        return (a * sigmoid(a) * b) @ w(names[2]).T
    first, second = c["activation_situ_beta"], c["activation_situ_linear_beta"]
    return (first * np.tanh(a / first) * sigmoid(a) * second * np.tanh(b / second)) @ w(names[2]).T


def moe(c, w, x):
    scores = sigmoid(x @ w("gate").T)
    latent = c.get("routed_expert_hidden_size")
    chosen = np.argsort(-scores - w("gate.e_score_correction_bias"))[:, : c["num_experts_per_token"]]
    z = x @ w("routed_expert_down_proj").T if latent else x
    y = np.zeros_like(z)
    for t, experts in enumerate(chosen):
        total = scores[t, experts].sum() if c["moe_renormalize"] else 1
        for e in experts:
            output = feed_forward(c, within(w, f"experts.{e}"), z[t], ("w1", "w3", "w2"))
            y[t] += c["routed_scaling_factor"] * scores[t, e] / total * output
    if latent:
        y = rms(y, w("routed_expert_norm"), c["rms_norm_eps"]) if c.get("latent_moe_use_norm") else y
        y = y @ w("routed_expert_up_proj").T
    return y + feed_forward(c, within(w, "shared_experts"), x) if c["num_shared_experts"] else y


def within(w, prefix):
    """Returns the weight lookup of the submodule `prefix`."""
    return lambda name: w(f"{prefix}.{name}")


def logits(c, weights, ids):
    def w(name):
        return weights[name] if name in weights else weights[f"{name}.weight"]

    def attention_residual(site):
        if not block:
            return p
        candidates = np.stack([*saved, p], axis=1)
        scores = rms(candidates, w(f"{site}_norm"), eps) @ w(f"{site}_proj")[0]
        return (softmax(scores)[..., None] * candidates).sum(axis=1)

    block = c.get("attn_res_block_size")
    eps = c["rms_norm_eps"]
    p = w("model.embed_tokens")[np.array(ids)]
    saved = []
    for layer in range(c["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        x = rms(attention_residual(f"{name}.self_attention_res"), w(f"{name}.input_layernorm"), eps)
        if block and layer % block == 0:
            saved.append(p)
            p = 0
        attention = kda if layer + 1 in c["linear_attn_config"]["kda_layers"] else mla
        p = p + attention(c, within(w, f"{name}.self_attn"), x)
        x = rms(attention_residual(f"{name}.mlp_res"), w(f"{name}.post_attention_layernorm"), eps)
        sublayer, prefix = (moe, "block_sparse_moe") if layer in moe_layers(c) else (feed_forward, "mlp")
        p = p + sublayer(c, within(w, f"{name}.{prefix}"), x)
    return rms(attention_residual("model.output_attn_res"), w("model.norm"), eps) @ w("lm_head").T
