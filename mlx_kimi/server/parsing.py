"""From a request's JSON to an engine `Request`. Each field is used, or is known to change nothing, or is refused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from mlx_kimi.api.requests import make_request
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.errors import ContextError, InputError
from mlx_kimi.server.body import Body
from mlx_kimi.server.chat_options import take_chat_options
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.messages import sanitize_messages
from mlx_kimi.text import Tokenizer

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's limit for a text completion that sets none

# These fields cannot change an answer.
_IGNORED_FIELDS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "usage"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "timings_per_token"),
)
# These fields are not implemented, and are accepted only with the value that turns them off.
_NEUTRAL_VALUES: dict[str, object] = {
    **{"n": 1, "best_of": 1, "echo": False, "suffix": "", "modalities": ["text"], "verbosity": "medium"},
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}},
    **{"repeat_penalty": 1, "functions": [], "include_reasoning": True},
}


@dataclass(frozen=True)
class ApiRequest:
    """An engine request, and how its reply is to be sent."""

    request: Request
    is_chat: bool
    stream: bool
    include_usage: bool
    top_logprobs: int | None  # the number of alternatives for each token; None means no log-probabilities at all
    max_tool_calls: int | None  # 1 ends the reply with its first tool call, and 0 ends it before that call


def public_name(model: Model) -> str:
    """Returns the model's name for clients, which leaves out the folders above it."""
    return PurePosixPath(model.name).name or "model"


def check_name(model: Model, name: str) -> None:
    """Accepts any label as a model's name, but one that looks like a path or a Hub id has to be this model's."""
    if "/" in name.removeprefix("openai/") and PurePosixPath(name).name.lower() != public_name(model).lower():
        message = f"The model {name!r:.100} is not the one that this server has, which is {public_name(model)!r}."
        raise ApiError(message, "model", 404, "model_not_found")


def parse(data: bytes, is_chat: bool, model: Model, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> ApiRequest:
    """Validates and tokenizes a request. `defaults` are the server's flags, as options of `stream_generate`."""
    try:
        body = Body(json.loads(data))
    except (ValueError, RecursionError, AttributeError) as error:
        raise ApiError("The body must be a JSON object.") from error
    check_name(model, body.take("model", str, default=""))
    options = _take_sampling_options(body, is_chat, defaults)
    for name in _IGNORED_FIELDS:
        body.remaining.pop(name, None)
    for name, neutral in _NEUTRAL_VALUES.items():
        body.allow_only(name, neutral)
    stream = body.take("stream", bool, default=False)
    include_usage = body.take_object("stream_options").take("include_usage", bool, default=False)
    max_tool_calls = None if body.take("parallel_tool_calls", bool, default=True) else 1
    if body.remaining.get("tool_choice") == "none":
        max_tool_calls = 0
    if is_chat:
        prompt = sanitize_messages(body.remaining.pop("messages", None))
        top_logprobs = _take_chat_logprobs(body)
        options |= take_chat_options(body, tokenizer, defaults)
    else:
        prompt = _take_raw_prompt(body)
        top_logprobs = body.take_number("logprobs", 0, MAX_LOGPROBS, whole=True)
    body.refuse_remaining()
    try:
        request = make_request(model, tokenizer, prompt, logprobs=top_logprobs is not None, **options)
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise ApiError(str(error), "messages" if is_chat else "prompt", code=code) from error
    return ApiRequest(request, is_chat, stream, include_usage, top_logprobs, max_tool_calls)


def _take_sampling_options(body: Body, is_chat: bool, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request's values for `SamplingParams`, with the server's defaults where it has none."""
    # OpenAI's API gives these another name or another range.
    top_k = body.take_number("top_k", -1, 2**63, whole=True)
    seed = body.take_number("seed", -(2**63), 2**64, whole=True)
    given = {
        "temp": body.take_number("temperature", 0, 100),
        "top_k": top_k and max(0, top_k),
        "seed": seed and seed % 2**63,
        "stop": _take_stops(body),
        "max_tokens": _take_max_tokens(body),
        "max_thinking_tokens": None,  # it has several spellings, which `take_chat_options` reads
    }
    # Every other option that has a flag is a field of the same name.
    for name in SamplingParams.flags():
        if name not in given and name in body.remaining:
            given[name] = _take_validated(body, name)

    options = {name: defaults[name] for name in SamplingParams.flags() if name in defaults}
    options |= {name: value for name, value in given.items() if value is not None}
    if not is_chat:
        options.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
    params = SamplingParams(**options)
    if params.needs_temperature:
        options.setdefault("temp", 1.0)  # OpenAI's default
    if params.top_p == 0:  # to OpenAI that keeps only the best token, and to mlx-lm it turns the filter off
        options["top_k"] = 1
    return options


def _take_validated(body: Body, name: str) -> Any:
    """Takes a field that `SamplingParams` validates."""
    value = body.remaining.pop(name)
    if isinstance(value, bool) and SamplingParams.flags()[name].type is not bool:  # Python would take it for a number
        raise body.error(name, "cannot be true or false")
    try:
        SamplingParams(**{name: value})
    except InputError as error:
        raise ApiError(str(error), name) from error
    return value


def _take_max_tokens(body: Body) -> int | None:
    limits = []
    for name in ("max_completion_tokens", "max_tokens"):
        limits.append(body.take_number(name, -1, 2**63, whole=True))
        if limits[-1] == 0:
            raise body.error(name, "must be at least 1")
    return limits[0] or limits[1]


def _take_stops(body: Body) -> list[str]:
    given = body.take("stop", str, list, default=[])
    stops = [given] if isinstance(given, str) else given
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise body.error("stop", f"must be up to {MAX_STOPS} strings, of up to {MAX_STOP_LENGTH} characters")
    return [stop for stop in stops if stop]


def _take_chat_logprobs(body: Body) -> int | None:
    """Returns the number of alternatives to give for each token, or None if no log-probabilities are wanted."""
    count = body.take_number("top_logprobs", 0, MAX_LOGPROBS, whole=True) or 0
    if body.take("logprobs", bool):
        return count
    if count:
        raise body.error("top_logprobs", "needs logprobs to be true")
    return None


def _take_raw_prompt(body: Body) -> Any:
    prompt = body.take("prompt", str, list, default="")
    if len(prompt) == 1 and isinstance(prompt[0], str | list):  # a list of one prompt
        prompt = prompt[0]
    if isinstance(prompt, list) and any(type(item) is not int for item in prompt):
        raise body.error("prompt", "must be one string, or one list of token ids")
    return prompt
