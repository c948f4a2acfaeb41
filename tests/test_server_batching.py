"""Continuous batching: its line in the plan, who shares a pass, and what one request can do to another."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest
from serving import ask, idle, said, serving
from support import IDS, passes

import mlx_kimi
from mlx_kimi.api.requests import make_request
from mlx_kimi.engine.engine import Engine

pytestmark = pytest.mark.xdist_group("batching")
WORDS = "one two three four five six seven eight nine ten"


def run(engine, requests=()):
    """Returns each request's steps, by its id."""
    steps = {}
    for request in requests:
        engine.add(request)
    while engine.has_unfinished:
        for request_id, step in engine.step():
            steps.setdefault(request_id, []).append(step)
    return steps


@pytest.mark.parametrize(("model", "ram"), [("kimi-k3", "64GiB"), ("kimi-k3", "512GiB"), ("glm-5.2", "64GiB")])
def test_the_automatic_batch_costs_the_expert_cache_little(model, ram):
    single, batched = (mlx_kimi.plan(model, ram=ram, batch=batch) for batch in (1, "auto"))
    assert batched.fits and batched.batch >= 3 and 0 < batched.lines["batch"] < 0.1 * single.expert_cache_bytes
    assert batched.expert_cache_bytes > 0.9 * single.expert_cache_bytes
    assert (batched.context, batched.floor_bytes) == (single.context, single.floor_bytes)
    assert batched.prefix_cache_room(5000) == single.prefix_cache_room(5000)
    assert mlx_kimi.plan(model, ram=ram, batch="auto", budget=single.floor_bytes, context=single.context).fits


def test_a_request_that_runs_alone_has_the_same_logits_in_any_company(tiny, load):
    loaded = load(tiny("k3"), batch=3)
    seeded = replace(make_request(*loaded, IDS, max_tokens=4, logprobs=True), runs_alone=True)
    others = [make_request(*loaded, IDS[i:9], max_tokens=4) for i in (1, 2)]
    with Engine(*loaded) as engine:
        wanted = run(engine, [seeded])[0]
    loaded[0].prefix_cache.clear()
    with Engine(*loaded, 3) as engine, passes(loaded[0]) as rows:
        got = run(engine, [others[0], seeded, others[1]])[1]
    assert np.array_equal([step.logprobs for step in got], [step.logprobs for step in wanted])
    assert rows == [len(IDS), 15, 1, 2, 1, 2, 1, 2]  # it takes turns with the two that share


@pytest.mark.parametrize("batch_limit", [0, None])
def test_a_batch_never_evicts_a_conversations_latest_state(batch_limit, tiny, load):
    model, tokenizer = loaded = load(tiny("brief"), batch=4, context=1024)
    model.governor.adopt(replace(model.plan, batch_limit=batch_limit, prefix_entries=4))
    history = [{"role": "user", "content": "a conversation " * 20}]
    first = list(mlx_kimi.stream_generate(*loaded, history, 3, thinking=False))[-1]
    crowd = [make_request(*loaded, [i] * 300, max_tokens=6) for i in range(4)]
    with Engine(*loaded, 4, keeps_conversations=True) as engine, passes(model) as rows:
        for request in crowd:
            engine.add(request)
        for _ in range(4):
            engine.step()
        assert (
            model.prefix_cache.match_length(tokenizer.apply_chat_template(history, thinking=False))
            == first.prompt_tokens
        )
        assert (rows[-1] == 4) == (batch_limit is None)  # with no memory of its own, the batch is smaller
        assert len(run(engine)) == 4


def test_an_aborted_long_prompt_does_not_hold_up_the_pass_that_it_shares(tiny, load):
    loaded = load(tiny("brief"), batch=2)
    wanted = [step.token for step in mlx_kimi.stream_generate(*loaded, IDS, 4)]
    loaded[0].prefix_cache.clear()
    with Engine(*loaded, 2) as engine:
        engine.add(make_request(*loaded, IDS, max_tokens=4))
        ((_, first),) = engine.step()
        engine.add(make_request(*loaded, [7] * 400, max_tokens=1, prompt_progress_callback=lambda *_: engine.abort(1)))
        with passes(loaded[0]) as rows:
            steps = run(engine)
    assert [step.token for step in [first, *steps[0]]] == wanted and rows == [1, 1, 1] and 1 not in steps


def test_clients_share_passes_and_do_not_disturb_each_other():
    def stream_text(text, num_chunks=None):
        with ask(server, text, stream=True) as stream:
            pieces = (chunk.choices[0].delta.content for chunk in stream)
            timed = [
                (piece, time.monotonic())
                for piece, _ in zip(filter(None, pieces), range(num_chunks or 99), strict=False)
            ]
        return "".join(piece for piece, _ in timed), timed[0][1], timed[-1][1]

    with serving("--context", "512", scripted=True) as server, ThreadPoolExecutor(5) as threads:
        assert "Up to 8 replies" in server.log()
        staying = [threads.submit(stream_text, f"{name} slowly [[{WORDS} {WORDS}]]") for name in ("A", "B")]
        leaving = threads.submit(stream_text, f"C slowly [[{WORDS * 9}]]", 3)
        assert leaving.result()[0].startswith("one")
        with pytest.raises(openai.InternalServerError):
            said(server, "explode")
        (first, first_began, first_ended), (second, second_began, second_ended) = (each.result() for each in staying)
        assert first == second == f"{WORDS} {WORDS}"
        assert first_began < second_ended and second_began < first_ended  # neither waited for the other to end
        idle(server)
