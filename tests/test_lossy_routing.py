"""`experts_per_token` and `prefer_cached`, and how `evaluate` and `plan` show them."""

import json
import random
import time

import numpy as np
import pytest
import reference
import synthetic_gguf
from gguf_models import MODELS
from hosted_models import CONFIGS, MORE, OTHERS, write
from support import IDS, K3, TOLERANCE, edit_json, error, in_blocks, invoke, logits, passes, refusal, reported
from synthetic import write_release

import mlx_kimi
from mlx_kimi.experts.lossy import RouterScores, choose
from mlx_kimi.experts.store import ExpertStore
from mlx_kimi.utils.routing_options import Routing

QUICK = ("granitemoe", "deepseek_v3", "gpt_oss", "qwen3_5_moe")
HOSTED = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in (*CONFIGS, *OTHERS, *MORE)
    if name not in ("muse_spark", "llama4", "phimoe")  # which need a GPU, have one expert a token, and are refused
]
TOP_K_KEYS = ("num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts", "num_experts_per_token")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A tiny K3 whose tokens choose 6 of 24 experts, and the size of a cache for a third of those."""
    folder = write_release(tmp_path_factory.mktemp("wide") / "k3", K3 | {"num_experts": 24, "num_experts_per_token": 6})
    return folder, 25 * mlx_kimi.plan(folder, ram=8).footprint.slot_bytes


def tokens(loaded, prompt=IDS, count=24, **options):
    return [step.token for step in mlx_kimi.stream_generate(*loaded, prompt, count, **options)]


def with_top_k(folder, count):
    def change(config):
        for part in (config, config.get("text_config", {})):
            part.update({key: count for key in TOP_K_KEYS if key in part})

    edit_json(folder / "config.json", change)
    return folder


def test_the_rule_against_replacing_one_expert_at_a_time():
    rng = np.random.default_rng(0)
    for _ in range(300):
        scores, is_cached, share = rng.random(12), rng.random(12) < 0.4, rng.random()
        keys = scores + rng.choice([0, 0.3]) * rng.normal(size=12) + rng.choice([0, 7])
        wanted = list(np.argsort(-keys)[:5])
        spare = [expert for expert in np.argsort(-keys)[5:] if is_cached[expert]]
        lowered = keys - share * scores
        for missed in sorted((expert for expert in wanted[2:] if not is_cached[expert]), key=lowered.item):
            if spare and keys[spare[0]] > lowered[missed]:
                wanted[wanted.index(missed)] = spare.pop(0)
        (got,) = choose(RouterScores(keys[None], scores[None], 5), Routing(prefer_cached=share), is_cached)
        assert sorted(got) == sorted(wanted)


def test_fewer_experts_are_what_a_config_with_fewer_gives(backend, tiny, load):
    config, weights = reference.read(tiny("k3"))
    wanted = reference.logits(config | {"num_experts_per_token": 2}, weights, IDS[:12])
    model, _ = load(tiny("k3"), experts_per_token=2, backend=backend, dtype="float32")
    assert error(logits(model, IDS[:12], [10, 1]), wanted) < TOLERANCE
    assert error(logits(in_blocks(model, 5), IDS[:12]), wanted) < TOLERANCE


@pytest.mark.parametrize("name", HOSTED)
def test_every_hosted_router(name, tmp_path, load):
    folder = with_top_k(write(tmp_path, name, "stacked"), 3)
    model, tokenizer = load(folder, dtype="float32", experts_per_token=2)
    fewer = logits(model, IDS, [19, 1])
    assert error(logits(in_blocks(model, 8 if model.network.can_sweep else 512), IDS), fewer) < TOLERANCE

    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlx_kimi.engine.runner.choose", lambda *given: seen.append(given[0]) or choose(*given))
        recording = mlx_kimi.record(model, tokenizer, IDS[:5])
    if name not in (
        "gemma4",
        "gemma4_text",
        "longcat_flash",
        "longcat_flash_ngram",
    ):  # Their weights have more factors.
        ratios = recording.weights[:, -1] / np.take_along_axis(seen[-1].scores, recording.experts[:, -1], 1)
        assert np.allclose(ratios[:, 0], ratios[:, 1], rtol=1e-3)
    assert error(fewer, logits(load(with_top_k(folder, 2), dtype="float32")[0], IDS)) < TOLERANCE


@pytest.mark.parametrize("name", ["deepseek4", "glm"])
def test_gguf_architectures(name, tmp_path, load):
    model, tokenizer = load(synthetic_gguf.write(tmp_path / "model.gguf", MODELS[name]()))
    exact, fewer = (mlx_kimi.record(model, tokenizer, IDS, experts_per_token=count) for count in (None, 1))
    assert fewer.experts.shape[2] == 1 and (fewer.experts[:, 0] == exact.experts[:, 0]).any(axis=1).all()
    assert np.allclose(fewer.weights.sum(axis=2), exact.weights.sum(axis=2), rtol=1e-4)


def test_a_router_that_does_not_rank_is_refused(tmp_path):
    with pytest.raises(mlx_kimi.UnsupportedError, match="does not rank"):
        mlx_kimi.load(write(tmp_path, "phimoe", "stacked"), experts_per_token=1)


def test_preferring_cached_experts(wide, load):
    folder, size = wide
    exact, lossy = (load(folder, expert_cache=size, prefer_cached=share) for share in (0, 0.5))
    recordings = [mlx_kimi.record(*each, IDS, 40, logit_bias={IDS[0]: 99}) for each in (exact, lossy)]
    prompt, first = slice(len(IDS)), (len(IDS), 0)  # The first MoE layer's first decoded token has the same input.
    assert np.array_equal(recordings[0].logprobs[prompt], recordings[1].logprobs[prompt], equal_nan=True)
    assert recordings[1].misses[len(IDS) :].sum() < 0.8 * recordings[0].misses[len(IDS) :].sum()
    theirs, ours = (dict(zip(each.experts[first], each.weights[first], strict=True)) for each in recordings)
    best_two = list(theirs)[:2]
    assert ours[best_two[0]] / ours[best_two[1]] == pytest.approx(theirs[best_two[0]] / theirs[best_two[1]], 1e-5)
    is_new = ~np.isin(recordings[1].experts[first], list(theirs))
    assert is_new.any() and not recordings[1].misses[first][is_new].any()

    whole = load(folder)
    mlx_kimi.record(*whole, list(range(256)))  # Now every expert is cached.
    assert tokens(whole, prefer_cached=1) == tokens(exact)


def test_a_run_is_repeatable_whatever_the_timing_of_reads(wide, load, monkeypatch):
    folder, size = wide
    read = ExpertStore.read

    def run(seed):
        delays = random.Random(seed)
        monkeypatch.setattr(ExpertStore, "read", lambda *given: time.sleep(delays.random() ** 4 / 200) or read(*given))
        model, _ = load(folder, expert_cache=size, prefer_cached=0.5)
        return logits(model, IDS * 2, [21, *[1] * 6, 9, 1])

    assert np.array_equal(run(1), run(2)) and np.array_equal(run(1), run(3))


@pytest.mark.parametrize("lossy", [{"experts_per_token": 4}, {"prefer_cached": 1}])
def test_lossy_state_never_serves_an_exact_request(lossy, wide, load, tmp_path):
    folder, size = wide
    loaded, file = load(folder, expert_cache=size, **lossy), tmp_path / "state"
    text = IDS + tokens(loaded, prompt_cache_file=file)
    exact = {"experts_per_token": 6, "prefer_cached": 0, "logprobs": True}
    wanted = next(mlx_kimi.stream_generate(*load(folder), text, 1, logprobs=True))
    for other, options in ((loaded, {}), (load(folder), {"prompt_cache_file": file})):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("warnings.warn", lambda *_, **__: None)  # The file may have nothing of use.
            step = next(mlx_kimi.stream_generate(*other, text, 1, **exact, **options))
        assert step.cached_tokens == (len(IDS) if "prefer_cached" in lossy else 0)
        assert error(step.logprobs, wanted.logprobs) < TOLERANCE
    assert next(mlx_kimi.stream_generate(*loaded, IDS, 1)).cached_tokens == len(IDS)


def test_a_batch_with_several_settings(wide, load):
    loaded = load(wide[0], batch=4)
    each = [{}, {"experts_per_token": 3}, {}, {"prefer_cached": 0.5}]
    prompts = [IDS[i:] for i in range(4)]
    with passes(loaded[0]) as rows:
        batch = mlx_kimi.batch_generate(*loaded, prompts, 6, each=each)
    assert batch.token_ids[:3] == [tokens(load(wide[0]), prompts[i], 6, **each[i]) for i in range(3)]
    assert rows.count(2) == 5


def test_the_commands_name_the_settings(wide, tmp_path):
    asked = ["generate", "--model", wide[0], "-p", "hi", "-m", "3", "--experts-per-token", "4", "--prefer-cached", ".5"]
    result = reported(*asked)
    assert all((each["experts_per_token"], each["prefer_cached"]) == (4, 0.5) for each in (result, result["plan"]))
    assert "Lossy routing: --experts-per-token 4 --prefer-cached 0.5." in invoke(*asked, "-o", tmp_path / "a").stderr
    assert reported(*asked[:3], "-m", "4", "-o", tmp_path / "a", "--resume")["experts_per_token"] == 4
    (tmp_path / "batch").write_text('{"prompt": "a", "experts_per_token": 5}\n"b"')
    replies = invoke(*asked[:3], "-m", "1", "--batch-file", tmp_path / "batch").stdout.splitlines()
    assert [json.loads(line)["experts_per_token"] for line in replies] == [5, None]


def test_refusals():
    planning = ["plan", "--ram", "64GB"]
    assert "4 ruins the output. Choose from 5 to 16" in refusal(*planning, "--experts-per-token", "4")
    assert "more than the model uses" in refusal(*planning, "--experts-per-token", "17")
    assert "from 0 to 1" in refusal(*planning, "--prefer-cached", "1.5")
    assert "one Mac" in refusal(*planning, "--prefer-cached", "0.5", "--machines", "2")


def test_the_forecast():
    exact, fewer, cached = (
        mlx_kimi.plan("kimi-k3", ram=64, experts="vq3r", **options)
        for options in ({}, {"experts_per_token": 12}, {"prefer_cached": 0.5})
    )
    assert 1.1 < fewer.decode_tps / exact.decode_tps < 16 / 12 and cached.decode_tps > exact.decode_tps
    assert exact.lines == fewer.lines == cached.lines and cached.prefill_tps == exact.prefill_tps
    assert ["guess" in plan.forecast.hit_rate_source for plan in (exact, fewer, cached)] == [False, True, True]


def test_evaluate_shows_the_trade(wide, load, tmp_path):
    folder, size = wide
    (path := tmp_path / "text").write_text(text := "The rain in the river is water, and the sea is salt. " * 2)
    result = mlx_kimi.evaluate(*load(folder, expert_cache=size), text, max_kl=1e9)
    rows = {(row["experts_per_token"], row["prefer_cached"]): row for row in result["settings"]}
    assert result["fastest"] == max(rows.values(), key=lambda row: row["decode_tps"]) != rows[None, None]
    for setting in ((None, None), (4, None), (None, 0.5)):
        model, tokenizer = load(folder, expert_cache=size, experts_per_token=setting[0], prefer_cached=setting[1])
        ids = tokenizer.encode(text)[:-1]
        logits(model, ids, [1])
        needed = (model.stats.missed + model.stats.prefetched) * model.plan.footprint.expert_bytes
        assert rows[setting]["bytes_per_token"] == pytest.approx(needed / len(ids), rel=0.1)
    against_exact = mlx_kimi.evaluate(folder, text, reference=folder, experts_per_token=4)
    assert against_exact["kl_divergence"] == pytest.approx(rows[4, None]["kl_divergence"], 1e-3)
    assert mlx_kimi.plot_trade_offs(result)._repr_png_().startswith(b"\x89PNG")
    printed = invoke("evaluate", "--model", folder, "--text", path, "-m", "20", "--max-kl", "0").stdout
    assert "--prefer-cached 0.5" in printed and printed.endswith("KL divergence of 0: exact\n")
