"""The server, through the official client."""

import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import psutil
import pytest
import tiny_k3
from serving import ask, idle, image_at, picture, raw, said, serving, until, user
from support import logits, refusal

import mlx_kimi
from mlx_kimi.text.prompt import common_prefix_length
from mlx_kimi.utils import memory

TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
CALL = (
    '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="write" index="1"<|sep|>'
    '<|open|>argument key="text" type="string"<|sep|>a "long"\n你好 line<|close|>argument<|sep|>'
    '<|open|>argument key="sizes" type="array"<|sep|>[1, 2] <|close|>argument<|sep|><|close|>call<|sep|>'
)
pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def demo():
    with serving("--context", "512", "--queue", "12", "--allow-origin", "http://good.test") as server:
        yield server


@pytest.fixture(scope="module")
def scripted():
    with serving("--queue", "1", "--batch", "1", scripted=True) as server:
        yield server


def test_streamed_whole_and_the_librarys_reply_are_the_same(demo, load):
    options = {"temperature": 0.8, "seed": 3, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole, loaded = ask(demo, **options), load("demo")
    *chunks, last = ask(demo, **options, stream=True, stream_options={"include_usage": True})
    (choice,), choices = whole.choices, [chunk.choices[0] for chunk in chunks]
    wanted = mlx_kimi.generate(*loaded, user("What is a river?"), 20, temp=0.8, seed=3)
    assert "".join(item.delta.content or "" for item in choices) == choice.message.content == wanted
    assert choices[-1].finish_reason == choice.finish_reason and last.usage.total_tokens == whole.usage.total_tokens
    scores = choice.logprobs.content
    assert [entry for item in choices if item.logprobs for entry in item.logprobs.content] == scores
    assert b"".join(bytes(entry.bytes) for entry in scores).decode() == wanted
    assert all(entry.logprob <= entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob for entry in scores)
    assert "river" not in demo.log()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, about plain completions
def test_seeds_stops_and_limits(demo):
    first, again, other = (said(demo, "Hello", seed=seed, temperature=1.5, max_tokens=12) for seed in (-1, -1, 2))
    assert first == again != other
    text = said(demo, max_completion_tokens=10**9)
    assert said(demo, stop=[text[9:12]]) == text[: text.index(text[9:12])]
    cut = demo.client.completions.create(model="demo", prompt=[5] * 510, max_tokens=99, logprobs=1)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")
    assert "".join(cut.choices[0].logprobs.tokens) == cut.choices[0].text
    parts = demo.client.completions.create(model="demo", prompt=[[5] * 510], stream=True)
    assert "".join(part.choices[0].text for part in parts) == cut.choices[0].text
    assert [(item.id, item.context_length) for item in demo.client.models.list()] == [("demo", 512)]


def test_several_choices_and_prompts(demo):
    reply = ask(demo, "Say a word.", n=3, seed=7, temperature=1.5, max_tokens=6)
    alone = [ask(demo, "Say a word.", seed=seed, temperature=1.5, max_tokens=6) for seed in (7, 8, 9)]
    assert [choice.message for choice in reply.choices] == [each.choices[0].message for each in alone]
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)
    options = {"model": "demo", "max_tokens": 4}
    texts = ["", "", "", ""]
    for chunk in demo.client.completions.create(prompt=["A dog", "The sea is"], n=2, stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    dog, sea = (
        demo.client.completions.create(prompt=text, **options).choices[0].text for text in ("A dog", "The sea is")
    )
    assert texts == [dog, dog, sea, sea]


def test_an_echo_has_the_prompts_log_probabilities(demo, load):
    model, tokenizer = load("demo")
    text = "A river 🦀 runs to the sea."
    ids = tokenizer.encode(text)
    scores = logits(model, ids).astype(np.float64)
    scores -= np.logaddexp.reduce(scores, axis=1, keepdims=True)
    for max_tokens in (0, 1, 1):  # the last finds the prompt in the prefix cache
        reply = demo.client.completions.create(
            model="demo", prompt=[ids, ids[:1]], echo=True, logprobs=2, max_tokens=max_tokens
        )
        choice, got = reply.choices[0], reply.choices[0].logprobs
        assert choice.text.startswith(text) and len(got.tokens) == len(ids) + max_tokens
        assert got.token_logprobs[0] is None and reply.usage.completion_tokens == 2 * max_tokens
        assert np.allclose(got.token_logprobs[1 : len(ids)], scores[range(len(ids) - 1), ids[1:]], atol=1e-3)
        assert np.allclose(
            [max(top.values()) for top in got.top_logprobs[1:]], scores.max(1)[: len(got.tokens) - 1], atol=1e-3
        )
        assert got.text_offset[len(ids) - 1] == len(text) - 1
        assert len(reply.choices[1].logprobs.tokens) == 1 + max_tokens


def test_penalties_markers_and_a_continued_message(demo, load):
    loaded = load("demo")
    for options in (
        {"frequency_penalty": 50},
        {"presence_penalty": -50},
        {"repetition_penalty": 50},
        {"logit_bias": {"97": 100}},
    ):
        reply = said(demo, max_tokens=20, extra_body=options)
        assert said(demo, max_tokens=20) != reply == mlx_kimi.generate(*loaded, user("What is a river?"), 20, **options)
    sizes = [
        demo.client.completions.create(
            model="demo", prompt="<|open|>", max_tokens=1, extra_body=extra
        ).usage.prompt_tokens
        for extra in ({}, {"allow_special_tokens": True})
    ]
    assert sizes[0] > sizes[1] == 1
    whole = said(demo)
    start = whole[: whole.index(" ", 8)]
    assert (
        start + said(demo, [*user("What is a river?"), {"role": "assistant", "content": start, "prefix": True}])
        == whole
    )


def test_further_questions_about_a_document_are_cached(demo):
    document = " A river runs to the sea." * 40
    usages = [ask(demo, document + word, max_tokens=1).usage for word in ("", " Why?", " How?", " Is it?")]
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    tokenizer = mlx_kimi.load_tokenizer("demo")
    shared = common_prefix_length(
        *(tokenizer.apply_chat_template(user(document + end)) for end in (" How?", " Is it?"))
    )
    assert cached[1] >= 0.85 * shared and cached[3] == shared


def test_a_second_turn_and_a_shared_system_prompt_are_cached(demo):
    system = [{"role": "developer", "content": "Answer in few words, please."}]
    first = ask(demo, system + user("What is a dog?"), tools=TOOLS, max_tokens=9)
    turn = [*system, *user("What is a dog?"), first.choices[0].message, *user("What is a cat?")]
    cached = ask(demo, turn, tools=TOOLS, max_tokens=1).usage.prompt_tokens_details.cached_tokens
    assert cached >= first.usage.prompt_tokens
    other = ask(demo, [{**system[0], "role": "system"}, *user("Hello")], tools=TOOLS, max_tokens=1).usage
    assert other.prompt_tokens > other.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens / 2
    assert "differs from the most similar earlier prompt at token" in demo.log().rsplit("prompt tokens", 1)[1]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 0}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"frequency_penalty": "high"}, "frequency_penalty"),
        ({"logit_bias": {"river": 5}}, "logit_bias"),
        ({"logit_bias": {"99999": 5}}, "logit_bias"),
        ({"allow_special_tokens": True}, "allow_special_tokens"),
        ({"continue_final_message": True}, "messages"),
        ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "response_format"),
        ({"messages": [{"role": "user", "content": "a", "images": [__file__]}]}, "messages[0].images"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"x": 1}}, "chat_template_kwargs.x"),
        ({"prompt_cache_file": "state"}, "prompt_cache_file"),
        ({"draft_model": "a/b"}, "draft_model"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"strict": True}}}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": user("a") * 4097}, "messages"),
        ({"messages": user("river " * 900), "stream": True}, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": user([image_at(__file__)])}, "messages[0].content[0]"),
        ({"messages": user([image_at("http://127.0.0.1:9/a.png")])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "image", "image": __file__}])}, "messages[0].content[0]"),
        ({"messages": user([picture((8000, 8000))])}, "messages[0].content[0]"),
        ({"messages": user([picture()] * 17)}, "messages[0].content[16]"),
        ({"messages": [{"role": "assistant", "reasoning": [image_at(__file__)]}]}, "messages[0].reasoning"),
    ],
)
def test_what_cannot_be_honoured_is_named(options, param, demo):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(demo, extra_body=options)
    assert raised.value.param == param


def test_other_errors(demo):
    with pytest.raises(openai.NotFoundError, match="'demo'"):
        demo.client.chat.completions.create(model="owner/other", messages=user("a"))
    with pytest.raises(openai.NotFoundError, match="embeddings"):
        demo.client.embeddings.create(model="demo", input="a")
    for body in (b"{", b"[]", b"\xff", b"[" * 10**6, b'{"\\ud800": 1, "messages": [{"role": "user", "content": "a"}]}'):
        status, text, _ = raw(demo, body=body)
        assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")
    assert raw(demo, Content_Length=str(2**40))[0] == 413
    harmless = {
        "n": 1,
        "user": "me",
        "keep_alive": "5m",
        "store": False,
        "presence_penalty": 0.0,
        "stop": None,
        "top_p": 1,
        "top_k": -1,
        "tools": [],
    }
    assert said(demo, extra_body=harmless) == said(demo)


def test_web_pages_are_kept_out(demo):
    def status(**headers):
        return raw(demo, "GET", "/v1/models", **headers)[0]

    for host in ("evil.test", "127.0.0.1.evil.test:80", "localhost.evil.test"):
        assert status(Host=host) == status(Origin=f"http://{host}") == 403
    assert status(Origin="null") == status(Origin="http://localhost:1") == 403
    assert status(Host="localhost:1") == status(Host="[::1]:1") == status(Origin="http://good.test") == 200
    for origin, allowed in (("http://good.test", "http://good.test"), ("http://evil.test", None)):
        headers = raw(demo, "OPTIONS", Origin=origin, Access_Control_Request_Method="POST")[2]
        assert headers["access-control-allow-origin"] == allowed


def test_what_is_refused_before_the_load():
    assert "--api-key" in refusal("server", "--host", "0.0.0.0", "--model", "none")
    assert "--api-key" in refusal("server", "--host", "0.0.0.0", "--api-key", "", "--model", "none")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal("server", "--port", taken.getsockname()[1], "--model", "none")


def test_a_key_and_states_across_restarts(tmp_path):
    flags = ["--state-dir", tmp_path, "--api-key", "sesame", "--max-tokens", "4"]
    (tmp_path / "notes.state").write_text("mine")
    with serving(*flags, key="sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            ask(server, client=server.client.with_options(api_key="barley"))
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic.with_options(api_key="barley").messages.count_tokens(model="demo", messages=user("a"))
        assert server.anthropic.messages.count_tokens(model="demo", messages=user("a")).input_tokens
        first = ask(server)
        assert "already using" in refusal("server", "--port", "0", *flags)
    (state,) = set(tmp_path.iterdir()) - {tmp_path / "notes.state"}
    cap = 3 * state.stat().st_size
    with serving(*flags, "--state-dir-size", cap, "--log-prompts", key="sesame") as server:
        again = ask(server)
        assert again.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens
        assert again.choices[0].message == first.choices[0].message and "river" in server.log()
        for thing in ("dog", "cat", "tree", "house"):
            ask(server, f"What is a {thing}?")
    assert not state.exists() and cap / 4 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= cap
    assert (tmp_path / "notes.state").read_text() == "mine"


def test_an_image(tmp_path, load):
    folder, content = tiny_k3.write(tmp_path), [picture(), {"type": "text", "text": "a"}]
    wanted = mlx_kimi.generate(*load(folder), user(content), 5, thinking=False)
    url = content[0]["image_url"]["url"]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "a"}]
    with serving("--model", folder) as server:
        assert said(server, user(content), max_tokens=5, reasoning_effort="none") == wanted
        message = server.anthropic.messages.create(model="k3", messages=user([block, content[1]]), max_tokens=5)
        response = server.client.responses.create(input=user(parts), max_output_tokens=5, reasoning={"effort": "none"})
        assert message.content[0].text == response.output_text == wanted


def test_twenty_clients_at_once(demo):
    def client(seed):
        try:
            with ask(demo, "Hello", seed=seed, temperature=1.2, max_tokens=24, stream=True) as stream:
                return "".join(
                    chunk.choices[0].delta.content or "" for _, chunk in zip(range(stays[seed]), stream, strict=False)
                )
        except openai.RateLimitError as error:
            assert int(error.response.headers["Retry-After"]) > 0
            return None

    stays = [random.Random(seed).choice([1, 4, 999, 999]) for seed in range(20)]
    with ThreadPoolExecutor(20) as threads:
        replies = list(threads.map(client, range(20)))
    served = [seed for seed, reply in enumerate(replies) if reply is not None and stays[seed] == 999]
    assert len(served) >= 3
    assert all(replies[seed] == said(demo, "Hello", seed=seed, temperature=1.2, max_tokens=24) for seed in served)


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_nothing_grows_with_requests(count):
    def used_after(numbers):
        for i in numbers:
            if i % 5 == 0:
                assert raw(server, body=b"{")[0] == 400
            with ask(server, f"What is {i}?", max_tokens=4, seed=i, top_p=0.9, logprobs=True, stream=True) as stream:
                list(stream) if i % 3 else next(stream)
        idle(server)
        until(lambda: len(process.net_connections()) <= 2)  # the listener, and one that is kept alive
        return process.num_threads(), process.num_fds() - len(process.net_connections()), memory.held(process.pid)

    with serving("--context", "256", "--expert-cache", "min", "--budget", "2GB") as server:
        process = psutil.Process(server.process.pid)
        early, late = used_after(range(10)), used_after(range(10, count))
    print(early, late)
    assert late[:2] == early[:2] and late[2] < early[2] + 8 * 2**20


def test_a_tool_call_makes_the_round_trip(scripted):
    asking = user(f"[[I will.{CALL}{CALL.partition('tools<|sep|>')[2]}]]")
    whole = ask(scripted, asking, tools=TOOLS).choices[0]
    with scripted.client.chat.completions.stream(model="demo", messages=asking, tools=TOOLS) as stream:
        fragments = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion().choices[0]
    assert len(fragments) > 8
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "I will.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert calls == [("write", {"text": 'a "long"\n你好 line', "sizes": [1, 2]})] * 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "[[Done.]]"} for call in whole.message.tool_calls]
    assert said(scripted, [*asking, whole.message, *results], tools=TOOLS) == "Done."
    assert ask(scripted, asking, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    assert len(ask(scripted, asking, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def test_reasoning_and_the_ways_to_ask_for_it(scripted):
    script, sizes = "[[Hmm.<|close|>think<|sep|><|open|>response<|sep|>Yes.]]", {}
    for effort in ("minimal", "low", "medium", "high", "xhigh"):
        reply = ask(scripted, script, reasoning_effort=effort, logprobs=True)
        assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Hmm.", "Yes.")
        assert "".join(entry.token for entry in reply.choices[0].logprobs.content) == "Yes."
        sizes[effort] = reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens
    assert sizes["low"] == sizes["high"] == 0 < min(sizes["medium"], sizes["xhigh"])  # the same prompt, or not
    for off in ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert said(scripted, "[[Yes.]]", reasoning_effort="low", extra_body=off) == "Yes."


def test_a_reply_that_is_cut_inside_a_character(scripted):
    body = {"messages": user("[[🦀]]"), "max_tokens": 2, "logprobs": True}
    assert json.loads(raw(scripted, body=json.dumps(body))[1])["choices"][0]["message"]["content"] == "\ufffd"
    assert (
        "".join(c.choices[0].delta.content or "" for c in ask(scripted, "[[🦀]]", max_tokens=2, stream=True))
        == "\ufffd"
    )


def test_a_short_timeout_gets_through_by_retrying(scripted):
    """The prompt takes two seconds and the reply one and a half."""
    text, client = "one two three four five six seven eight", scripted.client.with_options(timeout=0.6)
    for attempt in range(40):
        try:
            reply = ask(scripted, f"slowly [[{text}]]", client, logprobs=True)
            break
        except openai.APITimeoutError:
            if attempt == 4:  # these push its snapshots out, while its first tokens are remembered
                for i in range(13):
                    ask(scripted, f"{i} [[a]]", max_tokens=1)
    assert attempt > 1 and reply.choices[0].message.content == text
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens
    assert "".join(entry.token for entry in reply.choices[0].logprobs.content) == text


def test_a_stream_is_kept_alive_and_the_queue_is_bounded(scripted):
    idle(scripted)
    with ask(scripted, "first, slowly [[a]]", stream=True) as first, ask(scripted, "[[b]]", stream=True) as second:
        with pytest.raises(openai.RateLimitError) as raised:
            ask(scripted)
        for stream in (first, second):  # one was being read, and the other was waiting
            deltas = [chunk.choices[0].delta.to_dict() for chunk in stream]
            assert deltas[1:3] == [{}, {}] and deltas[-2]["content"] in "ab"
    assert raised.value.response.headers["Retry-After"].isdigit()


def test_a_client_that_leaves_frees_the_model(scripted):
    with ask(scripted, f"slowly [[{'again ' * 300}]]", stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    idle(scripted)
    assert int(scripted.log().rsplit("left, after ", 1)[1].split()[0]) < 9
    with ask(scripted, "unwanted, slowly", stream=True):
        time.sleep(0.2)
    assert said(scripted, "A quite different and rather longer request. [[b]]") == "b"


def test_an_exception_fails_one_request(scripted):
    with pytest.raises(openai.InternalServerError) as raised:
        ask(scripted, "explode")
    with pytest.raises(openai.APIError, match="server failed"):
        list(ask(scripted, "explode", stream=True))
    assert "secret" not in str(raised.value) and "ZeroDivisionError" in scripted.log()
    assert said(scripted, "[[Fine.]]") == "Fine."


def test_clients_are_told_when_it_stops():
    with serving(scripted=True) as server, ask(server, "slowly", stream=True) as stream:
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        server.process.wait(30)
        assert "Traceback" not in server.log() and "ASGI" not in server.log()
