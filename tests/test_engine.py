"""The engine: every driver gives the same reply, and requests that share it never harm each other."""

import json
import random
import warnings
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from support import IDS, TOLERANCE, error, invoke, logits, passes, reported, shared

import mlx_kimi
from mlx_kimi.api import batch as batch_api
from mlx_kimi.api.requests import make_request
from mlx_kimi.engine import scheduler
from mlx_kimi.engine.engine import Engine
from mlx_kimi.engine.runner import ModelRunner
from mlx_kimi.experts import prefetch
from mlx_kimi.memplan import sizes
from mlx_kimi.server.app import make_app
from mlx_kimi.server.guard import Access
from mlx_kimi.server.worker import Worker

PROMPTS = [IDS[i : 2 * i + 2] for i in range(8)]
POISON = 300  # a token that no prompt has otherwise


def greedy(model, prompt, count):
    """The reply and its log-probabilities, by calling the model on the whole text for each token. No engine runs."""
    tokens, logprobs = [], []
    for _ in range(count):
        scores = logits(model, prompt + tokens)[-1].astype(np.float64)
        tokens.append(int(scores.argmax()))
        logprobs.append(scores - np.logaddexp.reduce(scores))
    return tokens, np.array(logprobs)


def alone(loaded, prompt, count, **options):
    tokens = [step.token for step in mlx_kimi.stream_generate(*loaded, prompt, count, **options)]
    loaded[0].prefix_cache.clear()
    return tokens


def run_steps(engine, results, count=None):
    """Steps the engine so many times, or to the end. Each request's tokens and errors go to `results`, by its id."""
    while engine.has_unfinished and count != 0:
        for request_id, result in engine.step():
            results[request_id].append(getattr(result, "token", result))
        count = count and count - 1


@contextmanager
def in_process_server(model, tokenizer):
    model.governor.adopt(replace(model.plan, request_bytes=2**23))
    worker = Worker(model, tokenizer, None, False)
    try:
        yield TestClient(make_app(worker, Access(None, False, (), ()), 4, {}))
    finally:
        worker.close()


@pytest.fixture
def poisoned(monkeypatch):
    """Makes any forward pass that holds POISON fail halfway, when some layers' caches have been advanced."""
    run_pass = ModelRunner.run_pass

    def failing_pass(runner, batch, on_layer=None, num_scored=0):
        def fail_halfway(share_done):
            if on_layer:
                on_layer(share_done)
            if share_done > 0 and any(POISON in entry.ids for entry in batch):
                raise mlx_kimi.CheckpointError("a damaged expert")

        return run_pass(runner, batch, fail_halfway, num_scored)

    monkeypatch.setattr(ModelRunner, "run_pass", failing_pass)


@pytest.mark.parametrize("draft", ["off", "ngram"])
@pytest.mark.parametrize("name", ["k3-tiny", "kimi-linear-tiny.waste"])
def test_one_reply_a_batch_of_eight_and_the_server_agree(name, draft, load, always_verify, draft_with):
    model, tokenizer = loaded = load(shared("fixtures", name), dtype="float32", draft=draft)
    prompt, count = IDS[:9], 7
    tokens, logprobs = greedy(model, prompt, count)
    draft_with(lambda ids: [*tokens[len(ids) - len(prompt) :][:2], 1])  # two right guesses for this prompt, one wrong

    def check(steps):
        assert [step.token for step in steps] == tokens
        assert error(mx.stack([step.logprobs for step in steps]), logprobs) < TOLERANCE
        assert any(step.from_draft for step in steps) == (draft == "ngram")
        model.prefix_cache.clear()

    check(list(mlx_kimi.stream_generate(*loaded, prompt, count, logprobs=True)))
    with passes(model) as rows:
        together = list(mlx_kimi.stream_batch(*loaded, [*PROMPTS[1:4], prompt, *PROMPTS[4:]], count, logprobs=True))
    assert rows[1] == 8 if draft == "off" else rows[1] > 2 * 8  # all eight are drafted in one pass
    check([step for index, step in together if index == 3])

    with in_process_server(model, tokenizer) as client, passes(model) as rows:
        body = {"prompt": prompt, "max_tokens": count, "logprobs": 0}
        (choice,) = client.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == mlx_kimi.generate(*loaded, prompt, count) and (len(rows) < count) == (draft == "ngram")
    wanted = [row[token] for row, token in zip(logprobs, tokens, strict=True)]
    assert np.abs(np.array(choice["logprobs"]["token_logprobs"]) - wanted).max() < TOLERANCE * np.abs(logprobs).max()


def test_requests_join_and_leave_between_steps(tiny, load):
    loaded = load(tiny("brief"))
    wanted = [alone(loaded, prompt, 6) for prompt in PROMPTS[:3]]
    results = defaultdict(list)
    with Engine(*loaded, max_batch=2) as engine, passes(loaded[0]) as rows:
        first = engine.add(make_request(*loaded, PROMPTS[0], max_tokens=6))
        run_steps(engine, results, 2)
        second, third, fourth = (engine.add(make_request(*loaded, prompt, max_tokens=6)) for prompt in PROMPTS[1:4])
        run_steps(engine, results, 2)
        engine.abort(second)
        engine.abort(fourth)  # which was still waiting
        run_steps(engine, results)
        engine.abort(first)  # which has ended
    assert results == {first: wanted[0], second: wanted[1][:2], third: wanted[2]}
    assert rows == [2, 1, 1 + 3, 2, 1 + 4, 2, 1, 1, 1, 1]


@pytest.mark.parametrize("others", [0, 1])
def test_an_abort_during_a_pass_ends_it_only_if_no_other_request_needs_it(others, tiny, load):
    model, _ = loaded = load(tiny("k3"))
    wanted, results, layers = alone(loaded, PROMPTS[5], 3), defaultdict(list), []
    with Engine(*loaded, max_batch=2) as engine:
        aborted = engine.add(make_request(*loaded, IDS))
        kept = [engine.add(make_request(*loaded, PROMPTS[5], max_tokens=3)) for _ in range(others)]
        with model.observing(lambda layer, routes: (layers.append(layer), engine.abort(aborted))):
            run_steps(engine, results)
    assert results == dict.fromkeys(kept, wanted) and layers == ([1, 2, 3] * 3 if others else [1])


def failing_at_token(count):
    def process(tokens, scores):
        if len(tokens) == count:
            raise ZeroDivisionError("a processor")
        return scores

    return process


@pytest.mark.parametrize("fault", ["processor", "progress", "state file", "forward pass"])
def test_a_request_that_fails_harms_no_other(fault, tiny, load, tmp_path, poisoned):
    loaded, prompts = load(tiny("k3")), PROMPTS[:4]
    wanted = [alone(loaded, prompt, 5) for prompt in prompts]
    (tmp_path / "notes").write_text("not a state")
    options, cause, kept = {
        "processor": ({"logits_processors": [failing_at_token(len(prompts[1]) + 2)]}, "a processor", 2),
        "progress": ({"prompt_progress_callback": lambda done, total: 1 / 0}, "division", 0),
        "state file": ({"prompt_cache_file": tmp_path / "notes"}, "not a prompt cache", 0),
        "forward pass": ({"begun": [POISON]}, "a damaged expert", 0),
    }[fault]
    got = defaultdict(list)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(Exception, match=cause):
        warnings.simplefilter("always")
        for index, step in mlx_kimi.stream_batch(*loaded, prompts, 5, each=[{}, options, {}, {}]):
            got[index].append(step.token)
    wanted[1] = options.get("begun", wanted[1][:kept])
    assert [got[index] for index in range(4)] == wanted
    assert ["tried alone" in str(warning.message) for warning in caught] == ([True] if fault == "forward pass" else [])


def test_a_batch_keeps_the_other_replies_and_gives_up_on_a_broken_model(tiny, load, poisoned, tmp_path, monkeypatch):
    loaded = load(tiny("brief"))
    wanted = alone(loaded, PROMPTS[0], 3)
    with pytest.raises(mlx_kimi.CheckpointError) as raised:
        mlx_kimi.batch_generate(*loaded, [[POISON], PROMPTS[0]], 3, batch=1)
    assert (raised.value.partial.token_ids, raised.value.partial.finish_reasons) == ([[], wanted], ["error", "length"])
    with pytest.raises(mlx_kimi.CheckpointError), passes(loaded[0]) as rows:
        mlx_kimi.batch_generate(*loaded, [[POISON]] * 50, 3, batch=1)
    assert len(rows) == batch_api.MAX_MODEL_FAILURES

    (tmp_path / "batch").write_text("".join(json.dumps(text) + "\n" for text in ("a", "b", "c")))
    monkeypatch.setitem(globals(), "POISON", loaded[1].encode("b")[0])
    flags = ["--model", tiny("brief"), "--batch-file", tmp_path / "batch", "--ignore-chat-template", "-m", "1"]
    done = invoke("generate", *flags)
    assert done.exit_code == 1 and [json.loads(line)["id"] for line in done.stdout.splitlines()] == [0, 2]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.filterwarnings("ignore:A forward pass")
def test_any_mix_of_arrivals_aborts_and_failures(seed, tiny, load, poisoned, always_verify, monkeypatch):
    """Memory is so short that requests are preempted and lose their drafts, and prompts span several passes."""
    monkeypatch.setattr(sizes, "CACHE_STEP", 1)
    monkeypatch.setattr(scheduler, "HEADROOM_TOKENS", 0)
    choose = random.Random(seed)
    model, _ = loaded = load(tiny("brief"), context=48, draft="ngram")
    plan = replace(model.plan, pass_rows=9, prefix_entries=[1, 2, 30, 300][seed % 4])
    model.governor.adopt(replace(plan, budget_bytes=plan.peak_bytes))
    prompts = [[*(IDS[:5] * 4)[: choose.randint(1, 20)], choose.choice([1, 2, 3, POISON])] for _ in range(10)]
    options = [{"max_tokens": choose.randint(1, 12), "temp": choose.choice([0, 1]), "seed": 1} for _ in prompts]
    for given in options:
        given["logits_processors"] = [lambda _, scores: mx.where(mx.arange(scores.shape[1]) == POISON, -mx.inf, scores)]
    results, aborted = defaultdict(list), set()
    with Engine(*loaded, max_batch=4) as engine:
        for prompt, given in zip(prompts, options, strict=True):
            newest = engine.add(make_request(*loaded, prompt, **given))
            run_steps(engine, results, choose.randint(0, 3))
            if choose.random() < 0.25:
                engine.abort(request_id := choose.randint(0, newest))
                aborted.add(request_id)
        run_steps(engine, results)
    for request_id, (prompt, given) in enumerate(zip(prompts, options, strict=True)):
        got = results[request_id]
        if POISON in prompt:
            assert [type(result) for result in got] == [mlx_kimi.CheckpointError] or (request_id in aborted and not got)
        else:
            model.prefix_cache.clear()
            wanted = alone(loaded, prompt, given.pop("max_tokens"), draft="off", **given)
            assert got == (wanted[: len(got)] if request_id in aborted else wanted)


def test_every_reply_of_a_batch_has_progress_cached_prefixes_and_saved_state(tiny, load, tmp_path):
    model, _ = loaded = load(tiny("k3"))
    model.governor.adopt(replace(model.plan, pass_rows=6))
    prompts, reports = PROMPTS[5:], defaultdict(list)
    each = [
        {"prompt_cache_file": tmp_path / str(i), "prompt_progress_callback": lambda *r, i=i: reports[i].append(r)}
        for i in range(3)
    ]
    first = mlx_kimi.batch_generate(*loaded, prompts, 3, each=each)
    for i, prompt in enumerate(prompts):
        assert reports[i] == sorted(reports[i]) and reports[i][-1] == (len(prompt), len(prompt))
        assert {total for _, total in reports[i]} == {len(prompt)} and reports[i][0][0] == 0

    continued = [prompt + tokens for prompt, tokens in zip(prompts, first.token_ids, strict=True)]
    wanted = [greedy(model, prompt, 1)[0] for prompt in continued]
    for again, options in ((loaded, None), (load(tiny("k3")), each)):  # from memory, and then from the files
        with passes(again[0]) as rows:
            assert mlx_kimi.batch_generate(*again, continued, 1, each=options).token_ids == wanted
        assert rows == [3]


def test_a_batch_stays_within_the_plan_and_keeps_what_the_next_request_needs(tiny, load):
    model, _ = loaded = load(tiny("brief"), context=256, batch=3)
    plan = replace(model.plan, prefix_entries=1)
    model.governor.adopt(replace(plan, budget_bytes=plan.peak_bytes))
    system = {"role": "system", "content": "the rain in spain"}
    chats = [[system, {"role": "user", "content": text}] for text in "abcdef"]
    counts = []
    with model.observing(lambda *_: counts.append(len(model.prefix_cache.entries))):
        steps = list(mlx_kimi.stream_batch(*loaded, chats, 2, thinking=False))
    assert max(counts[:6]) == 1  # in the first three passes, each of two MoE layers, the batch is full
    assert {index for index, step in steps if step.cached_tokens} == {3, 4, 5}


def test_the_states_of_finished_replies_are_freed_as_new_requests_start(tiny, load, monkeypatch):
    """When a whole batch ends at once, its last states and the next batch's new ones would be twice the plan's."""
    model, _ = loaded = load(tiny("brief"), context=256, batch=4)
    model.governor.adopt(replace(model.plan, prefix_entries=0))
    make_cache, entries_held = model.runner.make_cache, []
    monkeypatch.setattr(
        model.runner, "make_cache", lambda: entries_held.append(len(model.prefix_cache.entries)) or make_cache()
    )
    mlx_kimi.batch_generate(*loaded, PROMPTS, 2)
    assert entries_held[:5] == [0, 0, 0, 0, 4] and max(entries_held[5:]) < 4


def test_a_batch_gives_back_the_memory_that_it_borrowed(tiny, load):
    model, _ = loaded = load(tiny("brief"), context=256)
    before = model.plan
    steps = mlx_kimi.stream_batch(*loaded, PROMPTS, 3)
    next(steps)
    assert model.plan.batch == 8
    steps.close()
    entries = model.prefix_cache.entries
    kv_caches = len({entry.sequence_id for entry in entries}) * before.kv_bytes(256)
    assert model.plan == before
    assert 0 < len(entries) * before.footprint.prefix_entry_bytes + kv_caches <= before.prefix_cache_room()
    with pytest.raises(AttributeError):
        model.plan = before


def test_batch_memory_stays_while_another_engine_uses_it(tiny, load):
    model, _ = loaded = load(tiny("brief"), context=256)
    with Engine(*loaded, max_batch=4):
        Engine(*loaded, max_batch=2).close()
        assert model.plan.batch == 4
    assert model.plan.batch == 1


def test_a_new_prompt_never_makes_a_decoding_request_wait(tiny, load):
    model, _ = loaded = load(tiny("brief"), context=256)
    with Engine(*loaded, max_batch=6) as engine:
        model.governor.adopt(replace(model.plan, pass_rows=6))
        decoding = {engine.add(make_request(*loaded, [token], max_tokens=5)) for token in range(5)}
        engine.step()
        engine.add(make_request(*loaded, [7, 8], max_tokens=1))
        assert {request_id for request_id, _ in engine.step()} == decoding


def test_a_request_that_was_preempted_is_saved_when_the_engine_closes(tiny, load, tmp_path):
    model, _ = loaded = load(tiny("brief"), context=256, batch=2)
    with Engine(*loaded, max_batch=2) as engine:
        engine.add(make_request(*loaded, IDS[:2], max_tokens=20))
        second = engine.add(make_request(*loaded, IDS[2:6], max_tokens=20, prompt_cache_file=tmp_path / "state"))
        results = defaultdict(list)
        run_steps(engine, results, 3)
        plan = model.plan
        model.governor.adopt(replace(plan, batch=1, prefix_entries=0))
        kept = model.prefix_cache.entries
        assert second not in {request_id for request_id, _ in engine.step()}
        model.prefix_cache.entries = kept  # as if there had been room for its entry
    steps = mlx_kimi.stream_generate(
        *load(tiny("brief")), IDS[2:6] + results[second], 1, prompt_cache_file=tmp_path / "state"
    )
    assert next(steps).cached_tokens == 4 + 2


def test_further_replies_draft_only_while_there_is_memory_for_it(tiny, load, always_verify, draft_with):
    model, _ = loaded = load(tiny("brief"), context=256, batch=3, draft="ngram")
    draft_with(lambda ids: [1, 1])
    for spare_entries, wanted_rows in ((0, 3 + 2), (10_000, 3 * 3)):
        model.governor.adopt(replace(model.plan, prefix_entries=spare_entries))
        model.prefix_cache.clear()
        with passes(model) as rows:
            mlx_kimi.batch_generate(*loaded, PROMPTS[:3], 4)
        assert rows[1] == wanted_rows


def test_experts_are_prefetched_for_a_few_rows_and_no_bit_changes(backend, tiny, load, monkeypatch):
    monkeypatch.setattr(prefetch, "MIN_PRECISION", 0)
    folder = tiny("k3")
    cached, _ = load(folder, backend=backend)
    logits(cached, IDS * 3)
    assert cached.stats.prefetched == 0  # a prompt's pass has too many rows
    streaming, _ = load(folder, backend=backend, expert_cache=14 * cached.plan.footprint.slot_bytes)
    assert np.array_equal(logits(streaming, IDS[:12], [4]), logits(cached, IDS[:12], [4]))
    assert streaming.stats.prefetched > 0


def test_a_batch_file_takes_drafts_and_a_prompt_cache_file(tmp_path, always_verify):
    prompt = "What is a river? What is a river?"
    (tmp_path / "batch").write_text(json.dumps(prompt))
    flags = [
        "--batch-file",
        tmp_path / "batch",
        "-m",
        "12",
        "--draft",
        "ngram",
        "--prompt-cache-file",
        tmp_path / "state",
    ]
    first, second = (json.loads(invoke("generate", *flags).stdout) for _ in range(2))
    assert first["tokens"] == second["tokens"] == reported("generate", "-p", prompt, "-m", "12")["tokens"]
    assert first["drafted_tokens"] > 0 == first["cached_tokens"] and second["cached_tokens"] == second["prompt_tokens"]
