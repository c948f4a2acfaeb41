"""Prompts that are decoded together get the replies that they would get alone."""

import json
from dataclasses import replace

import pytest
import synthetic
import synthetic_gguf
from gguf_models import MODELS
from hosted_models import write
from support import BRIEF, IDS, INDEXER, TOLERANCE, error, invoke, passes, refusal, reported

import mlx_kimi
from mlx_kimi.cli import batch_file
from mlx_kimi.engine import scheduler
from mlx_kimi.memplan import sizes

PROMPTS = [IDS[i : 2 * i + 1] for i in range(8)]


def alone(loaded, prompts, count, **options):
    replies = [list(mlx_kimi.stream_generate(*loaded, prompt, count, **options)) for prompt in prompts]
    loaded[0].prefix_cache.clear()
    return replies


def ids(replies):
    return [[step.token for step in steps] for steps in replies]


def test_eight_share_their_passes_and_their_reads(tiny, load):
    loaded = load(tiny("k3-vq3r"), expert_cache="min")
    wanted, read_alone = alone(loaded, PROMPTS, 6), loaded[0].stats.bytes_read
    mlx_kimi.batch_generate(*loaded, PROMPTS[:2], 1)  # which must not set the size of the next
    loaded[0].prefix_cache.clear()
    with passes(loaded[0]) as rows:
        got = mlx_kimi.batch_generate(*loaded, PROMPTS, max_tokens=6)
    assert got.token_ids == ids(wanted) and got.texts == ["".join(s.text for s in steps) for steps in wanted]
    assert rows == [sum(map(len, PROMPTS))] + [8] * 5 and got.finish_reasons == ["length"] * 8
    assert got.stats.bytes_read < read_alone / 2


def check_logprobs(loaded, prompts=(IDS, IDS[3:5], IDS[1:15])):
    wanted = alone(loaded, prompts, 3, logprobs=True)
    with passes(loaded[0]) as rows:
        for i, step in mlx_kimi.stream_batch(*loaded, prompts, 3, logprobs=True):
            assert error(step.logprobs, wanted[i].pop(0).logprobs) < TOLERANCE
    assert not any(wanted) and len(rows) == 3


def test_each_backend(backend, tiny, load):
    check_logprobs(load(tiny("brief"), backend=backend))


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3", "glm", "deepseek4", "k3.1"])
def test_other_architectures(name, tmp_path, load):
    if name == "k3.1":
        path = synthetic.write_release(tmp_path / "k31", BRIEF | {"dsa_config": INDEXER})
    else:
        path = synthetic_gguf.write(tmp_path / "a.gguf", MODELS[name]()) if name in MODELS else write(tmp_path, name)
    check_logprobs(load(path, dtype="float32"))


def test_replies_join_and_leave_and_prompts_span_passes(tiny, load):
    loaded, limits = load(tiny("brief")), [5, 1, 3, 0, 7, 2, 2, 4]
    wanted = [ids(alone(loaded, [p], n, temp=1.0, seed=n))[0] for p, n in zip(PROMPTS, limits, strict=True)]
    loaded[0].governor.adopt(replace(loaded[0].plan, pass_rows=5))
    with passes(loaded[0]) as rows:
        got = mlx_kimi.batch_generate(*loaded, PROMPTS, limits, batch=3, temp=1.0, each=[{"seed": n} for n in limits])
    assert got.token_ids == wanted and max(rows) <= 5


def test_a_batch_that_outgrows_its_memory(tiny, load, monkeypatch):
    monkeypatch.setattr(sizes, "CACHE_STEP", 1)
    monkeypatch.setattr(scheduler, "HEADROOM_TOKENS", 0)
    model, _ = loaded = load(tiny("brief"), context=64)
    plan = replace(model.plan, prefix_entries=1)
    model.governor.adopt(replace(plan, budget_bytes=plan.peak_bytes))
    wanted = ids(alone(loaded, PROMPTS[:3], 50))
    with passes(model) as rows:
        assert mlx_kimi.batch_generate(*loaded, PROMPTS[:3], 50).token_ids == wanted
    assert rows[1] == 3 and max(rows) > 10  # the youngest had to wait, and was read again
    with pytest.warns(UserWarning, match="no room for 8"):
        mlx_kimi.batch_generate(*loaded, PROMPTS, 1)


def test_a_system_prompt_is_read_once_a_wave(tiny, load):
    loaded = load(tiny("brief"))
    chats = [[{"role": "system", "content": "the rain in spain"}, {"role": "user", "content": x}] for x in "abcd"]
    wanted = ids(alone(loaded, chats, 2, thinking=False))
    steps = list(mlx_kimi.stream_batch(*loaded, chats, 2, batch=2, thinking=False))
    assert [[step.token for j, step in steps if j == i] for i in range(4)] == wanted
    assert {i for i, step in steps if step.cached_tokens} == {2, 3}


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ("abc", {}, "must be a list"),
        (["a", ""], {}, "Prompt 2 of 2: The prompt is empty"),
        (["a"], {"max_tokens": [1, 2]}, "as many"),
        (["a"], {"batch": 0}, "batch must"),
        (["a"], {"draft": "medusa"}, "ngram or off"),
        (["a"], {"each": [{"draft_model": "a/b"}]}, "same for the whole batch"),
        (["a"], {"tmep": 1}, "tmep"),
    ],
)
def test_bad_input(prompts, options, cause, tiny, load):
    with pytest.raises(mlx_kimi.InputError, match=cause):
        mlx_kimi.batch_generate(*load(tiny("brief")), prompts, **options)


def test_the_command_and_resuming_it(tmp_path, monkeypatch):
    lines = [
        {"id": "first", "prompt": "What is a river?", "temp": 0},
        {"messages": [{"role": "user", "content": "What is a dog?"}], "max_tokens": 3, "prompt": None},
        "What is\u2028a tree?",
    ]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines), "utf-16")
    flags = ["generate", "--batch-file", source, "--batch", "2", "-m", "9", "--temp", "1.5", "--seed", "4"]

    def replies(text):
        return [(r["id"], r["tokens"], r["text"]) for r in map(json.loads, text.splitlines())]

    wanted = replies(invoke(*flags).stdout)
    assert wanted[0][:2] == ("first", reported("generate", "-p", lines[0]["prompt"], "-m", "9")["tokens"])
    assert [reply[0] for reply in wanted] == ["first", 1, 2] and len(wanted[1][1]) == 3
    with monkeypatch.context() as patch:
        written, completion_json = [], batch_file.completion_json

        def interrupt_the_second_reply(completion):
            if written:
                raise KeyboardInterrupt
            written.append(completion)
            return completion_json(completion)

        patch.setattr(batch_file, "completion_json", interrupt_the_second_reply)
        assert invoke(*flags, "-o", out).exit_code == 130
    out.write_text(out.read_text() + '{"cut sho')
    assert "Add --resume" in refusal(*flags, "-o", out)
    assert "another --temp" in refusal(*flags, "-o", out, "--resume", "--temp", "1")
    done = invoke("generate", "--batch-file", source, "-o", out, "--resume")
    assert replies(out.read_text()) == wanted and int(done.stderr.split("replies, ")[1].split()[0]) < 9
    assert "0 new tokens" in invoke(*flags, "-o", out, "--resume").stderr and replies(out.read_text()) == wanted
    out.write_text(out.read_text().partition("\n")[2])
    assert "has been edited" in refusal(*flags, "-o", out, "--resume")
    source.write_text('"another"')
    assert "another batch file" in refusal(*flags, "-o", out, "--resume")
    for bad, cause in [
        ("{", "line 2"),
        ('{"prompt": "a", "temp": -1}', "line 2"),
        ('{"messages": [5]}', "line 2"),
        ('{"promt": "a"}', "line 2"),
        ('{"prompt": "a", "n": 2}', "'n'"),
    ]:
        source.write_text(f'"fine"\n{bad}')
        assert cause in refusal(*flags)
