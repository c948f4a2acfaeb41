"""`score`, `record`, `evaluate` and `top_logprobs`, against plain forward passes and mlx-lm's own modules."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import synthetic_gguf
from gguf_models import MODELS
from hosted_models import CONFIGS, MORE, OTHERS, write
from support import IDS, TOLERANCE, error, logits, passes, reported

import mlx_kimi

QUICK = ("k3", "deepseek4", "glm", "qwen3_next", "gpt_oss")
ARCHITECTURES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in ("k3", "linear", *MODELS, *CONFIGS, *OTHERS, *MORE)
    if name != "muse_spark"  # which needs a GPU
]


@pytest.fixture
def path_of(tiny, tmp_path):
    def path_of(name):
        if name in MODELS:
            return synthetic_gguf.write(tmp_path / "model.gguf", MODELS[name]())
        return tiny(name) if name in ("k3", "linear") else write(tmp_path, name, "stacked")

    return path_of


def logprobs_of(model, ids):
    """Returns [tokens, vocabulary] from one plain forward pass."""
    values = logits(model, ids).astype(np.float64)
    return values - np.log(np.exp(values).sum(axis=1, keepdims=True))


def of_each_token(model, ids):
    return logprobs_of(model, ids)[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_score_and_record(name, path_of, load):
    model, tokenizer = load(path_of(name), dtype="float32")
    prompt, continuations = IDS[:9], [IDS[9:13], [7], IDS[15:18]]
    with passes(model) as rows:
        scores = mlx_kimi.score(model, tokenizer, prompt, continuations)
    assert rows == [9, 3 + 2] or not model.runner.can_batch
    for score, ids in zip(scores, continuations, strict=True):
        wanted = of_each_token(model, prompt + ids)[8:]
        assert score.tokens == ids and np.allclose(score.token_logprobs, wanted, atol=1e-3)
        assert score.logprob == pytest.approx(wanted.sum(), abs=3e-3)

    recording = mlx_kimi.record(model, tokenizer, prompt, 3, layers=[0, -1], logit_bias={256: -100})
    ids = recording.tokens.tolist()
    routes = {}
    with model.observing(routes.__setitem__):
        wanted = of_each_token(model, ids)
    assert len(ids) == 12 and np.allclose(recording.logprobs[1:9], wanted[:8], atol=1e-3)
    assert np.array_equal(np.sort(recording.experts), np.sort(np.stack([*routes.values()], axis=1)))
    is_identity = name.startswith("longcat") & (recording.experts == 0) & (recording.weights == 0)
    assert recording.weights.shape == recording.experts.shape and (recording.weights[~is_identity] > 0).all()
    assert [len(hidden) for hidden in recording.hidden_states.values()] == [12, 12]


def test_a_recording_has_mlx_lms_weights_and_hidden_states(tmp_path, load):
    folder = write(tmp_path, "deepseek_v3", "stacked")
    recording = mlx_kimi.record(*load(folder, dtype="float32"), IDS, layers=[0, 1, 2])
    theirs = mlx_lm.load(folder)[0]
    theirs.set_dtype(mx.float32)
    hidden = theirs.model.embed_tokens(mx.array([IDS]))
    mask = mx.tril(mx.ones((len(IDS), len(IDS)), mx.bool_))
    for number, layer in enumerate(theirs.layers):
        if number in recording.moe_layers:
            attended = hidden + layer.self_attn(layer.input_layernorm(hidden), mask)
            experts, weights = layer.mlp.gate(layer.post_attention_layernorm(attended))
            column = recording.moe_layers.index(number)
            assert np.array_equal(recording.experts[:, column], experts[0])
            assert error(recording.weights[:, column], weights[0]) < TOLERANCE
        hidden = layer(hidden, mask)
        assert error(recording.hidden_states[number], hidden[0]) < TOLERANCE


def test_a_recordings_misses_are_the_caches_reads(tiny, load):
    model, tokenizer = load(tiny("k3"))
    recording = mlx_kimi.record(model, tokenizer, "a text é", 6, layers=[1])
    chosen = {(layer, expert) for layer in range(3) for expert in recording.experts[:, layer].ravel()}
    assert recording.misses.sum() == len(chosen) == model.stats.missed + model.stats.prefetched
    assert np.allclose(recording.weights.sum(axis=2), model.network.config.routed_scaling_factor, rtol=1e-5)
    assert "".join(recording.pieces[: recording.prompt_tokens]) == "a text é"
    assert not mlx_kimi.record(model, tokenizer, "a text é").misses.any()
    assert mlx_kimi.plot_text(recording)._repr_png_().startswith(b"\x89PNG")
    for layers, cause in (([4], "A layer"), (1, "must be a list")):
        with pytest.raises(mlx_kimi.InputError, match=cause):
            mlx_kimi.record(model, tokenizer, "a", layers=layers)


def test_scoring_text(load):
    model, tokenizer = load("demo")
    question = [{"role": "user", "content": "What is a river?"}]
    right, wrong = mlx_kimi.score(model, tokenizer, question, ["A river is", "A dog is"], thinking=False)
    assert right.text == "A river is" and -1 < right.logprob > wrong.logprob + 3
    for continuations, cause in (("a", "must be a list"), (["a", ""], "2 is empty"), ([[10**6]], "Token ids must")):
        with pytest.raises(mlx_kimi.InputError, match=cause):
            mlx_kimi.score(model, tokenizer, "the", continuations)


def test_top_logprobs(tiny, load):
    model, tokenizer = load(tiny("k3"))
    step = next(mlx_kimi.stream_generate(model, tokenizer, IDS, 1, top_logprobs=3))
    wanted = logprobs_of(model, IDS)[-1]
    assert step.top_logprobs == pytest.approx({int(i): wanted[i] for i in np.argsort(-wanted)[:3]}, abs=1e-4)
    assert step.logprob == step.top_logprobs[step.token] and step.logprobs is None


def test_evaluate_is_the_command(tiny, load, tmp_path):
    (path := tmp_path / "text").write_text(text := "The rain in the river is water.")
    wanted = reported("evaluate", "--model", tiny("brief"), "--text", path, "--reference", tiny("brief-other"))
    model, tokenizer = load(tiny("brief"))
    assert mlx_kimi.evaluate(tiny("brief"), path, reference=tiny("brief-other")) == wanted
    assert mlx_kimi.evaluate(model, tokenizer, text, reference=load(tiny("brief-other"))) == wanted
    assert wanted["perplexity"] == pytest.approx(np.exp(-of_each_token(model, tokenizer.encode(text)).mean()), 1e-4)
