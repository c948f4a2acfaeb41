"""Tests of the tokenizer, the chat formats and the reply parsers."""

import json
import random
from itertools import pairwise

import pytest
from support import shared

import mlx_kimi
from mlx_kimi.engine.stop_strings import Stops
from mlx_kimi.text import kimi
from mlx_kimi.text.prompt import ReplyStart

USER = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def real():
    return mlx_kimi.load_tokenizer(shared("reference", "kimi-k3"))


@pytest.fixture
def small(tiny):
    return mlx_kimi.load_tokenizer(tiny("k3"))


def cases(file, key):
    return json.loads(shared("fixtures", file).read_text())[key]


def test_tokenizer_cases(real):
    listed = cases("tokenizer-cases.json", "cases")
    assert len(listed) == 63
    for case in listed:
        special = case.get("ids_special", case["ids"])
        assert real.encode(case["text"]) == case["ids"]
        assert real.encode(case["text"], allow_special_tokens=True) == special
        assert real.decode(case["ids"]) == real.decode(special) == case["text"]


def test_chat_cases(real, tmp_path):
    (tmp_path / "tiktoken.model").symlink_to(shared("reference", "kimi-k3", "tiktoken.model"))
    (tmp_path / "tokenizer_config.json").symlink_to(shared("reference", "kimi-linear", "tokenizer_config.json"))
    rendered = 0
    for tokenizer, key in ((real, "cases"), (mlx_kimi.load_tokenizer(tmp_path), "kimi_linear_cases")):
        for case in cases("chat-cases.json", key):
            if case.get("error"):
                with pytest.raises(mlx_kimi.InputError):
                    tokenizer.apply_chat_template(case["messages"], **case["options"])
            else:
                assert tokenizer.apply_chat_template(case["messages"], **case["options"]) == case["ids"], case["name"]
                rendered += 1
    assert rendered == 31 + 6


def test_very_long_text_is_cut_where_the_release_cuts_it(small):
    text = "ab " + "x" * 60_000 + " " * 25_001 + "y" * 400_000
    assert [len(part) for part in kimi.split_long_text(text)][:4] == [25_003, 25_000, 35_000, 25_001]
    assert small.decode(small.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "options", "wanted"),
    [
        (
            "k3",
            {"thinking": False},
            '<|open|>message role="user"<|sep|>hi<|close|>message<|sep|><|end_of_msg|>'
            '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>',
        ),
        ("k3-vq3r", {}, '<|end_of_msg|><|open|>message role="assistant"<|sep|><|open|>think<|sep|>'),
        ("linear-vq2r", {}, "<|im_user|>user<|im_middle|>hi<|im_end|><|im_assistant|>assistant<|im_middle|>"),
    ],
)
def test_chat_format(name, options, wanted, tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny(name))
    assert tokenizer.decode(tokenizer.apply_chat_template(USER, **options)).endswith(wanted)


@pytest.mark.parametrize("name", ["k3", "linear"])
def test_a_user_cannot_forge_markers(name, tiny):
    tokenizer = mlx_kimi.load_tokenizer(tiny(name))

    def markers(content):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": content, "name": content}])
        return [i for i in ids if i >= tokenizer.first_special]

    assert all(markers(marker) == markers("x") for marker in list(tokenizer.special_tokens)[:18])


@pytest.mark.parametrize("messages", ["hi", [{"content": "hi"}], [{"role": "user", "content": 3}], [{"role": "tool"}]])
def test_bad_messages(messages, small):
    with pytest.raises(mlx_kimi.InputError):
        small.apply_chat_template(messages)


def parse_reply(tokenizer, text, options):
    parser = tokenizer.reply_parser(options, ReplyStart(is_reasoning=options == {}))
    pieces = [*map(parser.add, tokenizer.encode(text, allow_special_tokens=True)), parser.finish()]
    return "".join(piece.reasoning for piece in pieces), "".join(piece.text for piece in pieces)


def test_a_reply_is_split_and_has_no_markers(small):
    reply = "hm 世界<|close|>think<|sep|><|open|>response<|sep|>é 🙂<|close|>response<|sep|><|close|>message<|sep|>"
    assert parse_reply(small, reply, {}) == ("hm 世界", "é 🙂")
    assert parse_reply(small, "a<|close|>response<|sep|>", {"thinking": False}) == ("", "a")
    assert parse_reply(small, "cut<|close|>thi", {}) == ("cut", "")
    assert parse_reply(small, reply, None) == ("", reply)


def test_text_comes_in_whole_characters(small):
    parser = small.reply_parser(None, ReplyStart())
    assert [parser.add(token)[1] for token in small.encode("🙂é")] == ["", "", "", "🙂", "", "é"]
    assert (parser.add(0xF0).text, parser.finish().text) == ("", "\ufffd")


def test_stop_strings_however_the_text_is_cut():
    choose = random.Random(0)
    for _ in range(500):
        text = "".join(choose.choices("abc", k=12))
        wanted = ["".join(choose.choices("abc", k=3)) for _ in range(2)]
        cuts = [0, *sorted(choose.sample(range(12), 5)), 12]
        stops = Stops(wanted)
        got = "".join(stops.add(text[a:b], last=b == 12) for a, b in pairwise(cuts))
        first = min((text.find(stop) for stop in wanted if stop in text), default=None)
        assert (got, bool(stops.found)) == (text[:first], first is not None)


def test_a_model_without_a_tokenizer_takes_ids(scratch_copy, load):
    folder = scratch_copy("k3-vq3r")
    (folder / "tokenizer.model").unlink()
    model, tokenizer = load(folder)
    (step,) = mlx_kimi.stream_generate(model, tokenizer, [1, 2], max_tokens=1)
    assert step.text == f"<{step.token}>"
    for attempt in (
        lambda: mlx_kimi.generate(model, tokenizer, "hi"),
        lambda: mlx_kimi.load_tokenizer(folder),
    ):
        with pytest.raises(mlx_kimi.CheckpointError, match=r"tokenizer\.model"):
            attempt()
