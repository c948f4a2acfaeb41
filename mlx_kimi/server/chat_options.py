"""The fields of a chat request that go to the chat template: reasoning, tools and the response format."""

from collections.abc import Mapping
from typing import Any

from mlx_kimi.server.body import Body
from mlx_kimi.text import Tokenizer

MAX_TOOLS = 512
# From OpenAI's reasoning efforts to K3's.
_EFFORTS = {
    "none": None,
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}

Options = dict[str, Any]


def take_chat_options(body: Body, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> Options:
    """Returns those fields as options of `stream_generate`, with the server's defaults where the request has none."""
    options = {name: defaults[name] for name in ("thinking", "thinking_effort", "max_image_tokens") if name in defaults}
    return options | _take_thinking(body) | _take_tools(body, tokenizer) | _take_response_format(body, tokenizer)


def _take_thinking(body: Body) -> Options:
    """Reads the reasoning fields of OpenAI, Moonshot, OpenRouter and vLLM. If any turns reasoning off, it is off."""
    options: Options = {}
    reasoning = body.take_object("reasoning")
    template = body.take_object("chat_template_kwargs")
    thinking = body.take_object("thinking") if isinstance(body.remaining.get("thinking"), dict) else Body({})

    switches = [owner.take(name, bool) for owner in (template, body) for name in ("enable_thinking", "thinking")]
    switches.append(reasoning.take("enabled", bool))
    kind = thinking.take("type", str)
    if kind is not None:
        if kind not in ("enabled", "disabled"):
            raise thinking.error("type", "must be enabled or disabled")
        switches.append(kind == "enabled")
    for owner, name in ((reasoning, "effort"), (body, "reasoning_effort")):
        effort = owner.take(name, str)
        if effort is not None:
            if effort not in _EFFORTS:
                raise owner.error(name, f"must be one of {', '.join(_EFFORTS)}")
            switches.append(effort != "none")
            if effort != "none":
                options["thinking_effort"] = _EFFORTS[effort]
    if given := [switch for switch in switches if switch is not None]:
        options["thinking"] = all(given)

    for owner, name in ((thinking, "budget_tokens"), (reasoning, "max_tokens"), (body, "max_thinking_tokens")):
        limit = owner.take_number(name, 0, 2**63, whole=True)
        if limit is not None:
            options["max_thinking_tokens"] = limit

    reasoning.take("summary", str)  # ignored, since all of the reasoning is returned
    reasoning.allow_only("exclude", False)
    thinking.allow_only("keep", "all")
    for owner in (reasoning, template, thinking):
        owner.refuse_remaining()
    return options


def _function_name(tool: Any) -> str | None:
    """Returns the name in {"type": "function", "function": {"name": …}}, or None if `tool` is anything else."""
    function = tool.get("function") if isinstance(tool, dict) and tool.get("type") == "function" else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _take_tools(body: Body, tokenizer: Tokenizer) -> Options:
    tools = body.take("tools", list, default=[])
    choice = body.take("tool_choice", str, dict, default="auto")
    if len(tools) > MAX_TOOLS or not all(map(_function_name, tools)):
        raise body.error("tools", f'must be up to {MAX_TOOLS} of {{"type": "function", "function": {{"name": …}}}}')
    if isinstance(choice, dict):  # a named tool is required, and is the only one offered
        tools = [tool for tool in tools if _function_name(tool) == _function_name(choice)]
        choice = "required"
    if choice not in ("auto", "none", "required") or (choice == "required" and not tools):
        raise body.error("tool_choice", "must be auto, none, required or one of the tools")
    if not tools or (choice == "none" and "tool_choice" not in tokenizer.supported_options):
        return {}
    options = {"tools": tools} if choice == "auto" else {"tools": tools, "tool_choice": choice}
    if unsupported := [name for name in options if name not in tokenizer.supported_options]:
        raise body.error(unsupported[0], "is not supported for this model")
    return options


def _take_response_format(body: Body, tokenizer: Tokenizer) -> Options:
    response_format = body.take("response_format", dict, default={"type": "text"})
    kind = response_format.get("type")
    if kind == "text":
        return {}
    schema = response_format.get("json_schema", {} if kind == "json_object" else None)
    if kind not in ("json_object", "json_schema") or not isinstance(schema, dict):
        raise body.error("response_format", "must be text, json_object, or json_schema with its schema")
    if "response_format" not in tokenizer.supported_options:
        raise body.error("response_format", "is not supported for this model")
    if schema.get("strict"):
        problem = "cannot be strict: the model is asked for it, and nothing enforces it. Set strict to false"
        raise body.error("response_format", problem)
    return {"response_format": response_format}
