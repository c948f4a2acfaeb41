"""Reading replies, and controlling them: thinking, tools, limits, and mlx-lm's samplers."""

import json
import random
from functools import reduce

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from support import IDS, error, logits, passes, scripted

import mlx_kimi
from mlx_kimi.text.tokenizer import Delta

USER = [{"role": "user", "content": "the rain"}]
ARGUMENTS = '{"q": "<|close|> é \\"x\\"", "a&\\"b": [1,2], "n": 1e2, "z": null}'
CALLS = [
    {"id": f"functions.{name}:{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
    for i, (name, arguments) in enumerate([("find", ARGUMENTS), ("now", "{}"), ("raw", "[1")])
]
REPLY = {"role": "assistant", "reasoning_content": "hm 世界", "content": "<|sep|>é 🙂", "tool_calls": CALLS}


def read(tokenizer, ids):
    """Parses a reply's tokens into its reasoning, its text and its tool calls."""
    parser = tokenizer.reply_parser({})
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
    (plain,) = mlx_kimi.stream_generate(model, tokenizer, IDS, 1, logprobs=True)
    last = logits(model, IDS)[-1]
    assert error(plain.logprobs, last - np.log(np.exp(last).sum())) < 1e-5
    with pytest.raises(mlx_kimi.InputError, match="replaces temp"):
        mlx_kimi.generate(model, tokenizer, IDS, 1, temp=1.0, **options)
