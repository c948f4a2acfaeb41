"""Tiny hosted tokenizers for each syntax of tool calls, and replies as those models really write them."""

import functools
import json
import tempfile
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mlx_kimi
from mlx_kimi.text.parsers.base import Delta


class Syntax(NamedTuple):
    markers: list[str]
    calls: str  # the two CALLS, after some text


def tool(name, strict=False, **parameters):
    function = {"name": name, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


TOOLS = [
    tool("edit", type="object", properties={"text": {"type": "string"}, "lines": {"type": "array"}}),
    tool("now", type="object", properties={}),
]
CALLS = [("edit", {"text": '  Ωne "two" <b>\n', "lines": [345, 678]}), ("now", {})]
_TEXT, _JSON = CALLS[0][1]["text"], json.dumps(CALLS[0][1], ensure_ascii=False)
_GLM_TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_K2_TAGS = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]
SYNTAXES = {
    "glm": Syntax(
        _GLM_TAGS,
        f"<tool_call>edit<arg_key>text</arg_key><arg_value>{_TEXT}</arg_value><arg_key>lines</arg_key>"
        "<arg_value>[345, 678]</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "glm-4.5": Syntax(
        _GLM_TAGS,
        f"\n<tool_call>edit\n<arg_key>text</arg_key>\n<arg_value>{_TEXT}</arg_value>\n<arg_key>lines</arg_key>\n"
        "<arg_value>[345, 678]</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "qwen3": Syntax(
        _GLM_TAGS[:2],
        f'\n<tool_call>\n{{"name": "edit", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3.5": Syntax(
        _GLM_TAGS[:2],
        f"\n\n<tool_call>\n<function=edit>\n<parameter=text>\n{_TEXT}\n</parameter>\n<parameter=lines>\n[345, 678]\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "granite": Syntax(
        ["<|tool_call|>"],
        f'<|tool_call|>[{{"name": "edit", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]',
    ),
    "deepseek-v4": Syntax(
        ["｜DSML｜"],
        '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="edit">\n'
        f'<｜DSML｜parameter name="text" string="true">{_TEXT}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="lines" string="false">[345, 678]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    ),
    "kimi-k2": Syntax(
        [f"<|tool_{tag}|>" for tag in _K2_TAGS],
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
}
K3_CALLS = (
    '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="edit" index="1"<|sep|>'
    f'<|open|>argument key="text" type="string"<|sep|>{_TEXT}<|close|>argument<|sep|>'
    '<|open|>argument key="lines" type="array"<|sep|>[345, 678]<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>'
)
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
REPLY = "{% if add_generation_prompt %}<|turn|>assistant:{{ '<think>' if enable_thinking }}{% endif %}"
USER = [{"role": "user", "content": "Go."}]


def write_tokenizer(folder, template, markers=()):
    """Each byte is a token. After those come <|end|>, <|turn|>, <think>, </think> and the markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    tokenizer.add_tokens(["<think>", "</think>", *(marker for marker in markers if not marker.startswith("<|"))])
    tokenizer.add_special_tokens([marker for marker in markers if marker.startswith("<|")])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def template_for(name):
    example = SYNTAXES[name].calls
    return f"{{% if tools %}}{{{{ tools|tojson }}}}{{% raw %}}{example}{{% endraw %}}{{% endif %}}{TURNS}{REPLY}"


def tokenizer_with(template, markers=()):
    with tempfile.TemporaryDirectory() as folder:
        return mlx_kimi.load_tokenizer(write_tokenizer(Path(folder), template, markers))


@functools.cache
def tokenizer_for(name, has_markers=True):
    """Without markers, the syntax's tags are ordinary text."""
    return tokenizer_with(template_for(name), SYNTAXES[name].markers if has_markers else ())


def parse(tokenizer, ids, by_eos=True, messages=USER, **options):
    """Returns the deltas of a reply, one for each token and one for its end, and their sum."""
    parser = tokenizer.reply_parser(options, tokenizer.chat_prompt(messages, options, None, None).reply_start)
    deltas = [*map(parser.add, ids), parser.finish(by_eos)]
    return deltas, reduce(Delta.then, deltas)


def calls_of(delta):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in delta.tool_calls]
