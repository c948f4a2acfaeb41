"""`generate`, `stream_generate` and sampling."""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
import reference
from support import IDS

import mlx_kimi
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.engine.sampling_params import SamplingParams


@pytest.fixture
def k3(tiny, load):
    return load(tiny("k3"), context=64)


def tokens(loaded, prompt=IDS, max_tokens=8, **options):
    return [step.token for step in mlx_kimi.stream_generate(*loaded, prompt, max_tokens, **options)]


def test_greedy_follows_the_reference(k3, tiny):
    steps = list(mlx_kimi.stream_generate(*k3, IDS, max_tokens=12))
    got = [step.token for step in steps]
    assert got == reference.logits(*reference.read(tiny("k3")), IDS + got[:-1])[-12:].argmax(axis=1).tolist()
    assert [step.finish_reason for step in steps] == [None] * 11 + ["length"]
    assert "".join(step.text for step in steps) == k3[1].decode(got) == mlx_kimi.generate(*k3, IDS, max_tokens=12)


def test_each_kind_of_prompt(k3):
    tokenizer, chat = k3[1], [{"role": "user", "content": "a"}]
    assert (
        tokens(k3, "the rain")
        == tokens(k3, tokenizer.encode("the rain"))
        == tokens(k3, mx.array(tokenizer.encode("the rain")))
    )
    assert tokens(k3, chat, 3, thinking=False) == tokens(k3, tokenizer.apply_chat_template(chat, thinking=False), 3)


def test_no_pass_is_wasted(k3):
    layers = []
    with k3[0].observing(lambda layer, routes: layers.append(layer)):
        tokens(k3, max_tokens=3)
    assert layers == [1, 2, 3] * 3


def test_how_a_reply_ends(k3):
    whole = tokens(k3, max_tokens=None)
    assert len(IDS) + len(whole) - 1 == 64
    assert tokens(k3, max_tokens=0) == []
    text = k3[1].decode(whole)
    stop = text[len(k3[1].decode(whole[:3])) - 1 :][:2]
    assert mlx_kimi.generate(*k3, IDS, stop=["never", stop]) == text[: text.index(stop)]
    k3[1].eos_token_ids.add(whole[4])
    *_, last = mlx_kimi.stream_generate(*k3, IDS)
    assert (last.token, last.finish_reason, last.generation_tokens) == (
        whole[4],
        "stop",
        whole.index(whole[4]) + 1,
    )


def test_a_prompt_longer_than_the_context(k3):
    with pytest.raises(mlx_kimi.InputError, match="65 tokens, but the context is 64"):
        tokens(k3, [1] * 65)
    assert len(tokens(k3, [1] * 64)) == 1


def test_a_seed_repeats_a_reply(k3):
    first, again, other = (tokens(k3, temp=1.0, top_p=0.95, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert tokens(k3, temp=5.0, top_k=1) == tokens(k3)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temp": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"top_k": 2}, [0.5, 0.25, 0, 0]),
        ({"top_k": 99}, [0.5, 0.25, 0.15, 0.1]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15, 0]),
        ({"min_p": 0.4}, [0.5, 0.25, 0, 0]),
    ],
)
def test_sampling_distribution(options, weights):
    sample = Sampler(SamplingParams(**{"temp": 1.0, "seed": 0} | options))
    logits, wanted = mx.log(mx.array([[0.5, 0.25, 0.15, 0.1]])) + 3, np.array(weights) / sum(weights)
    shares = np.bincount([sample(logits, [0] * position)[0] for position in range(2000)], minlength=4) / 2000
    assert (np.abs(shares - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / 2000)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"temp": -1},
        {"temp": float("nan")},
        {"top_p": 2},
        {"top_k": 1.5},
        {"seed": -1},
        {"stop": [""]},
        {"max_tokens": -2},
        {"tmep": 1},
    ],
)
def test_bad_options_are_named(options, k3):
    with pytest.raises(mlx_kimi.InputError, match=next(iter(options))):
        mlx_kimi.stream_generate(*k3, IDS, **options)


@pytest.mark.parametrize("prompt", ["", [], None, [[1, 2]], ["a"]])
def test_bad_prompts(prompt, k3):
    with pytest.raises(mlx_kimi.InputError):
        tokens(k3, prompt)


@pytest.mark.parametrize(
    "imports",
    [
        "import mlx_kimi; assert 'mlx.core' not in sys.modules",
        "import mlx_kimi.generate",
        "import mlx_kimi; mlx_kimi.generate; import mlx_kimi.generate",
        "from mlx_kimi.generate import stream_generate; import mlx_kimi",
    ],
)
def test_generate_stays_callable_in_any_import_order(imports):
    checks = "assert callable(mlx_kimi.generate); mlx_kimi.load; assert 'mlx_lm' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {checks}"], check=True)
