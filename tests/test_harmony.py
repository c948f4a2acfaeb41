"""gpt-oss's chat format. The replies are written as OpenAI's description of harmony has them."""

import json

import pytest
from hosted_models import write
from support import edit_json
from tokenizers import Tokenizer

import mlx_kimi
from mlx_kimi.text.parsers.base import Delta

MARKERS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>", "<|constrain|>", "<|return|>"]
TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools }}<|end|>{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}<|message|>{{ message.thinking }}{{ message.content }}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("oss"), "gpt_oss", "stacked")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(chat_template=TEMPLATE))
    return folder


@pytest.mark.parametrize(
    ("reply", "reasoning", "text", "calls"),
    [
        (THOUGHT + "<|channel|>final<|message|>Héllo to=you", "Hm.", "Héllo to=you", []),
        (THOUGHT + '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}', "Hm.", "", [{"a": 1}]),
        (' to=functions.f<|channel|>commentary json<|message|>{"a": [1', "", "", [{"a": [1]}]),
        ("<|channel|>commentary to=functions.f<|message|>broken", "", "broken", []),
    ],
)
def test_replies(folder, reply, reasoning, text, calls):
    tokenizer = mlx_kimi.load_tokenizer(folder)
    options = {"tools": TOOLS}
    parser = tokenizer.reply_parser(options, tokenizer.chat_prompt(HELLO, options, None, None).reply_start)
    delta = Delta()
    for token in tokenizer.encode(reply, allow_special_tokens=True):
        delta = delta.then(parser.add(token))
    delta = delta.then(parser.finish(by_eos=True))
    assert (delta.reasoning, delta.text) == (reasoning, text)
    functions = [call["function"] for call in delta.tool_calls]
    assert [(each["name"], json.loads(each["arguments"])) for each in functions] == [("f", call) for call in calls]


def test_prompts(folder):
    tokenizer = mlx_kimi.load_tokenizer(folder)
    past = {"role": "assistant", "content": "", "reasoning_content": "Hm."}
    text = tokenizer.decode(tokenizer.apply_chat_template([*HELLO, past, *HELLO], thinking=False))
    assert "Hm." in text and text.endswith("<|start|>assistant<|channel|>final<|message|>")
    assert set(tokenizer.encode("<|call|><|return|>", allow_special_tokens=True)) <= tokenizer.eos_token_ids


@pytest.mark.parametrize("options", [{"thinking": False}, {"max_thinking_tokens": 3}], ids=str)
def test_a_schema_is_enforced_in_the_final_channel(folder, load, options):
    answer = mlx_kimi.generate(*load(folder), HELLO, 80, response_format={"enum": ["yes", "no"]}, **options)
    assert json.loads(answer) in ("yes", "no")
