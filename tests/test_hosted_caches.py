"""The prefix cache, saved state, batches, drafts and sweeps of hosted models, compared with fresh runs of mlx-lm."""

import mlx.core as mx
import pytest
from hosted_models import OTHERS, write
from mlx.utils import tree_flatten
from mlx_lm.models import cache as mlx_lm_cache
from mlx_lm.utils import load_model
from support import IDS, TOLERANCE, error, in_blocks, logits, passes

import mlx_kimi
from mlx_kimi.model.hosted import mla

# One architecture for each kind of cache. The others are slow only because they are many.
QUICK = ("qwen3_next", "afmoe")
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in OTHERS]
UNBATCHED = ("hunyuan", "mistral4")  # Their attention takes further arguments, so they cannot sweep either.
SYSTEM = {"role": "system", "content": "the rain"}


def chat(text):
    return [SYSTEM, {"role": "user", "content": text}]


def mlx_lm_logits(folder):
    """Returns a function from token ids to mlx-lm's logits."""
    theirs, _ = load_model(folder)
    theirs.set_dtype(mx.float32)
    return lambda ids: theirs(mx.array([ids]), cache=mlx_lm_cache.make_prompt_cache(theirs))[0]


def check_reply(theirs, ids, steps):
    wanted = theirs(ids + [step.token for step in steps[:-1]])[-len(steps) :]
    logprobs = mx.stack([step.logprobs for step in steps])
    assert error(logprobs, wanted - mx.logsumexp(wanted, axis=1, keepdims=True)) <= TOLERANCE


def checked_steps(theirs, loaded, prompt, count=3, **options):
    steps = list(mlx_kimi.stream_generate(*loaded, prompt, count, logprobs=True, **options))
    check_reply(theirs, loaded[1].apply_chat_template(prompt) if isinstance(prompt[0], dict) else prompt, steps)
    return steps


@pytest.mark.parametrize("name", NAMES)
def test_reused_state_gives_mlx_lms_logits(name, tmp_path, load, always_verify, draft_with):
    theirs = mlx_lm_logits(write(tmp_path, name, "stacked"))
    loaded = model, _ = load(tmp_path, dtype="float32")
    assert error(logits(model, IDS, [2, 1, 9, 1, 1, 7]), theirs(IDS)) <= TOLERANCE

    # From here on, a prompt is a sweep.
    if name not in UNBATCHED:
        assert model.plan.footprint.costs.per_sweep_row
        assert error(logits(in_blocks(model, 7), IDS), theirs(IDS)) <= TOLERANCE

    # The state after the system message is taken inside a pass. It is then used twice, and once more from a file.
    file = tmp_path / "state"
    first = checked_steps(theirs, loaded, chat("a"), prompt_cache_file=file)
    reused = [checked_steps(theirs, loaded, chat(text))[0].cached_tokens for text in "bc"]
    model.prefix_cache.clear()
    reused.append(checked_steps(theirs, loaded, chat("d"), prompt_cache_file=file)[0].cached_tokens)
    assert first[0].cached_tokens == 0 and min(reused) >= len("system:the rain")

    # Of each draft, two tokens are kept and two are taken back.
    whole = IDS + [step.token for step in checked_steps(theirs, loaded, IDS, 7)]
    draft_with(lambda ids: [*whole[len(ids) :][:2], 319, 319])
    assert sum(step.from_draft for step in checked_steps(theirs, loaded, IDS, 7, draft="ngram")) == 4

    if name not in UNBATCHED:
        prompts = [IDS[1:14], IDS[2:5], whole[:-3]]
        with passes(model) as rows:
            outputs = list(mlx_kimi.stream_batch(*loaded, prompts, 3, logprobs=True))
        assert len(rows) == 3
        for i, ids in enumerate(prompts):
            check_reply(theirs, ids, [step for index, step in outputs if index == i])


@pytest.mark.parametrize("name", QUICK)
def test_the_plan_counts_recurrent_state(name, tmp_path, load):
    model, _ = load(write(tmp_path, name, "stacked"), dtype="float32")
    cache = model.make_cache()
    model(mx.array([IDS]), cache=cache)
    arrays = tree_flatten([layer.state for layer in cache if layer.is_recurrent])
    assert 0 < sum(array.nbytes for _, array in arrays) == model.plan.footprint.costs.state


def test_an_unknown_kind_of_cache_only_runs_forwards(tmp_path, load, monkeypatch):
    monkeypatch.setattr(mlx_lm_cache, "RotatingKVCache", type("Unknown", (mlx_lm_cache.RotatingKVCache,), {}))
    theirs = mlx_lm_logits(write(tmp_path, "mellum", "stacked"))
    loaded = load(tmp_path, dtype="float32")
    assert [checked_steps(theirs, loaded, IDS[:8], 2)[0].cached_tokens for _ in range(2)] == [0, 0]
    with pytest.raises(mlx_kimi.InputError, match="cannot be saved"):
        mlx_kimi.generate(*loaded, IDS, 1, prompt_cache_file=tmp_path / "state")
    with pytest.raises(mlx_kimi.UnsupportedError, match="cannot take a draft back"):
        mlx_kimi.generate(*loaded, IDS, 1, draft="ngram")
    with pytest.warns(UserWarning, match="one by one"):
        mlx_kimi.batch_generate(*loaded, [IDS[:2], IDS[:3]], 1, batch=2)


@pytest.mark.filterwarnings("error:.*other arithmetic")
def test_only_mla_state_from_mlx_lms_attention_is_computed_again(tmp_path_factory, load, monkeypatch):
    folders = [write(tmp_path_factory.mktemp(name), name) for name in ("qwen3_moe", "deepseek_v3")]

    def reused_tokens(folder):
        (step,) = mlx_kimi.stream_generate(*load(folder), IDS, 1, prompt_cache_file=folder / "state")
        return step.cached_tokens

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(mla, "ARITHMETIC", "")
        assert list(map(reused_tokens, folders)) == [0, 0]
    assert reused_tokens(folders[0]) == len(IDS)
    with pytest.warns(UserWarning, match="other arithmetic"):
        assert reused_tokens(folders[1]) == 0
