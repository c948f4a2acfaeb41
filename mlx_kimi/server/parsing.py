"""From a request's JSON to the library's arguments. Each parameter is used, known to change nothing, or refused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from mlx_kimi.api.requests import encode_request
from mlx_kimi.engine.generation import Rules
from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.errors import ContextError, InputError
from mlx_kimi.server.errors import Problem
from mlx_kimi.server.messages import rebuilt
from mlx_kimi.text import Tokenizer
from mlx_kimi.text.prompt import Prompt

MAX_TOOLS, MAX_STOPS, LONGEST_STOP, MAX_LOGPROBS = 512, 16, 256, 20
_EFFORTS = {
    "none": None,
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}
_NOTES = ("user", "metadata", "store", "service_tier", "safety_identifier", "prediction")
_MORE_NOTES = ("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "usage", "timings_per_token")
_NEUTRAL: dict[str, object] = {  # the one value of each that is honoured
    **{"n": 1, "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"], "verbosity": "medium"},
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}},
    **{"repeat_penalty": 1, "functions": [], "include_reasoning": True},
}
_KIND_NAMES = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Asked:
    chat: bool
    prompt: Prompt
    rules: Rules
    stream: bool
    include_usage: bool
    top_logprobs: int | None  # None: no log-probabilities at all
    most_calls: int | None  # 1: the reply ends with its first tool call. 0: before it


class _Body:
    """Each parameter is taken once, so what is left over is unknown. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.left, self._prefix = {name: value for name, value in values.items() if value is not None}, prefix

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if name in self.left and type(self.left[name]) not in kinds:
            raise self.bad(name, f"must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}")
        return self.left.pop(name, default)

    def number(self, name: str, low: float, high: float, whole: bool = False) -> Any:
        value = self.left.pop(name, None)
        if value is not None and (type(value) not in ((int,) if whole else (int, float)) or not low <= value <= high):
            span = f"of at least {low}" if high >= 2**63 else f"from {low} to {high}"
            raise self.bad(name, f"must be a {'whole ' * whole}number {span}")
        return value

    def require(self, name: str, neutral: object) -> None:
        if self.left.pop(name, neutral) != neutral:
            raise self.bad(name, f"is supported only as {json.dumps(neutral)}")

    def inner(self, name: str) -> "_Body":
        return _Body(self.take(name, dict, default={}), f"{name}.")

    def bad(self, name: str, why: str) -> Problem:
        return Problem(f"{self._prefix}{name:.80} {why}.", f"{self._prefix}{name:.80}")

    def finish(self) -> None:
        for name in self.left:
            raise self.bad(name, "is not supported. Leave it out")


def public_name(model: Model) -> str:
    """Without the folders above it."""
    return PurePosixPath(model.name).name or "model"


def check_name(model: Model, name: str) -> None:
    """Clients send any label. What looks like a path or a Hub id has to be this model's."""
    if "/" in name.removeprefix("openai/") and PurePosixPath(name).name.lower() != public_name(model).lower():
        message = f"The model {name!r:.100} is not the one that this server has, which is {public_name(model)!r}."
        raise Problem(message, "model", 404, "model_not_found")


def parse(data: bytes, chat: bool, model: Model, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> Asked:
    """`defaults` are options of the library, for where the request is silent."""
    try:
        body = _Body(json.loads(data))
    except (ValueError, RecursionError, AttributeError) as error:
        raise Problem("The body must be a JSON object.") from error
    check_name(model, body.take("model", str, default=""))
    for name in (*_NOTES, *_MORE_NOTES):
        body.left.pop(name, None)
    for name, neutral in _NEUTRAL.items():
        body.require(name, neutral)
    stream, usage = body.take("stream", bool, default=False), body.inner("stream_options").take("include_usage", bool)
    sample, options = _sampler(body, defaults), dict[str, Any](stop=_stops(body))
    limits = {name: body.number(name, -1, 2**63, whole=True) for name in ("max_completion_tokens", "max_tokens")}
    for name in (name for name, own in limits.items() if own == 0):
        raise body.bad(name, "must be at least 1")
    limit = next(filter(None, limits.values()), defaults.get("max_tokens", None if chat else 16))
    most_calls = None if body.take("parallel_tool_calls", bool, default=True) else 1
    most_calls = 0 if body.left.get("tool_choice") == "none" else most_calls
    if chat:
        prompt, count = rebuilt(body.left.pop("messages", None)), body.number("top_logprobs", 0, MAX_LOGPROBS, True)
        top = count or 0 if body.take("logprobs", bool) else None
        if count and top is None:
            raise body.bad("top_logprobs", "needs logprobs to be true")
        options |= _thinking(body, defaults) | _tools(body, tokenizer) | _format(body, tokenizer)
        options["max_image_tokens"] = defaults.get("max_image_tokens")
    else:
        prompt, top = _raw_prompt(body), body.number("logprobs", 0, MAX_LOGPROBS, whole=True)
    body.finish()
    try:
        encoded, rules = encode_request(model, tokenizer, prompt, sample, limit, top is not None, **options)
        if encoded.images:
            model.plan.footprint.require_tower()
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise Problem(str(error), "messages" if chat else "prompt", code=code) from error
    return Asked(chat, encoded, rules, stream, bool(usage), top, most_calls)


def _raw_prompt(body: _Body) -> Any:
    prompt = body.take("prompt", str, list, default="")
    prompt = prompt[0] if len(prompt) == 1 and isinstance(prompt[0], str | list) else prompt
    if isinstance(prompt, list) and any(type(item) is not int for item in prompt):
        raise body.bad("prompt", "must be one string, or one list of token ids")
    return prompt


def _sampler(body: _Body, defaults: Mapping[str, Any]) -> Sampler:
    """A seed or a filter means nothing to a greedy reply, so it implies OpenAI's default temperature."""

    def number(name: str, low: int, high: int, neutral: float) -> Any:
        value = body.number(name, low, high, whole=name == "top_k")
        return defaults.get(name, neutral) if value is None else value

    top_p, top_k, min_p = number("top_p", 0, 1, 1), max(0, number("top_k", -1, 2**63, 0)), number("min_p", 0, 1, 0)
    temp, seed = body.number("temperature", 0, 100), body.number("seed", -(2**63), 2**64, whole=True)
    if temp is None:
        temp = defaults.get("temp", float((top_p, top_k, min_p, seed) != (1, 0, 0, None)))
    return Sampler(temp, top_p, 1 if top_p == 0 else top_k, min_p, seed and seed % 2**63)


def _stops(body: _Body) -> list[str]:
    given = body.take("stop", str, list, default=[])
    stops = [given] if isinstance(given, str) else given
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= LONGEST_STOP for stop in stops):
        raise body.bad("stop", f"must be up to {MAX_STOPS} strings, of up to {LONGEST_STOP} characters")
    return [stop for stop in stops if stop]


def _thinking(body: _Body, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """In the words of OpenAI, Moonshot, OpenRouter or vLLM. If any of them turns it off, it is off."""
    options = {
        name: defaults[name] for name in ("thinking", "thinking_effort", "max_thinking_tokens") if name in defaults
    }
    reasoning, template = body.inner("reasoning"), body.inner("chat_template_kwargs")
    thinking = body.inner("thinking") if isinstance(body.left.get("thinking"), dict) else _Body({})
    switches = [owner.take(name, bool) for owner in (template, body) for name in ("enable_thinking", "thinking")]
    switches.append(reasoning.take("enabled", bool))
    if (kind := thinking.take("type", str)) not in (None, "enabled", "disabled"):
        raise thinking.bad("type", "must be enabled or disabled")
    switches.append(kind and kind == "enabled")
    for owner, name in ((reasoning, "effort"), (body, "reasoning_effort")):
        if (effort := owner.take(name, str)) not in (None, *_EFFORTS):
            raise owner.bad(name, f"must be one of {', '.join(_EFFORTS)}")
        switches.append(effort and effort != "none")
        options |= {"thinking_effort": _EFFORTS[effort]} if _EFFORTS.get(effort) else {}
    if given := [switch for switch in switches if switch is not None]:
        options["thinking"] = all(given)
    for owner, name in ((thinking, "budget_tokens"), (reasoning, "max_tokens"), (body, "max_thinking_tokens")):
        if (most := owner.number(name, 0, 2**63, whole=True)) is not None:
            options["max_thinking_tokens"] = most
    reasoning.take("summary", str)  # all of the reasoning is given
    for owner, name, usual in ((reasoning, "exclude", False), (thinking, "keep", "all")):
        owner.require(name, usual)
    for owner in (reasoning, template, thinking):
        owner.finish()
    return options


def _tools(body: _Body, tokenizer: Tokenizer) -> dict[str, Any]:
    def name_of(tool: Any) -> str | None:
        function = tool.get("function") if isinstance(tool, dict) and tool.get("type") == "function" else None
        return name if isinstance(function, dict) and isinstance(name := function.get("name"), str) else None

    tools, choice = body.take("tools", list, default=[]), body.take("tool_choice", str, dict, default="auto")
    if len(tools) > MAX_TOOLS or not all(map(name_of, tools)):
        raise body.bad("tools", f'must be up to {MAX_TOOLS} of {{"type": "function", "function": {{"name": …}}}}')
    if isinstance(choice, dict):
        tools, choice = [tool for tool in tools if name_of(tool) == name_of(choice)], "required"
    if choice not in ("auto", "none", "required") or (choice == "required" and not tools):
        raise body.bad("tool_choice", "must be auto, none, required or one of the tools")
    if not tools or (choice == "none" and "tool_choice" not in tokenizer.follows):
        return {}
    options = {"tools": tools} | ({} if choice == "auto" else {"tool_choice": choice})
    for name in options.keys() - tokenizer.follows:
        raise body.bad(name, "is not supported for this model")
    return options


def _format(body: _Body, tokenizer: Tokenizer) -> dict[str, Any]:
    wanted = body.take("response_format", dict, default={"type": "text"})
    if wanted.get("type") == "text":
        return {}
    schema = wanted.get("json_schema", {} if wanted.get("type") == "json_object" else None)
    if wanted.get("type") not in ("json_object", "json_schema") or not isinstance(schema, dict):
        raise body.bad("response_format", "must be text, json_object, or json_schema with its schema")
    if "response_format" not in tokenizer.follows:
        raise body.bad("response_format", "is not supported for this model")
    if schema.get("strict"):
        raise body.bad(
            "response_format",
            "cannot be strict: the model is asked for it, and nothing enforces it. Set strict to false",
        )
    return {"response_format": wanted}
