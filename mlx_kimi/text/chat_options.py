"""The chat options that mean the same for every model, and the spellings in which callers give them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mlx_kimi.errors import InputError

Message = Mapping[str, Any]

# OpenAI's reasoning efforts, and the nearest of those that K3, GLM and DeepSeek have.
NEAREST_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
# The names under which vendors' templates and APIs take the switch for reasoning, and its effort.
THINKING_OPTIONS = ("thinking", "enable_thinking", "thinking_effort", "reasoning_effort")
# Vendors' options for whether earlier turns keep their reasoning in the prompt, each with the value that keeps it.
KEEPS_REASONING = {"clear_thinking": False, "drop_thinking": False, "preserve_thinking": True}
_FORMAT_TYPES = ("text", "json_object", "json_schema")


def with_standard_thinking(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with one `thinking` in place of its other spellings. If any turns reasoning off, it is off.

    The efforts move out of `chat_template_kwargs`, which then has only what is particular to one model.
    """
    result = dict(options)
    template_kwargs = result.pop("chat_template_kwargs", None) or {}
    if not isinstance(template_kwargs, Mapping):
        raise InputError("chat_template_kwargs must be an object.", option="chat_template_kwargs")
    sources = (options, template_kwargs)
    switches = [source.get(name) for source in sources for name in ("thinking", "enable_thinking")]
    for name in THINKING_OPTIONS:
        if template_kwargs.get(name) is not None:
            result[name] = template_kwargs[name]
    effort = result.pop("reasoning_effort", None)
    if effort is not None:
        if not isinstance(effort, str):
            raise unknown_effort_error()
        switches.append(effort != "none")
        if effort != "none":
            result["reasoning_effort"] = effort
    result.pop("thinking", None)
    result.pop("enable_thinking", None)
    if given := [switch for switch in switches if switch is not None]:
        result["thinking"] = all(given)
    if others := {name: value for name, value in template_kwargs.items() if name not in THINKING_OPTIONS}:
        result["chat_template_kwargs"] = others
    return result


def unknown_effort_error() -> InputError:
    return InputError(f"reasoning_effort must be one of none, {', '.join(NEAREST_EFFORTS)}.", option="reasoning_effort")


def split_continued(messages: Sequence[Message], options: dict[str, Any]) -> tuple[Sequence[Message], Message | None]:
    """Returns the earlier messages, and the last one if the reply is to continue it. Removes the option for that.

    Moonshot marks that message `partial`, DeepSeek marks it `prefix`, and vLLM has `continue_final_message`.
    """
    is_asked = options.pop("continue_final_message", False)
    last = messages[-1] if messages else {}
    if not (is_asked or last.get("partial") or last.get("prefix")):
        return messages, None
    if last.get("role") != "assistant" or last.get("tool_calls"):
        raise InputError("Only a last message of the assistant, without tool calls, can be continued.")
    options["add_generation_prompt"] = True
    return messages[:-1], last


def reasoning_of(message: Message) -> Any:
    return message.get("reasoning_content") or message.get("reasoning")


def as_schema(value: Any) -> Any:
    """Returns the JSON schema of a pydantic class, and any other value as it is."""
    return value.model_json_schema() if hasattr(value, "model_json_schema") else value


def standard_response_format(given: Any) -> dict[str, Any] | None:
    """Returns a response format in OpenAI's shape. It may be given so, or as a JSON schema, or as a pydantic class."""
    if given is None:
        return None
    given = as_schema(given)
    if not isinstance(given, Mapping):
        raise InputError(
            'response_format must be a JSON schema, a pydantic class, or an object such as {"type": "json_object"}.',
            option="response_format",
        )
    if is_openai_format(given):
        return dict(given)
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": dict(given)}}


def is_openai_format(response_format: object) -> bool:
    return isinstance(response_format, Mapping) and response_format.get("type") in _FORMAT_TYPES


def with_tool_schemas(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with a schema for each tool that is a Python function, made as transformers makes it."""
    tools = options.get("tools")
    if not (isinstance(tools, list | tuple) and any(map(callable, tools))):
        return dict(options)
    from transformers.utils import chat_template_utils as templates

    try:
        return {**options, "tools": [templates.get_json_schema(tool) if callable(tool) else tool for tool in tools]}
    except (templates.DocstringParsingException, templates.TypeHintParsingException) as error:
        raise InputError(
            f"A function needs type hints and a docstring to be a tool. {error}", option="tools"
        ) from error


def function_of(tool: Any) -> Mapping[str, Any]:
    """A tool's name, description and parameters, which may be inside "function" or at its top level."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


@dataclass(frozen=True)
class OutputRules:
    """What a reply must consist of, after its reasoning."""

    schema: Any  # of the answer. None allows any text
    functions: Sequence[Mapping[str, Any]]  # those that it may call
    must_call: bool
    max_calls: int | None
    needs_grammar: bool  # whether the reply is restricted in a way that nothing else can enforce

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Reads `response_format`, `tools`, `tool_choice` and `parallel_tool_calls`."""
        tools = options.get("tools") or ()
        functions = [function_of(tool) for tool in tools] if isinstance(tools, list | tuple) else []
        functions = [function for function in functions if isinstance(function.get("name"), str)]
        choice: Any = options.get("tool_choice") or "auto"
        max_calls = 1 if options.get("parallel_tool_calls") is False else None
        is_subset = isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"
        if is_subset:
            allowed = choice.get("allowed_tools", choice)
            if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list):
                raise InputError("A tool_choice of allowed_tools needs a list of tools.", option="tool_choice")
            names = [function_of(tool).get("name") for tool in allowed["tools"]]
            functions = [function for function in functions if function["name"] in names]
            choice = allowed.get("mode", "auto")
        if choice == "none" or (is_subset and not functions):
            max_calls = 0
        elif choice not in ("auto", "required"):
            name = function_of(choice).get("name")
            functions = [function for function in functions if function["name"] == name][:1]
            max_calls = 1
        must_call = choice not in ("auto", "none")
        if must_call and not functions:
            raise InputError("tool_choice must be auto, none, required or one of the tools.", option="tool_choice")
        schema = _schema(standard_response_format(options.get("response_format")))
        has_strict_tool = max_calls != 0 and any(function.get("strict") for function in functions)
        return cls(
            schema, functions, must_call, max_calls, schema is not None or must_call or has_strict_tool or is_subset
        )


def _schema(response_format: Mapping[str, Any] | None) -> Any:
    if response_format is None or response_format["type"] == "text":
        return None
    if response_format["type"] == "json_object":
        return response_format.get("schema") or {"type": "object"}  # llama.cpp's clients put a schema there
    described = response_format.get("json_schema")
    if isinstance(described, Mapping) and not described.keys() <= {"name", "description", "strict"}:
        schema = described.get("schema", described)
        if isinstance(schema, Mapping):
            return schema
    raise InputError('response_format needs a "json_schema" that holds a "schema".', option="response_format")


def decoded_arguments(arguments: object) -> object:
    """A past call's arguments as the object that templates expect. OpenAI's API gives them as JSON text."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        value = json.loads(arguments.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}
