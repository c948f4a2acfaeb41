"""Tool calls and reasoning in every model's syntax: what a template is given, and how a reply is read."""

import json
import random
import re

import pytest
from call_syntaxes import (
    CALLS,
    K3_CALLS,
    REPLY,
    SYNTAXES,
    TOOLS,
    TURNS,
    USER,
    calls_of,
    parse,
    tokenizer_for,
    tokenizer_with,
    tool,
)
from tokenizers import Tokenizer, decoders, models, normalizers

import mlx_kimi
from mlx_kimi.engine.outputs import Step
from mlx_kimi.server.events import Reply, Token
from mlx_kimi.text.tools.partial_json import closable_prefix, completed

HOSTED = [(name, has_markers) for name in SYNTAXES for has_markers in (True, False)]
THOUGHT, ANSWER = "Hmm, 世界.", "Quite sø 🙂."


def marked(tokenizer, text):
    return tokenizer.encode(text, allow_special_tokens=True)


@pytest.fixture(params=[*HOSTED, "k3", "linear"], ids=str)
def whole_reply(request, tiny):
    """A tokenizer, and the ids of a reply that has reasoning if it can, an answer and both `CALLS`."""
    if request.param == "k3":
        tokenizer = mlx_kimi.load_tokenizer(tiny("k3"))
        text = f"{THOUGHT}<|close|>think<|sep|><|open|>response<|sep|>{ANSWER}{K3_CALLS}"
    elif request.param == "linear":
        tokenizer, text = mlx_kimi.load_tokenizer(tiny("linear")), ANSWER + SYNTAXES["kimi-k2"].calls
    else:
        tokenizer, text = tokenizer_for(*request.param), f"{THOUGHT}</think>{ANSWER}{SYNTAXES[request.param[0]].calls}"
    return tokenizer, marked(tokenizer, text)


def test_a_reply_is_read(whole_reply):
    tokenizer, ids = whole_reply
    _, whole = parse(tokenizer, ids, tools=TOOLS, thinking=True)
    assert (whole.text, calls_of(whole)) == (ANSWER, CALLS)
    assert whole.reasoning == (THOUGHT if THOUGHT in tokenizer.decode(ids) else "")
    assert len({call["id"] for call in whole.tool_calls}) == 2


def test_a_call_that_the_end_token_leaves_open_is_closed(whole_reply):
    tokenizer, ids = whole_reply
    cut = next(length for length in range(len(ids)) if tokenizer.decode(ids[:length]).endswith("Ωne"))
    _, whole = parse(tokenizer, ids[:cut], tools=TOOLS, thinking=True)
    assert (whole.text, calls_of(whole)) == (ANSWER, [("edit", {"text": "  Ωne"})])
    assert not parse(tokenizer, ids[:cut], by_eos=False, tools=TOOLS, thinking=True)[1].tool_calls


def test_whatever_is_dropped_or_cut_the_stream_adds_up_and_no_text_is_lost(whole_reply):
    tokenizer, ids = whole_reply
    choose = random.Random(0)
    for _ in range(150):
        rate, by_eos = choose.choice([0, 0.1, 0.4]), choose.random() < 0.6
        kept = [token for token in ids if token not in tokenizer.marker_ids or choose.random() >= rate]
        kept = kept[: choose.choice([len(kept), choose.randrange(len(kept))])]
        deltas, whole = parse(tokenizer, kept, by_eos, tools=TOOLS, thinking=True)
        written = tokenizer.decode(kept)

        reply, streamed = Reply(), {}
        for delta in deltas:
            last = "stop" if delta is deltas[-1] else None
            step = Step(0, delta.text, delta.reasoning, delta.tool_calls, last, *[None] * 9, delta.tool_call_parts)
            for event in reply.add(Token(0, step, None)):
                assert (event.type == "start") != (event.part.index in streamed), written
                streamed[event.part.index] = streamed.get(event.part.index, "") + event.text
        assert list(streamed.values()) == [part.text for part in reply.parts]
        assert (reply.text_of("reasoning"), reply.text_of("text")) == (whole.reasoning, whole.text)
        calls = [{"name": part.name, "arguments": part.text} for part in reply.parts if part.kind == "tool_call"]
        finished = [call["function"] for call in whole.tool_calls]
        assert calls[: len(finished)] == finished and len(calls) - len(finished) <= (not by_eos), written
        if by_eos and rate == 0:
            assert all(isinstance(arguments, dict) for _, arguments in calls_of(whole)), written

        output = "".join(part.name + part.text for part in reply.parts)
        words = re.findall("Hmm|世界|Quite|sø|🙂|Ωne|two|<b>|345|678", written)
        assert [word for word in words if word not in output] == [], written


@pytest.mark.parametrize("end", ["<|close|>response<|sep|>", "<|close|>message<|sep|>", K3_CALLS])
def test_k3_may_answer_inside_its_think_element(end, tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny("k3"))
    _, whole = parse(tokenizer, marked(tokenizer, "Tuesday." + end))
    assert (whole.text, calls_of(whole)) == ("Tuesday.", CALLS if end == K3_CALLS else [])


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_may_end_the_reasoning_but_a_spelled_one_is_text(name):
    tokenizer, calls = tokenizer_for(name), SYNTAXES[name].calls
    _, whole = parse(tokenizer, marked(tokenizer, "Hm." + calls), tools=TOOLS, thinking=True)
    assert (whole.reasoning.strip("\n<"), whole.text, calls_of(whole)) == ("Hm.", "", CALLS)
    _, whole = parse(tokenizer, tokenizer.encode(calls), tools=TOOLS)
    assert (whole.text, whole.tool_calls) == (calls, ())
    user_text = [{"role": "user", "content": calls}]
    assert {*tokenizer.apply_chat_template(user_text)} & tokenizer.marker_ids == {256, 257}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "123", "123"),
        ({"type": ["string", "null"]}, "null", None),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"type": "integer"}, "12345678901234567891", 12345678901234567891),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a']", ["a"]),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, " x ", " x "),
    ],
)
def test_an_arguments_type_comes_from_its_schema(schema, text, value):
    tools = [tool("f", properties={"k": schema}, **{"$defs": {"code": {"enum": ["7"]}}})]
    for name, call in {
        "glm": f"<tool_call>f<arg_key>k</arg_key><arg_value>{text}</arg_value></tool_call>",
        "qwen3.5": f"<tool_call>\n<function=f>\n<parameter=k>\n{text}\n</parameter>\n</function>\n</tool_call>",
    }.items():
        tokenizer = tokenizer_for(name)
        assert calls_of(parse(tokenizer, marked(tokenizer, call), tools=tools)[1]) == [("f", {"k": value})], name


def test_granite_3_1_spells_its_own_start_of_a_call():
    tokenizer = tokenizer_for("granite")
    reply = tokenizer.encode('<tool_call>[{"arguments": {"text": "a"}, "name": "edit"}] Done.')
    _, whole = parse(tokenizer, reply, tools=TOOLS)
    assert (whole.text, calls_of(whole)) == (" Done.", [("edit", {"text": "a"})])


def test_another_of_mlx_lms_parsers():
    tokenizer = tokenizer_with("{{ tools }}[TOOL_CALLS]" + TURNS, ["[TOOL_CALLS]", "[ARGS]"])
    _, whole = parse(tokenizer, marked(tokenizer, 'So.[TOOL_CALLS]edit[ARGS]{"text": "a"}'), tools=TOOLS)
    assert (whole.text, calls_of(whole)) == ("So.", [("edit", {"text": "a"})])


def test_json_can_be_closed_wherever_it_is_cut():
    text = json.dumps({"a": [1.5e30, -2, {'b"': None}, []], "é\\": "x\n\u1234", "c": {"d": True}})
    starts = [closable_prefix(text[:cut])[0] for cut in range(len(text) + 1)]
    assert all(map(str.startswith, starts[1:], starts)) and starts[-1] == text
    assert all(isinstance(json.loads(completed(text[:cut])[0]), dict) for cut in range(1, len(text)))
    assert completed('{"a": "b", "ke') == ('{"a": "b"}', ', "ke')


def rendered(tokenizer, messages=USER, **options):
    return tokenizer.decode(tokenizer.apply_chat_template(messages, **options))


def test_past_calls_reach_a_template_as_objects():
    listing = "{% for c in messages[-1].tool_calls %}{{ c.function.arguments|tojson }}{% endfor %}"
    granite = tokenizer_for("granite")
    for given, wanted in [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        ("", {}),
        (None, {}),
        ("[1", {"arguments": "[1"}),
    ]:
        turn = [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": given}}]}]
        assert json.loads(rendered(tokenizer_with(listing), turn)) == wanted
        ids = granite.apply_chat_template(turn, add_generation_prompt=False)  # its template shows only the content
        assert calls_of(parse(granite, ids[:-1], tools=TOOLS)[1]) == [("f", wanted)]


def test_every_spelling_of_the_reasoning_options_reaches_a_template():
    shown = "{{ enable_thinking }},{{ reasoning_effort }},{{ clear_thinking }},{{ colour }}{# 'low' 'high' #}"
    tokenizer = tokenizer_with(shown)
    for options, wanted in [
        ({"reasoning_effort": "high"}, "True,high,,"),
        ({"reasoning_effort": "minimal"}, "True,low,,"),
        ({"reasoning_effort": "none", "thinking": True}, "False,,,"),
        ({"thinking_effort": "max"}, ",max,,"),
        ({"chat_template_kwargs": {"thinking": False, "colour": "red"}}, "False,,,red"),
        ({"chat_template_kwargs": {"reasoning_effort": "medium", "preserve_thinking": True}}, "True,high,False,"),
    ]:
        assert rendered(tokenizer, **options) == wanted
    for options in ({"chat_template_kwargs": {"size": 1}}, {"tools": TOOLS}, {"thinking_effort": "low"}):
        with pytest.warns(UserWarning, match="does not read ('size'|tools|reasoning_effort)"):
            rendered(tokenizer_with(TURNS), **options)
    for options in ({"reasoning_effort": "huge"}, {"chat_template_kwargs": {"chat_template": "mine"}}):
        with pytest.raises(mlx_kimi.InputError):
            rendered(tokenizer, **options)


def test_k3_takes_those_spellings_too(tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny("k3"))
    assert rendered(tokenizer, reasoning_effort="medium") == rendered(tokenizer, thinking_effort="high")
    off = {"enable_thinking": False, "clear_thinking": False}
    assert rendered(tokenizer, chat_template_kwargs=off) == rendered(tokenizer, thinking=False)
    with pytest.raises(mlx_kimi.InputError, match="clear_thinking"):
        rendered(tokenizer, chat_template_kwargs={"clear_thinking": True})


@pytest.mark.parametrize(
    ("name", "close"),
    [("k3", "<|close|>think<|sep|><|open|>response<|sep|>"), ("hosted", "</think>"), ("linear", None)],
)
def test_a_last_message_is_continued(name, close, tiny):
    tokenizer = tokenizer_with(TURNS + REPLY) if name == "hosted" else mlx_kimi.load_tokenizer(tiny(name))
    last = {"role": "assistant", "content": "A<|end|>"}
    wanted = tokenizer.apply_chat_template(USER, thinking=False) + tokenizer.encode(last["content"])
    for key in ("partial", "prefix"):
        assert tokenizer.apply_chat_template([*USER, last | {key: True}], thinking=False) == wanted
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert tokenizer.apply_chat_template([*USER, last], thinking=False, **flags) == wanted
    with pytest.raises(mlx_kimi.InputError, match="assistant"):
        tokenizer.apply_chat_template(USER, **flags)
    for content, tail, part in [("A", f"Hm{close}A", "text"), ("", "Hm", "reasoning")] if close else ():
        messages = [*USER, {"role": "assistant", "content": content, "reasoning_content": "Hm", "partial": True}]
        assert rendered(tokenizer, messages, thinking=True) == rendered(tokenizer, thinking=True) + tail
        assert getattr(parse(tokenizer, tokenizer.encode("b"), messages=messages, thinking=True)[1], part) == "b"


def test_a_tokens_bytes_may_be_part_of_a_character(tmp_path):
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    for tokenizer in (mlx_kimi.load_tokenizer(tmp_path), tokenizer_for("glm")):
        text = "a 🦀é a<think>\n"
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_piece(text))) == text.encode()
