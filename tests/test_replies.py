"""Reading replies, and controlling them: thinking, tools, limits, and mlx-lm's samplers."""

import json
import random
from functools import reduce

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from support import IDS, error, in_blocks, logits, passes, refusal, reported, scripted

import mlx_kimi
from mlx_kimi.text.parsers.base import Delta
from mlx_kimi.text.prompt import ReplyStart

USER = [{"role": "user", "content": "the rain"}]
ARGUMENTS = '{"q": "<|close|> é \\"x\\"", "a&\\"b": [1,2], "n": 1e2, "z": null}'
CALLS = [
    {"id": f"functions.{name}:{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
    for i, (name, arguments) in enumerate([("find", ARGUMENTS), ("now", "{}"), ("raw", "[1")])
]
REPLY = {"role": "assistant", "reasoning_content": "hm 世界", "content": "<|sep|>é 🙂", "tool_calls": CALLS}


def read(tokenizer, ids):
    """Parses a reply's tokens into its reasoning, its text and its tool calls."""
    parser = tokenizer.reply_parser({}, ReplyStart(is_reasoning=True))
    whole = reduce(Delta.then, [*map(parser.add, ids), parser.finish()])
    return whole.reasoning, whole.text, [call["function"] for call in whole.tool_calls]


@pytest.mark.parametrize("name", ["k3", "linear"])
def test_a_reply_reads_back_however_its_tokens_fall_and_wherever_it_is_cut(name, tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny(name))
    whole = tokenizer.apply_chat_template([*USER, REPLY], add_generation_prompt=False)
    ids = whole[len(tokenizer.apply_chat_template(USER)) :]
    wanted_reasoning = REPLY["reasoning_content"] if name == "k3" else ""
    wanted = wanted_reasoning, REPLY["content"], [call["function"] for call in CALLS]
    bytewise = []  # the same reply, with each ordinary token split into one token per byte
    for token in ids:
        bytewise += [token] if token >= tokenizer.first_special else tokenizer.token_bytes(token)
    assert read(tokenizer, ids) == read(tokenizer, bytewise) == wanted
    counts = set()
    for cut in range(len(bytewise)):
        reasoning, text, calls = read(tokenizer, bytewise[:cut])
        assert wanted[0].startswith(reasoning.rstrip("\ufffd")) and wanted[1].startswith(text.rstrip("\ufffd"))
        assert calls == wanted[2][: len(calls)]
        counts.add(len(calls))
    assert counts == {0, 1, 2, 3}


def test_a_reply_may_skip_or_fail_to_close_an_element(tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny("k3"))
    choose = random.Random(0)
    careless = 'a<|open|>response<|sep|>b<|open|>call tool="f"<|sep|><|open|>argument key="k" type="number"<|sep|>x'
    ids = tokenizer.encode(careless + "<|close|>argument<|sep|><|close|>tools<|sep|>", allow_special_tokens=True)
    assert read(tokenizer, ids) == ("a", "b", [{"name": "f", "arguments": '{"k": "x"}'}])
    for _ in range(300):
        for call in read(tokenizer, [i for i in ids * 2 if choose.random() < 0.95])[2]:
            assert call["name"] and isinstance(call["arguments"], str)


@pytest.mark.parametrize("name", ["k3", "linear"])
def test_markers_in_tools_and_results_stay_text(name, tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny(name))

    def markers(text):
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": text, "content": text}]
        return [i for i in tokenizer.apply_chat_template(turns, tools=[{text: text}]) if i >= tokenizer.first_special]

    assert all(
        markers(text) == markers("x") for text in [*list(tokenizer.special_tokens)[:22], "<|kimi_image_placeholder|>"]
    )


@pytest.mark.parametrize("limit", [0, 3])
def test_thinking_is_closed_in_one_pass_and_stops_apply_to_the_answer_alone(limit, tiny, load):
    model, tokenizer = load(tiny("k3"))
    close = "<|close|>think<|sep|><|open|>response<|sep|>"
    closing_tokens = len(tokenizer.encode(close, allow_special_tokens=True))
    script = scripted(tokenizer, "XYZ" + "?" * closing_tokens + "ABYC" if limit else "ABYC")
    with passes(model) as rows:
        steps = list(
            mlx_kimi.stream_generate(
                model, tokenizer, USER, max_thinking_tokens=limit, stop="Y", logits_processors=[script]
            )
        )
    assert "".join(step.reasoning for step in steps) == "XYZ"[:limit]
    assert "".join(step.text for step in steps) == "AB"
    assert tokenizer.decode([step.token for step in steps]) == "XYZ"[:limit] + close + "ABY"
    size = steps[0].prompt_tokens
    assert rows == ([size, 1, 1, 1 + closing_tokens, 1, 1] if limit else [size + closing_tokens, 1, 1])


def test_a_cut_reply_names_its_limit(tiny, load):
    model, tokenizer = load(tiny("k3"), context=len(IDS) + 4)
    ends = [list(mlx_kimi.stream_generate(model, tokenizer, IDS, max_tokens))[-1] for max_tokens in (3, None)]
    assert [(step.finish_reason, step.limit, step.generation_tokens) for step in ends] == [
        ("length", "max_tokens", 3),
        ("length", "context", 5),
    ]


@pytest.mark.parametrize("name", ["k3", "linear"])
def test_mlx_lms_samplers_and_logits_processors(name, tiny, load):
    model, tokenizer = load(tiny(name))
    options = {
        "sampler": make_sampler(0.9, top_k=20),
        "logits_processors": make_logits_processors({7: 2.0} | dict.fromkeys(tokenizer.eos_token_ids, -99.0), 1.8),
    }
    mx.random.seed(1)
    theirs = [
        (token, np.array(logprobs)) for token, logprobs in generate_step(mx.array(IDS), model, max_tokens=12, **options)
    ]
    for _ in range(2):  # The second run uses a prefix cache entry, whose logits the processors must not have changed.
        mx.random.seed(1)
        ours = list(mlx_kimi.stream_generate(model, tokenizer, IDS, 12, logprobs=True, **options))
        assert [step.token for step in ours] == [token for token, _ in theirs]
        assert max(error(step.logprobs, wanted) for step, (_, wanted) in zip(ours, theirs, strict=True)) < 1e-5
    penalties = {"logit_bias": {7: 2.0}, "repetition_penalty": 1.8, "frequency_penalty": 1.0, "presence_penalty": -0.5}
    penalties |= {"repetition_context_size": 3, "frequency_context_size": 0}
    by_name, by_hand = (
        [np.array(step.logprobs) for step in mlx_kimi.stream_generate(model, tokenizer, IDS, 6, logprobs=True, **given)]
        for given in (penalties, {"logits_processors": make_logits_processors(**penalties)})
    )
    assert np.array_equal(by_name, by_hand)
    (plain,) = mlx_kimi.stream_generate(model, tokenizer, IDS, 1, logprobs=True)
    last = logits(model, IDS)[-1]
    assert error(plain.logprobs, last - np.log(np.exp(last).sum())) < 1e-5
    with pytest.raises(mlx_kimi.InputError, match="replaces temp"):
        mlx_kimi.generate(model, tokenizer, IDS, 1, temp=1.0, **options)


def test_a_prompts_log_probabilities_over_several_passes(tiny, load):
    model, tokenizer = load(tiny("brief"))
    scores = logits(model, IDS).astype(np.float64)
    scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
    with passes(in_blocks(model, 8)) as rows:
        step, _ = mlx_kimi.stream_generate(model, tokenizer, IDS, 2, prompt_logprobs=2)
    assert rows == [8, 8, 5, 1] and step.token == scores[-1].argmax()
    assert [each.token for each in step.prompt_logprobs] == IDS[1:]
    assert np.allclose([each.logprob for each in step.prompt_logprobs], scores[range(20), IDS[1:]], atol=1e-4)
    assert [list(each.top_logprobs) for each in step.prompt_logprobs] == np.argsort(-scores)[:20, :2].tolist()
    plan = mlx_kimi.plan("kimi-k3", ram="64GiB")
    lent = plan.expert_cache_bytes - plan.footprint.cache_bytes(plan.slots_during(1024, 1024))
    assert plan.scored_rows == 1024 and plan.peak_bytes + 1024 * 163840 * 4 - lent < plan.budget_bytes


def test_the_commands_flags_for_markers_and_a_begun_answer():
    raw = ["generate", "-p", "<|open|>", "-m", "1", "--ignore-chat-template"]
    assert reported(*raw)["prompt_tokens"] > reported(*raw, "--allow-special-tokens")["prompt_tokens"] == 1
    assert "--ignore-chat-template" in refusal(*raw[:-1], "--allow-special-tokens")
    chat = ["generate", "-p", "What is a river?"]
    whole = reported(*chat)["text"]
    start = whole[: whole.index(" ", 8)]
    assert start + reported(*chat, "--prefill-response", start)["text"] == whole
    assert reported(*chat, "-m", "2", "--logit-bias", '{"97": 100}')["tokens"] == [97, 97]
