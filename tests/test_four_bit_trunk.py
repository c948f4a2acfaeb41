"""Which matrices of a 4-bit trunk get more bits, the search for their scales, and what earlier trunks keep."""

import json

import numpy as np
import pytest
from hosted_models import write
from support import IDS, logits, reported
from test_convert import decoded, relative

import mlx_kimi
from mlx_kimi.convert import rounding
from mlx_kimi.convert.conversion import RunOptions, convert
from mlx_kimi.convert.settings import Settings
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import Affine, Symmetric

TEXT = "the rain in spain stays mainly in the plain, 1234567890. " * 9


def bits_by_kind(model):
    layers = ((path, module) for path, module in model.network.named_modules() if isinstance(module, Linear))
    return {path.rpartition(".")[2]: getattr(module.encoding, "bits", None) for path, module in layers}


def test_keys_and_values_take_the_heads_bits(tmp_path, tiny, load):
    hosted = bits_by_kind(load(write(tmp_path, "qwen3_moe", head_dim=16), trunk_bits=4)[0])
    assert [hosted[name] for name in ("q_proj", "k_proj", "v_proj", "o_proj", "lm_head")] == [4, 6, 6, 4, 6]
    kimi = bits_by_kind(load(tiny("k3"), trunk_bits=4)[0])
    assert [kimi[name] for name in ("kv_a_proj_with_mqa", "kv_b_proj", "v_proj", "gate")] == [6, 6, 4, 8]
    assert bits_by_kind(load(tiny("k3"), trunk_bits=5)[0])["lm_head"] == 8


@pytest.mark.parametrize("name", ["kimi-k3", "kimi-linear", "glm-5.2", "deepseek-v4"])
def test_that_adds_under_a_hundredth_to_a_published_trunk(name):
    weights = mlx_kimi.plan(name, ram=512).footprint.weights
    plain = sum(weight._replace(bits_in_4_bit_trunk=None).nbytes(4) for weight in weights)
    assert sum(weight.nbytes(4) for weight in weights) < 1.01 * plain


@pytest.mark.parametrize("encoding", [Affine(4, 64), Symmetric(4)])
def test_the_search_lowers_the_error_of_the_outputs(encoding):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((60, 256), np.float32) / 50
    weights[0], weights[1] = 0, 0.25
    sizes = np.exp(rng.standard_normal(256, np.float32))
    x = sizes[:, None] * rng.standard_normal((256, 500))

    def output_error(importance):
        if isinstance(encoding, Affine):
            parts = rounding.to_affine(weights, encoding, importance)
        else:
            parts = rounding.to_symmetric(weights, 4, True, importance)
        result = np.array(decoded(encoding, weights.shape, parts))
        assert np.allclose(result[:2], weights[:2], atol=1e-3)
        return relative(result[2:] @ x, weights[2:] @ x)

    assert output_error(sizes**2) < 0.95 * output_error(np.ones(256, np.float32)) < 0.1


def test_a_calibrated_trunk_is_closer_and_has_its_own_state(scratch_copy, load, tmp_path):
    source, state = scratch_copy("k3"), tmp_path / "state"
    (tmp_path / "text").write_text(TEXT)

    def kl():
        return mlx_kimi.evaluate(source, TEXT[:200], reference=source, trunk_bits=4)["kl_divergence"]

    before = kl()
    mlx_kimi.generate(*load(source, trunk_bits=4), IDS, 1, prompt_cache_file=state)
    reported("convert", "--model", source, "--out", source / "trunk", "--trunk-only", "--calibrate", tmp_path / "text")
    assert kl() < before
    with pytest.warns(UserWarning, match="other arithmetic"):
        step = next(mlx_kimi.stream_generate(*load(source, trunk_bits=4), IDS, 1, prompt_cache_file=state))
    assert step.cached_tokens == 0


def test_a_conversion_is_finished_by_the_method_that_began_it(tiny, tmp_path, load):
    earlier = Settings("mxfp4", trunk_method=1)
    convert(str(tiny("brief")), tmp_path / "whole", earlier, RunOptions())
    convert(str(tiny("brief")), tmp_path / "resumed", earlier, RunOptions(layers=[1]))
    journal = tmp_path / "resumed/.conversion/journal.json"
    state = json.loads(journal.read_text())
    del state["settings"]["trunk_method"]  # as in version 0.1.0
    journal.write_text(json.dumps(state))
    for name in ("resumed", "new"):
        reported("convert", "--model", tiny("brief"), "--out", tmp_path / name, "--experts", "mxfp4")
    whole, resumed, new = (logits(load(tmp_path / name)[0], IDS) for name in ("whole", "resumed", "new"))
    assert np.array_equal(whole, resumed) and not np.array_equal(whole, new)
