"""`CallSyntax`: how a model writes its tool calls. Both the grammar and the parser of a reply are made from it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from mlx_kimi.text import k3_format, linear_format

HOLE = re.compile(r"\{(calls|name|index|arguments|key|type|value)\}")


@dataclass(frozen=True)
class CallSyntax:
    """Calls stand in a block between `start` and `end`. The other strings are templates, with holes such as {name}.

    Where a string has the name of one of the tokenizer's markers, it means that token.
    """

    start: str
    end: str  # empty if the block goes on to the end of the reply
    call: str | None  # None if only `mlx_lm_parser` knows what a call looks like, so that none can be enforced
    calls: str = "{calls}"  # the whole of a block
    between: str = ""  # two calls. It closes and opens a block if each call has its own
    argument: str | None = None  # None if a call's arguments are one JSON object
    escape: Callable[[str], str] = str  # of a name or a key
    type_name: Callable[[str], str] = str  # what an argument's {type} says, given the JSON type of its value
    mlx_lm_parser: str | None = None  # a module of `mlx_lm.tool_parsers`
    other_starts: tuple[str, ...] = ()  # that models write in place of the one that their template asks for

    @property
    def starts(self) -> tuple[str, ...]:
        return self.start, *self.other_starts


def _json_escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


K3 = CallSyntax(
    start="<|open|>tools<|sep|>",
    end="<|close|>tools<|sep|>",
    call='<|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>',
    argument='<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
    escape=k3_format.escape,
)
KIMI_K2 = CallSyntax(  # also Kimi-Linear's
    start=linear_format.CALLS_BEGIN,
    end=linear_format.CALLS_END,
    call="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
    mlx_lm_parser="kimi_k2",
)
GLM = CallSyntax(
    start="<tool_call>",
    end="</tool_call>",
    call="{name}{arguments}",
    between="</tool_call><tool_call>",
    argument="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    mlx_lm_parser="glm47",
)
GLM_4_5 = replace(
    GLM,
    call="{name}\n{arguments}",
    between="</tool_call>\n<tool_call>",
    argument="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
)
HERMES = CallSyntax(  # Qwen3's and Granite 4's
    start="<tool_call>",
    end="</tool_call>",
    call='{"name": "{name}", "arguments": {arguments}}',
    calls="\n{calls}\n",
    between="\n</tool_call>\n<tool_call>\n",
    escape=_json_escape,
    mlx_lm_parser="json_tools",
)
QWEN_CODER = replace(  # also Qwen3.5's
    HERMES,
    call="<function={name}>\n{arguments}</function>",
    argument="<parameter={key}>\n{value}\n</parameter>\n",
    escape=str,
    mlx_lm_parser="qwen3_coder",
)
GRANITE_3 = replace(
    HERMES,
    start="<|tool_call|>",
    end="",
    calls="[{calls}]",
    between=", ",
    mlx_lm_parser=None,
    other_starts=("<tool_call>",),  # Granite 3.1 always does, in ordinary tokens
)
DEEPSEEK_V4 = CallSyntax(
    start="<｜DSML｜tool_calls>",
    end="</｜DSML｜tool_calls>",
    call='<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>\n',
    calls="\n{calls}",
    argument='<｜DSML｜parameter name="{key}" string="{type}">{value}</｜DSML｜parameter>\n',
    type_name=lambda name: json.dumps(name == "string"),
)
DEEPSEEK_V3_2 = replace(DEEPSEEK_V4, start="<｜DSML｜function_calls>", end="</｜DSML｜function_calls>")


def find_syntax(template: str, tokenizer: Any) -> CallSyntax | None:
    """The syntax that a chat template teaches its model, if it is a known one. `tokenizer` is transformers'."""
    from mlx_lm.tokenizer_utils import _infer_tool_parser  # importing it takes a second

    text = template.replace("\\n", "\n")
    if "｜DSML｜" in text:
        return DEEPSEEK_V3_2 if "function_calls" in text else DEEPSEEK_V4
    if GRANITE_3.start in text and HERMES.end not in text:
        return GRANITE_3
    parser = _infer_tool_parser(tokenizer)
    if parser == GLM.mlx_lm_parser:
        return GLM_4_5 if "</arg_key>\n" in text else GLM
    if parser is None and HERMES.start in text:
        return QWEN_CODER if "<function=" in text else HERMES
    for syntax in (KIMI_K2, HERMES, QWEN_CODER):
        if parser == syntax.mlx_lm_parser:
            return syntax
    if parser is None:
        return None
    module = import_module(f"mlx_lm.tool_parsers.{parser}")
    return CallSyntax(module.tool_call_start, module.tool_call_end, None, mlx_lm_parser=parser)
