"""Schemas and tool calls that a grammar enforces. The jsonschema package judges what comes out."""

import importlib.util
import json
import random
from typing import Literal

import hosted_models
import jsonschema
import mlx.core as mx
import numpy as np
import pydantic
import pytest
from call_syntaxes import (
    CALLS,
    K3_CALLS,
    SYNTAXES,
    TOOLS,
    USER,
    calls_of,
    parse,
    template_for,
    tokenizer_for,
    tool,
    write_tokenizer,
)
from support import invoke, passes, refusal, reported

import mlx_kimi
from mlx_kimi.engine.constraint import Constraint, compile_grammar
from mlx_kimi.engine.outputs import Completion
from mlx_kimi.text.chat_options import OutputRules

PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Oban", "Ob", "a<b", 7, None]},
        "note": {"type": "string", "minLength": 2, "maxLength": 5},
        "code": {"anyOf": [{"type": "string", "pattern": r"^\d{2}/[a-c]$|^x$"}, {"type": "null"}]},
        "day": {"type": "string", "format": "date"},
        'size "m"': {"type": "integer", "minimum": -3, "maximum": 40},
        "route": {"$ref": "#/$defs/route"},
        "either": {"oneOf": [{"type": "boolean"}, {"const": "no"}]},
    },
    "required": ["port", "day", "route"],
    "additionalProperties": False,
    "$defs": {
        "route": {
            "type": "object",
            "properties": {"via": {"type": "array", "items": {"$ref": "#/$defs/route"}, "maxItems": 1}},
            "additionalProperties": False,
        }
    },
}
PLAIN_KEYS = json.loads(json.dumps(PARAMETERS).replace('size \\"m\\"', "size"))


class Tide(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    harbour_of_departure: Literal["Oban", "Mallaig"]
    is_a_spring_tide: bool


@pytest.fixture(params=[*((name, flag) for name in SYNTAXES for flag in (True, False)), "k3", "linear"], ids=str)
def tokenizer(request, tiny):
    name = request.param
    return mlx_kimi.load_tokenizer(tiny(name)) if isinstance(name, str) else tokenizer_for(*name)


def constraint_for(tokenizer, **options):
    start = tokenizer.chat_prompt(USER, options, None, None).reply_start
    return Constraint(compile_grammar(OutputRules.parse(options), tokenizer, start), tokenizer.vocab_size)


def any_reply(tokenizer, choose, **options):
    """Parses a reply whose tokens are chosen at random from those that the grammar allows."""
    constraint, ids = constraint_for(tokenizer, **options), []
    for _ in range(5000):
        if constraint.allowed is None:
            token = constraint.corrected(choose.choice([*tokenizer.encode("m"), *tokenizer.eos_token_ids]))
        else:
            token = int(choose.choice(np.flatnonzero(constraint.allowed)))
        if token in tokenizer.eos_token_ids:
            return parse(tokenizer, ids, **options)[1]
        constraint.consume(token)
        ids.append(token)
    raise AssertionError(f"The reply does not end: {tokenizer.decode(ids)}")


def test_any_reply_that_the_grammar_allows_is_valid(tokenizer):
    choose = random.Random(0)
    schema = PARAMETERS if tokenizer.reply_format.answer_end else PLAIN_KEYS  # only K3 escapes a key
    tools = [tool("tide", strict=True, **schema), tool("tide_2", properties={})]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    named = {"type": "function", "function": {"name": "tide"}}
    keys = set()
    for i in range(10):
        reply = any_reply(tokenizer, choose, tools=tools, tool_choice=named, thinking=i % 2 == 0)
        ((name, arguments),) = calls_of(reply)
        assert (name, reply.text) == ("tide", "")
        validator.validate(arguments)
        keys |= arguments.keys()
        reply = any_reply(tokenizer, choose, response_format=Tide, thinking=i % 2 == 0)
        Tide.model_validate_json(reply.text)
    assert len(keys) > len(schema["required"])


def accepts(tokenizer, text, **options):
    constraint = constraint_for(tokenizer, thinking=False, **options)
    try:
        for token in [*tokenizer.encode(text, allow_special_tokens=True), max(tokenizer.eos_token_ids)]:
            constraint.consume(token)
    except mlx_kimi.InputError:
        return False
    return True


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", [*SYNTAXES, "k3"])
def test_the_grammar_allows_what_a_model_writes(name, has_markers, tiny):
    if name == "k3":
        tokenizer, calls = mlx_kimi.load_tokenizer(tiny("k3")), K3_CALLS
        end = "<|close|>response<|sep|><|close|>message<|sep|>"
    else:
        tokenizer, calls, end = tokenizer_for(name, has_markers), SYNTAXES[name].calls, ""
    strict = [tool(each["function"]["name"], True, **each["function"]["parameters"]) for each in TOOLS]
    bare, schema = calls.lstrip("\n"), {"type": "integer"}
    assert accepts(tokenizer, "I <will>." + calls, tools=strict) and accepts(tokenizer, "a < b" + end, tools=strict)
    assert accepts(tokenizer, "So." + calls, tools=[*TOOLS, tool("other", True)])
    assert accepts(tokenizer, bare, tools=TOOLS, tool_choice="required")
    assert accepts(tokenizer, bare, tools=TOOLS, response_format=schema)
    assert accepts(tokenizer, "12" + end, tools=TOOLS, response_format=schema)
    assert accepts(tokenizer, "No." + end, tools=TOOLS, tool_choice="none")
    assert not accepts(tokenizer, "No." + end, tools=TOOLS, tool_choice="required")
    assert not accepts(tokenizer, "So." + calls, tools=TOOLS, tool_choice="none")
    assert not accepts(tokenizer, bare, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert not accepts(tokenizer, calls.replace("[345, 678]", "345"), tools=strict)
    assert not accepts(tokenizer, calls.replace("now", "then"), tools=strict)
    spelled = calls.replace("<|tool_call|>", "<tool_call>")  # as Granite 3.1 does
    assert accepts(tokenizer, spelled, tools=strict) and not accepts(
        tokenizer, spelled.replace("now", "x"), tools=strict
    )
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert not accepts(tokenizer, calls, tools=TOOLS, tool_choice=only_now)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "text-ish"}, "text-ish"),
        ({"$ref": f"file://{__file__}"}, "not fetch|outside"),
        ({"$ref": "#/nowhere"}, "nowhere"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(schema, cause, tiny):
    tokenizer, parameters = mlx_kimi.load_tokenizer(tiny("k3")), {"properties": {"k": schema}, "required": ["k"]}
    with pytest.raises(mlx_kimi.InputError, match=f"response_format cannot be enforced: .*({cause})"):
        constraint_for(tokenizer, response_format=schema, tools=TOOLS)
    with pytest.raises(mlx_kimi.InputError, match=f"the tool 'f' cannot be enforced: .*({cause})"):
        constraint_for(tokenizer, tools=[*TOOLS, tool("f", True, **parameters)])
    assert accepts(tokenizer, K3_CALLS, tools=[tool("edit", **parameters), TOOLS[1]], tool_choice="required")


def complete(*arguments, **options):
    completion = Completion()
    for step in mlx_kimi.stream_generate(*arguments, **options):
        completion.add(step)
    return completion


def test_forced_tokens_share_a_pass(tiny, load):
    model, tokenizer = load(tiny("brief"))
    with passes(model) as rows:
        reply = complete(model, tokenizer, USER, response_format=Tide, thinking=False)
    Tide.model_validate_json(reply.text)
    # One pass for each choice: the first has the prompt, and nothing after the last needs one.
    assert len(rows) == 2 and rows[0] > reply.last_step.prompt_tokens + 20 and len(reply.tokens) > 60
    assert reply.finish_reason == "stop"
    scored = list(mlx_kimi.stream_generate(model, tokenizer, USER, response_format=Tide, thinking=False, logprobs=True))
    assert [step.token for step in scored] == reply.tokens
    assert sum(step.logprobs[step.token].item() < 0 for step in scored) == 2


def test_a_prompt_is_computed_even_if_its_whole_reply_is_forced(tiny, load):
    loaded = load(tiny("brief"))
    first, second = (complete(*loaded, USER, response_format={"const": "a"}, thinking=False) for _ in range(2))
    assert first.text == second.text == '"a"' and second.last_step.cached_tokens == second.last_step.prompt_tokens


def test_with_reasoning_drafts_and_resuming(tiny, load, always_verify, draft_with):
    loaded = load(tiny("brief"))
    tools = [tool("tide", True, **PARAMETERS)]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_thinking_tokens": 4}
    options |= {"temp": 1.0, "seed": 1}
    wanted = complete(*loaded, USER, **options)
    assert wanted.reasoning and wanted.finish_reason == "stop"
    jsonschema.validate(calls_of(wanted)[0][1], PARAMETERS)
    for cut in (2, 6, len(wanted.tokens) // 2):
        assert complete(*loaded, USER, begun=wanted.tokens[:cut], **options).tokens == wanted.tokens
    start = wanted.last_step.prompt_tokens
    draft_with(lambda ids: [*wanted.tokens[len(ids) - start :][:3], 5, 6])
    drafted = complete(*loaded, USER, draft="ngram", **options)
    assert drafted.tokens == wanted.tokens and drafted.drafted_tokens > 5
    with pytest.raises(mlx_kimi.InputError, match="does not allow"):
        complete(*loaded, USER, begun=[65], response_format=Tide, thinking=False)


def test_a_hosted_model_may_reason_first_and_a_continued_answer_counts(tmp_path, load):
    folder = write_tokenizer(hosted_models.write(tmp_path, "qwen3_moe"), template_for("glm"), SYNTAXES["glm"].markers)
    loaded = load(folder)
    think_and_stop = [lambda ids, logits: logits + 100 * (mx.arange(320) == (256 if ids[-1].item() == 258 else 258))]
    reply = complete(*loaded, USER, 200, response_format=Tide, logits_processors=think_and_stop)
    Tide.model_validate_json(reply.text)
    assert reply.tokens[:2] == [258, 259] and reply.finish_reason == "stop"
    begun = {"role": "assistant", "content": '{\n "harbour_of_departure":"M', "partial": True}
    text = mlx_kimi.generate(*loaded, [*USER, begun], response_format=Tide)
    assert Tide.model_validate_json(begun["content"] + text).harbour_of_departure == "Mallaig"
    with pytest.raises(mlx_kimi.InputError, match="does not follow"):
        mlx_kimi.generate(*loaded, [*USER, begun | {"content": "Well"}], response_format=Tide)
    called = complete(*loaded, USER, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}})
    assert calls_of(called) == CALLS[1:]


def test_a_chat_keeps_its_pydantic_class_when_it_is_saved(tmp_path, load):
    loaded = load("demo")
    chat, later = mlx_kimi.Chat(*loaded), mlx_kimi.Chat(*loaded)
    chat("Tide?", response_format=Tide, max_tokens=5)
    chat.save(tmp_path / "chat")
    later.load(tmp_path / "chat")
    Tide.model_validate_json(later.resume(response_format=Tide))


def test_the_command(tmp_path):
    schema = json.dumps(Tide.model_json_schema())
    (tmp_path / "schema").write_text(schema, encoding="utf-16")
    whole = reported("generate", "-p", "Tide?", "--json-schema", schema)["text"]
    Tide.model_validate_json(whole)
    output = ["--output", tmp_path / "answer"]
    invoke("generate", "-p", "Tide?", "--json-schema", tmp_path / "schema", "-m", "9", *output)
    assert "--json-schema" in refusal("generate", *output, "--resume", "--json-schema", "{}")
    invoke("generate", *output, "--resume")
    assert (tmp_path / "answer").read_text() == whole
    Tide.model_validate_json(reported("generate", "-p", "a", "--ignore-chat-template", "--json-schema", schema)["text"])
    for bad in ("{", tmp_path / "missing", tmp_path):
        assert "--json-schema" in refusal("generate", "-p", "a", "--json-schema", bad, "--model", "none")


def test_without_llguidance(load, monkeypatch):
    loaded, find_spec = load("demo"), importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: name != "llguidance" and find_spec(name, *more)
    )
    with pytest.warns(UserWarning, match="not enforced"):  # as version 0.1 did, K3 is only told the format
        assert mlx_kimi.generate(*loaded, USER, 3, response_format={"type": "json_object"})
    with pytest.raises(mlx_kimi.UnsupportedError, match=r"mlx-kimi\[server\]"):
        mlx_kimi.generate(*loaded, USER, 3, response_format=Tide)
