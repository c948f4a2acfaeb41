"""Nothing is computed twice, and what is reused gives what a fresh run would."""

from dataclasses import replace

import mlx.core as mx
import pytest
from hosted_models import write
from prefix_caches import assert_as_fresh, run, user
from support import IDS, patch_bytes, reported

import mlx_kimi
from mlx_kimi import kernels
from mlx_kimi.engine.prefix_cache.state_folder import StateFolder
from mlx_kimi.model import latent_cache

SYSTEM = {"role": "system", "content": "the rain in spain"}
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.mark.parametrize(("name", "options"), [("k3", {}), ("linear-vq2r", {"kv_bits": 32}), ("granitemoe", {})])
def test_ten_turns(name, options, tiny, tmp_path, load, monkeypatch):
    monkeypatch.setattr(latent_cache, "PAGE", 256)
    model, tokenizer = load(write(tmp_path, name) if name == "granitemoe" else tiny(name), **options)
    messages, before = [SYSTEM], 0
    for turn in range(10):
        messages.append(user(f"turn {turn}"))
        ids, (steps, rows) = tokenizer.apply_chat_template(messages), run(model, tokenizer, messages)
        assert steps[0].cached_tokens >= before and rows == [len(ids) - steps[0].cached_tokens] + [1] * (len(steps) - 1)
        assert_as_fresh(model, ids, steps)
        texts = {
            key: "".join(getattr(s, field) for s in steps)
            for key, field in (("content", "text"), ("reasoning", "reasoning"))
        }
        messages.append({"role": "assistant", **texts})
        before = len(ids)
    assert before > 256


def test_each_kind_of_reuse(tiny, load, backend):
    model, tokenizer = load(tiny("brief"), backend=backend)
    options, history = (
        {"thinking": False, "tools": TOOLS * (backend == "cpu")},
        [SYSTEM, user("a"), {"role": "assistant"}],
    )

    def reused(messages):
        ids, (steps, rows) = (
            tokenizer.apply_chat_template(messages, **options),
            run(model, tokenizer, messages, 2, **options),
        )
        assert sum(rows) == len(ids) - steps[0].cached_tokens + 1 and len(rows) <= 2
        assert_as_fresh(model, ids, steps)
        return steps[0].cached_tokens

    def length(messages, prompting=False):
        return len(tokenizer.apply_chat_template(messages, **options, add_generation_prompt=prompting))

    assert reused([*history, user("b")]) == 0
    assert reused([*history, user("b")]) == length([*history, user("b")], prompting=True)
    assert reused([*history, user("edited")]) == length(history)
    assert reused([SYSTEM, user("another conversation")]) == length([SYSTEM])


def test_a_reply_goes_on_from_its_last_token_even_after_an_interrupt(tiny, load):
    model, tokenizer = load(tiny("k3"))
    sampling = {"temp": 1.0, "seed": 5}
    wanted, seen = [step.token for step in run(load(tiny("k3"))[0], tokenizer, IDS, 9, **sampling)[0]], []

    def interrupt(layer, routes):
        if len(seen) == 5 and layer == 2:
            raise KeyboardInterrupt

    with model.observing(interrupt), pytest.raises(KeyboardInterrupt):
        for step in mlx_kimi.stream_generate(model, tokenizer, IDS, **sampling):
            seen.append(step.token)
    steps, rows = run(model, tokenizer, IDS, 9, begun=seen, **sampling)
    assert [step.token for step in steps] == wanted and rows == [1] * 4


def test_an_interrupted_prompt_keeps_its_finished_passes(tiny, load):
    model, tokenizer = load(tiny("k3"))
    model.governor.adopt(replace(model.plan, pass_rows=7))
    with pytest.raises(ZeroDivisionError):
        mlx_kimi.generate(model, tokenizer, IDS, prompt_progress_callback=lambda done, total: 1 / (done <= 14))
    steps, rows = run(model, tokenizer, IDS)
    assert rows == [7, 1, 1, 1]
    assert_as_fresh(model, IDS, steps)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_entries_stay_within_the_plan(count, tiny, load):
    model, tokenizer = load(tiny("k3"), context=256)
    model.governor.adopt(replace(model.plan, prefix_entries=count))
    most = []
    with model.observing(lambda *_: most.append(len(model.prefix_cache.entries))):
        for text in "abc":
            messages = [SYSTEM, user(text), {"role": "assistant"}, user("d")]
            steps, _ = run(model, tokenizer, messages, thinking=False)
    assert max(most) == count and model.plan.lines["snapshots"] == count * model.plan.footprint.prefix_entry_bytes
    ids = tokenizer.apply_chat_template(messages, thinking=False) + [step.token for step in steps]
    assert run(model, tokenizer, ids, 1)[1] == [1]  # the state in use is always there to go on from


@pytest.mark.parametrize(
    ("name", "options"), [("k3", {}), ("k3", {"kv_bits": 8, "dtype": "bfloat16"}), ("qwen3_moe", {})]
)
def test_a_prompt_cache_file(name, options, tiny, tmp_path, load):
    folder, file = write(tmp_path, name) if name == "qwen3_moe" else tiny(name), tmp_path / "my state"

    def fresh_run(text):
        return run(*load(folder, **options), [SYSTEM, user(text)], prompt_cache_file=file)

    (first, _), (again, rows), (other, _) = fresh_run("a"), fresh_run("a"), fresh_run("b")
    assert rows == [1] * 3 and all(mx.array_equal(a.logprobs, b.logprobs) for a, b in zip(first, again, strict=True))
    assert 0 < other[0].cached_tokens < other[0].prompt_tokens


def test_a_foreign_or_damaged_state_is_refused_and_kept(tiny, tmp_path, load):
    file, flags = tmp_path / "state", ["generate", "--model", tiny("brief"), "-p", "hi", "-m", "2"]
    cached = [reported(*flags, "--prompt-cache-file", file)["cached_tokens"] for _ in range(2)]
    assert cached[0] == 0 < cached[1]

    def refused(cause, name="brief", **options):
        before = file.read_bytes()
        with pytest.raises(mlx_kimi.InputError, match=cause):
            mlx_kimi.generate(*load(tiny(name), **options), [user("hi")], 2, prompt_cache_file=file)
        assert file.read_bytes() == before

    refused("another model", "brief-other")
    refused("trunk_bits is None, not 8", trunk_bits=8)
    refused("dtype", dtype="float16")
    patch_bytes(file, file.stat().st_size // 2, b"rot")
    refused("checksum")
    file.write_bytes(file.read_bytes()[:9000])
    refused("damaged")
    file.write_text("my notes")
    refused("not a prompt cache")


def test_under_auto_a_resumed_files_settings_win(tiny, tmp_path, load):
    flags = ["generate", "--model", tiny("brief"), "-p", "a"]
    saved = ["--trunk-bits", "5", "--dtype", "bfloat16"]
    wanted = reported(*flags, *saved, "-m", "4")["tokens"]
    reported(*flags, *saved, "-m", "2", "-o", tmp_path / "reply")
    assert reported(*flags, "-m", "4", "-o", tmp_path / "reply", "--resume")["tokens"] == wanted

    flags += ["-m", "1", "--prompt-cache-file", tmp_path / "state"]
    reported(*flags, *saved[:2])
    again = reported(*flags)
    assert again["cached_tokens"] == again["prompt_tokens"] and again["plan"]["trunk_bits"] == 5
    with pytest.warns(
        UserWarning, match="trunk_bits 5, where auto now chose stored"
    ):  # it is too late to load otherwise
        mlx_kimi.generate(*load(tiny("brief")), "a", 1, prompt_cache_file=tmp_path / "state")


def test_a_folders_state_from_other_arithmetic_is_replaced(tiny, tmp_path, load, monkeypatch):
    def reused_tokens():
        model, _ = load(tiny("brief"))
        folder = StateFolder(model, tmp_path, 10**9)
        model.prefix_cache.load(folder, IDS)
        held = len(model.prefix_cache.entries)
        mlx_kimi.generate(model, mlx_kimi.load_tokenizer(tiny("brief")), IDS, 1)
        model.prefix_cache.save(folder, IDS)
        return held

    assert reused_tokens() == 0
    for name in ("FIRST_ARITHMETIC", "METAL_ARITHMETIC"):
        monkeypatch.setattr(kernels, name, "later")
    with pytest.warns(UserWarning, match="other arithmetic"):
        assert reused_tokens() == 0
    assert reused_tokens() > 0 and len(list(tmp_path.iterdir())) == 1
