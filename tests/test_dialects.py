"""Anthropic's Messages API and OpenAI's Responses API, through the official clients and against their types."""

import json

import anthropic
import openai
import pydantic
import pytest
from call_syntaxes import CALLS, K3_CALLS, TOOLS
from serving import ask, picture, raw, serving, user
from test_enforced_output import Tide

from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.responses import store

SCRIPT = f"[[Hm.<|close|>think<|sep|><|open|>response<|sep|>I will.{K3_CALLS}]]"
DONE = "[[So.<|close|>think<|sep|><|open|>response<|sep|>Done.]]"
FUNCTIONS = [tool["function"] for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
pytestmark = pytest.mark.xdist_group("dialects")


@pytest.fixture(scope="module")
def server():
    with serving("--context", "8192", scripted=True) as server:
        yield server


def post(server, path, **body):
    """Returns the status, and the JSON or the list of a stream's events."""
    status, data, _ = raw(server, path=path, body=json.dumps(body))
    if status != 200 or not body.get("stream"):
        return status, json.loads(data)
    events = [event.split("\n") for event in data.decode().split("\n\n") if event]
    assert all(name == f"event: {json.loads(data[6:])['type']}" for name, data in events)
    return status, [json.loads(data[6:]) for _, data in events]


def message(server, messages, **options):
    return server.anthropic.messages.create(**{"model": "demo", "max_tokens": 999, "messages": messages} | options)


def test_messages_have_the_sdks_types(server):
    body = {"model": "demo", "max_tokens": 999, "messages": user(f"slowly {SCRIPT[:60]}]]"), "tools": ANTHROPIC_TOOLS}
    assert {"type": "ping"} in post(server, "/v1/messages", **body | {"max_tokens": 1}, stream=True)[1]
    body |= THINKING | {"messages": user(SCRIPT)}
    anthropic.types.Message.model_validate(post(server, "/v1/messages", **body)[1])
    events = [event for event in post(server, "/v1/messages", **body, stream=True)[1] if event["type"] != "ping"]
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert [event["type"] for event in events[:1] + events[-2:]] == ["message_start", "message_delta", "message_stop"]
    anthropic.types.ModelInfo.model_validate(server.anthropic.models.list().data[0].to_dict())


def test_a_round_trip_through_messages(server):
    def billed(text):
        return [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={text};"},
            {"type": "text", "text": "Be good."},
        ]

    options = {"tools": ANTHROPIC_TOOLS, **THINKING}
    whole = message(server, user(SCRIPT), system=billed("a1"), metadata={"user_id": "1"}, **options)
    with server.anthropic.messages.stream(
        model="demo", max_tokens=999, messages=user(SCRIPT), system=billed("b2"), **options
    ) as stream:
        streamed = stream.get_final_message()
    for reply in (whole, streamed):
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "I will.", "tool_use") and thought.signature
        assert [(call.name, call.input) for call in calls] == CALLS
    count = server.anthropic.messages.count_tokens(model="demo", messages=user(SCRIPT), system="Be good.", **options)
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (0, count.input_tokens)

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": DONE} for call in streamed.content[2:]]
    turns = [*user(SCRIPT), {"role": "assistant", "content": streamed.content}, *user(results)]
    turns.append({"role": "system", "content": "Mind the time."})
    last = message(server, turns, system=billed("c3"), **options)
    assert (last.content[-1].text, last.stop_reason) == ("Done.", "end_turn")
    assert last.usage.cache_read_input_tokens >= count.input_tokens + whole.usage.output_tokens - 1
    system = [{"role": "system", "content": "Be good."}]
    as_chat = ask(server, system + user(SCRIPT), tools=TOOLS, max_tokens=1, extra_body={"thinking": True})
    assert as_chat.usage.prompt_tokens_details.cached_tokens == count.input_tokens


def test_how_a_message_ends(server):
    stopped = message(server, user("[[one two three]]"), stop_sequences=["x", " tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " tw")
    cut = message(server, user(SCRIPT), tools=ANTHROPIC_TOOLS, max_tokens=75, **THINKING)
    assert (cut.stop_reason, cut.content[-1].type, cut.usage.output_tokens) == ("max_tokens", "tool_use", 75)
    sizes = [
        server.anthropic.messages.count_tokens(model="demo", messages=user("a") + more).input_tokens
        for more in ([], [{"role": "assistant", "content": "A"}])
    ]
    assert sizes[1] == sizes[0] + 1  # a last message of the assistant is continued


def test_a_deferred_tool_leaves_the_start_of_the_prompt_alone(server):
    late = {"name": "late", "description": "[[Seen.]]", "input_schema": {}, "defer_loading": True}
    first = message(server, user("Look. [[Not yet.]]"), tools=ANTHROPIC_TOOLS)
    call = {"type": "tool_use", "id": "1", "name": "now", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    turns = [*user("Look. [[Not yet.]]"), {"role": "assistant", "content": [call]}, *user([found])]
    second = message(server, turns, tools=[*ANTHROPIC_TOOLS, late])
    assert second.content[0].text == "Seen." and second.usage.cache_read_input_tokens >= first.usage.input_tokens


def test_responses_have_the_sdks_types(server):
    body = {"input": SCRIPT, "tools": RESPONSES_TOOLS, "reasoning": {"effort": "low"}, "top_logprobs": 1}
    whole = openai.types.responses.Response.model_validate(post(server, "/v1/responses", **body)[1])
    assert "".join(entry.token for entry in whole.output[1].content[0].logprobs) == "I will."
    _, events = post(server, "/v1/responses", **body, stream=True)
    pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"] and events[-1]["type"] == "response.completed"
    for item in items:
        deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
    _, events = post(server, "/v1/responses", input="explode", stream=True)
    assert openai.types.responses.ResponseFailedEvent.model_validate(events[-1]).response.error.code == "server_error"


def test_a_round_trip_through_responses(server):
    responses = server.client.responses
    options = {"tools": RESPONSES_TOOLS, "reasoning": {"effort": "high"}, "instructions": "Be kind.", "model": "demo"}
    with responses.stream(input=SCRIPT, include=["reasoning.encrypted_content"], **options) as stream:
        first = stream.get_final_response()
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "I will.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < 10
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": DONE} for call in calls]
    chained = responses.create(previous_response_id=first.id, input=results, **options)
    assert chained.output_text == "Done."
    assert chained.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    sent_back = responses.retrieve(first.id).output
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    for history in (
        sent_back,
        [opaque, *sent_back[1:]],
        [{"type": "item_reference", "id": item.id} for item in sent_back],
    ):
        again = responses.create(input=[*user(SCRIPT), *history, *results], store=False, **options)
        assert again.usage.input_tokens_details.cached_tokens == again.usage.input_tokens == chained.usage.input_tokens
    responses.delete(first.id)
    for missing in (first.id, again.id):
        with pytest.raises(openai.NotFoundError):
            responses.create(previous_response_id=missing, input="a")
    cut = responses.create(previous_response_id=chained.id, input="More.", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output[-1].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )


def test_a_function_in_a_namespace(server):
    tools = [{"type": "namespace", "name": "clock", "description": "", "tools": RESPONSES_TOOLS[1:]}]
    tools.append({"type": "web_search", "external_web_access": False})
    (call,) = server.client.responses.create(
        input="a", tools=tools, tool_choice="required", parallel_tool_calls=False
    ).output
    assert (call.namespace, call.name, call.arguments) == ("clock", "now", "{}")
    assert "cannot search the web" in server.log()


def test_the_store_is_bounded():
    kept = store.ResponseStore(500)
    for name in "abc":
        kept.put({"id": name, "output": []}, [{"text": "x" * 200}])
        kept.get("a")
    assert kept.get("c").items == [{"text": "x" * 200}]
    with pytest.raises(ApiError, match="not found"):
        kept.get("b")


def test_each_sdks_parse(server):
    chat = server.client.chat.completions.parse(model="demo", messages=user("Tide?"), response_format=Tide)
    response = server.client.responses.parse(model="demo", input="Tide?", text_format=Tide)
    claude = server.anthropic.messages.parse(model="demo", max_tokens=99, messages=user("Tide?"), output_format=Tide)
    assert {type(each) for each in (chat.choices[0].message.parsed, response.output_parsed, claude.parsed_output)} == {
        Tide
    }
    tools = [{"name": "tide", "input_schema": Tide.model_json_schema()}, *ANTHROPIC_TOOLS]
    (call,) = message(server, user("Tide?"), tools=tools, tool_choice={"type": "tool", "name": "tide"}).content
    Tide.model_validate(call.input)


def test_a_named_tool_leaves_the_prompt_as_it_is(server):
    first = ask(server, "What time is it?", tools=TOOLS, max_tokens=1)
    named = ask(server, "What time is it?", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}})
    assert named.usage.prompt_tokens_details.cached_tokens == named.usage.prompt_tokens == first.usage.prompt_tokens
    assert [call.function.name for call in named.choices[0].message.tool_calls] == ["now"]


def test_a_prompt_that_is_too_long(server):
    for text in ("river " * 9000, "river " * 90000):
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8192 maximum"):
            message(server, user(text), stream=True)
        for send in (ask, lambda server, text: server.client.responses.create(input=text)):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as raised:
                send(server, text)
            assert raised.value.code == "context_length_exceeded"
    assert "tokens, and the context is 8,192" in server.log() and "river" not in server.log()
    assert server.anthropic.messages.count_tokens(model="demo", messages=user("river " * 9000)).input_tokens > 9000


def block(**source):
    return {"type": "image", "source": source}


IMAGE_URL = picture()["image_url"]["url"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"mirostat": 1}, "mirostat"),
        ({"prompt_cache_file": "state"}, "prompt_cache_file"),
        ({"mcp_servers": [{"url": "http://127.0.0.1:9"}]}, "mcp_servers"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tool_choice": {"type": "tool", "name": "none such"}}, "tool_choice"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences"),
        ({"messages": user([block(type="url", url="http://127.0.0.1:9/a.png")])}, "messages[0].content[0].source"),
        ({"messages": user([block(type="base64", data=__file__)])}, "messages[0].content[0]"),
        ({"messages": user([block(type="base64", data=IMAGE_URL.partition(",")[2])] * 17)}, "messages[0].content[16]"),
        ({"messages": user([{"type": "thinking", "thinking": "a"}])}, "messages[0].content[0]"),
    ],
)
def test_what_messages_refuse(body, named, server):
    status, reply = post(server, "/v1/messages", **{"max_tokens": 1, "messages": user("a")} | body)
    error = anthropic.types.ErrorResponse.model_validate(reply).error
    assert (status, error.type) == (400, "invalid_request_error") and named in error.message


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [{"type": "mcp", "server_url": "http://127.0.0.1:9"}]}, "tools[0]"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "http://127.0.0.1:9"}}}}, "text.format"),
        ({"input": user([{"type": "input_image", "image_url": __file__}])}, "input[0].content[0]"),
        ({"input": user([{"type": "input_file", "file_url": __file__}])}, "input[0].content[0]"),
        ({"input": user([{"type": "input_image", "image_url": IMAGE_URL}] * 17)}, "input[0].content[16]"),
    ],
)
def test_what_responses_refuse(body, param, server):
    status, reply = post(server, "/v1/responses", **{"input": "a"} | body)
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens", "/v1/responses"])
def test_every_route_has_the_guards(path, server):
    refusals = [{"Host": "evil.test"}, {"Origin": "http://evil.test"}, {"Content_Length": str(2**40)}, {"body": b"{"}]
    replies = [raw(server, path=path, **each) for each in refusals]
    assert [status for status, _, _ in replies] == [403, 403, 413, 400]
    assert all((json.loads(body).get("type") == "error") == ("messages" in path) for _, body, _ in replies)
    odd = (
        {"messages": user("\ud800"), "max_tokens": 1}
        if "messages" in path
        else {"input": "\ud800", "instructions": "\udfff"}
    )
    assert post(server, path, **odd)[0] == 200
