"""Drafts spare passes and change nothing else."""

import json
from collections import Counter
from itertools import count, islice

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import synthetic_gguf
from hosted_models import write
from mlx.utils import tree_flatten
from support import IDS, TOLERANCE, error, logits, passes, refusal, reported, shared

import mlx_kimi
from mlx_kimi.engine.generation import GenerationState
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sequence import Sequence
from mlx_kimi.engine.speculative import length_controller
from mlx_kimi.engine.speculative.drafters import ModelDrafter, NgramDrafter
from mlx_kimi.engine.speculative.length_controller import DraftLengthController, Guess
from mlx_kimi.kernels import mla
from mlx_kimi.model import latent_cache
from mlx_kimi.text.prompt import Prompt


def steps(loaded, prompt=IDS, max_tokens=16, **options):
    return list(mlx_kimi.stream_generate(*loaded, prompt, max_tokens, **options))


def tokens(*arguments, **options):
    return [step.token for step in steps(*arguments, **options)]


def check_every_acceptance(model, prompt, draft):
    def arrays(sequence):
        layers = [layer.prefix(sequence.num_computed).state for layer in sequence.cache]
        return [np.array(leaf) for _, leaf in tree_flatten(layers) if isinstance(leaf, mx.array) and leaf.any()]

    def advance(sequence, draft=()):
        pending = sequence.num_pending()
        (result,) = model.runner.run_pass([sequence.begin_pass(pending, list(draft), [])])
        sequence.end_pass(pending, [], result)

    def before_the_last_prompt_token():
        model.prefix_cache.clear()
        sequence = Sequence(Request(Prompt(prompt[:-1])), model.runner, model.prefix_cache)
        advance(sequence)
        sequence.append(prompt[-1])
        return sequence

    plain = before_the_last_prompt_token()
    for accepted in range(len(draft) + 1):
        advance(plain)
        advance(drafted := before_the_last_prompt_token(), draft)
        for token in draft[:accepted]:
            drafted.append(token)
        before = model.stats
        drafted.roll_back()
        assert model.stats == before and drafted.num_computed == plain.num_computed == len(prompt) + accepted
        assert error(drafted.logits, plain.logits) < TOLERANCE
        assert all(error(a, b) < TOLERANCE for a, b in zip(arrays(drafted), arrays(plain), strict=True))
        drafted.append(7)
        advance(drafted)
        assert error(drafted.logits, logits(model, drafted.token_ids)[-1:]) < TOLERANCE
        plain.append([*draft, 0][accepted])


@pytest.mark.parametrize("name", ["k3-tiny", "k3-wide.waste", "kimi-linear-tiny"])
def test_the_state_after_every_number_of_accepted_tokens(name, load):
    check_every_acceptance(load(shared("fixtures", name), dtype="float32")[0], IDS[:6], IDS[6:21])


def test_a_draft_is_taken_back_on_each_backend_and_across_pages(backend, tiny, load, monkeypatch):
    for module, name in ((latent_cache, "PAGE"), (latent_cache, "CACHE_STEP"), (mla, "QUERY_BLOCK")):
        monkeypatch.setattr(module, name, 8)
    check_every_acceptance(load(tiny("brief"), backend=backend)[0], IDS[:7], IDS[7:10])


@pytest.mark.parametrize("name", ["granitemoe", "deepseek4", "glm"])
def test_a_draft_is_taken_back_in_other_architectures(name, tmp_path, load):
    make = getattr(synthetic_gguf, name, None)
    path = synthetic_gguf.write(tmp_path / "a.gguf", make()) if make else write(tmp_path, name)
    check_every_acceptance(load(path, dtype="float32")[0], IDS[:6], IDS[6:11])


@pytest.mark.parametrize("sampling", [{}, {"temp": 1.0, "seed": 3}])
def test_the_reply_is_that_of_plain_decoding(sampling, tiny, load, always_verify, draft_with):
    loaded = load(tiny("k3"), expert_cache="min")
    wanted = tokens(loaded, **sampling)
    whole = [*IDS, *wanted]
    draft_with(lambda ids: [*whole[len(ids) :][:3], 575])  # the fourth is wrong
    with passes(loaded[0]) as rows:
        got = steps(loaded, draft="ngram", **sampling)
    assert [step.token for step in got] == wanted and rows == [5, 5, 5, 3]
    assert [step.from_draft for step in got] == [False, True, True, True] * 3 + [False, True, True, False]
    with passes(loaded[0]) as rows:
        steps(loaded, whole, 1)
    assert rows == [1]  # the prefix cache entry is where the reply ended


def test_a_reply_that_ends_within_a_draft(tiny, load, always_verify, draft_with):
    loaded = load(tiny("k3"))
    wanted = tokens(loaded, temp=1.0, seed=1)
    draft_with(lambda ids: wanted[len(ids) - len(IDS) :])
    loaded[1].eos_token_ids.add(wanted[5])
    assert tokens(loaded, draft="ngram", temp=1.0, seed=1) == wanted[:6]
    assert steps(loaded, [*IDS, *wanted[:5], 9], 1)[0].cached_tokens == len(IDS) + 5


@pytest.mark.parametrize("broken", [False, True])
def test_sampling_is_unbiased(broken, tiny, load, always_verify, draft_with, monkeypatch):
    """The second token's distribution, against the model's own probabilities, when the likeliest is always drafted."""
    loaded, draws = load(tiny("brief"), draft="ngram"), 250
    first = tokens(loaded, IDS[:2], 1)[0]
    scores = logits(loaded[0], [*IDS[:2], first])[-1]
    best = np.argsort(-scores)[:3]
    wanted = np.exp((scores[best] - scores.max()) / 2)
    wanted *= draws / wanted.sum()
    draft_with(lambda ids: [int(best[0])])
    if broken:  # the usual mistake: a rejected token is drawn again from the whole distribution
        sample = GenerationState.sample

        def sample_twice(generation):
            token, logprobs = sample(generation)
            sequence = generation.sequence
            if sequence.accepts(int(best[0])) and token != best[0]:
                return generation.sampler(sequence.logits, [0] * 9)
            return token, logprobs

        monkeypatch.setattr(GenerationState, "sample", sample_twice)

    def force(ids, logits):
        return mx.where(mx.arange(logits.shape[1]) == first, 0, -mx.inf)[None] if len(ids) == 2 else logits

    options = {"temp": 2.0, "top_k": 3, "logits_processors": [force]}
    second = [
        list(islice(mlx_kimi.stream_generate(*loaded, IDS[:2], 3, seed=s, **options), 2))[1] for s in range(draws)
    ]
    counts = Counter(step.token for step in second)
    assert sum(step.from_draft for step in second) == counts[best[0]] > 0
    chi_squared = sum((counts[token] - share) ** 2 / share for token, share in zip(best, wanted, strict=True))
    assert (chi_squared > 13.8) == broken  # one chance in a thousand, with two degrees of freedom


def test_ngrams_follow_the_longest_match():
    def guessed(ids):
        return [guess.token for guess in islice(NgramDrafter()(ids), 4)]

    assert guessed([1, 2, 3, 4, 9, 3, 5, 2, 3]) == [4, 9, 3, 5]
    assert guessed([8, 160000, 7, 160000]) == [7, 160000, 7, 160000]
    assert guessed([1, 2, 3]) == guessed([1]) == []


@pytest.mark.parametrize(
    ("right", "row_cost", "least", "most"),
    [(1.0, 0.3, 2.5, 4), (0.0, 0.3, 0.97, 1), (1.0, 1.5, 0.96, 1), (0.5, 0.66, 0.96, 1.05), (0.9, 0.3, 1.5, 3)],
)
def test_the_length_adapts_to_acceptance_and_to_cost(right, row_cost, least, most, monkeypatch):
    """On a simulated clock, as multiples of plain decoding's speed."""
    monkeypatch.setattr(length_controller.time, "perf_counter", lambda: 0.0)
    text = (np.random.default_rng(0).random(600) < right).astype(int).tolist()
    controller, done, seconds = (
        DraftLengthController(lambda ids: (Guess(1, 0.85) for _ in count()), 15, 16 / 896),
        0,
        0.0,
    )
    while done < 500:
        draft = controller.propose([], 99)
        got = text[done : done + 1 + [*text[done : done + len(draft)], 0].index(0)]
        controller.learn(got, cost := 1 + row_cost * len(draft))
        done, seconds = done + len(got), seconds + cost
    assert least <= done / seconds <= most


def test_a_draft_model(tmp_path, load, always_verify):
    """The model drafts for itself, so every guess is right."""
    loaded = load(write(tmp_path, "qwen3_moe"), draft_model=tmp_path)
    wanted, theirs = tokens(loaded, draft="off"), mlx_lm.load(str(tmp_path))
    theirs[0].set_dtype(mx.float32)
    assert loaded[0].plan.lines["drafts"] > (tmp_path / "model.safetensors").stat().st_size
    for given in (None, theirs, theirs[0], tmp_path):
        got = steps(loaded, draft_model=given, num_draft_tokens=4)
        assert [step.token for step in got] == wanted and sum(step.from_draft for step in got) >= 8
    theirs[0].model.norm = None
    with pytest.warns(UserWarning, match="draft model failed"):
        assert tokens(loaded, draft_model=theirs) == wanted


def test_a_draft_model_with_another_vocabulary(tmp_path):
    """It writes the rest of a sentence in bytes, and the guesses are the demo's tokens for that."""
    large, small = mlx_kimi.load_tokenizer("demo"), mlx_kimi.load_tokenizer(write(tmp_path, "granitemoe"))
    sentence = "A river is a large natural stream of water, and 你好 is not."
    script, wanted = small.encode(sentence), large.encode(sentence)

    class Reciter:
        def make_cache(self):
            return [mlx_lm.models.cache.KVCache()]

        def __call__(self, ids, cache):
            cache[0].update_and_fetch(*[mx.zeros((1, 1, ids.shape[1], 1))] * 2)
            return 30 * mx.eye(320)[[*script, *script][cache[0].offset]][None, None]

    drafter = ModelDrafter(Reciter(), small, large, 10**6)
    for done in (2, 3, 6, 1):
        assert [guess.token for guess in islice(drafter(wanted[:done]), 5)] == wanted[done:][:5]


def test_the_command(tiny, tmp_path, always_verify):
    flags = ["generate", "-p", "What is a river? What is a river?", "-m", "12"]
    plain, by_ngram = reported(*flags), reported(*flags, "--draft", "ngram")
    by_model = reported(*flags, "--draft-model", write(tmp_path, "granitemoe"))
    assert plain["tokens"] == by_ngram["tokens"] == by_model["tokens"]
    assert "drafts" in by_ngram["plan"]["lines"] and "drafts" not in plain["plan"]["lines"]
    assert "ngram or off" in refusal(*flags, "--draft", "medusa")
    assert "not both" in refusal(*flags, "--draft", "ngram", "--draft-model", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_file": "own.py"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit(99)")
    assert "cannot run the draft model" in refusal(*flags, "--draft-model", tmp_path)
