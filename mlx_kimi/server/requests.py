"""What the dialects' requests share. Each field is used, or is known to change nothing, or is refused."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from mlx_kimi.api.requests import encode_prompt, make_request, require_plausible_length
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampling_params import SamplingParams
from mlx_kimi.errors import ContextError, InputError
from mlx_kimi.server.errors import ApiError, PromptTooLongError
from mlx_kimi.server.events import Writer
from mlx_kimi.server.validation import Fields, Items, Json
from mlx_kimi.text import Tokenizer
from mlx_kimi.text.chat_options import with_standard_thinking

MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_LOGPROBS = 20
Stop = Annotated[str, Field(max_length=256)]
Stops = Annotated[Items[Stop], Field(max_length=16)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_TEMPLATE_DEFAULTS = ("thinking", "thinking_effort", "chat_template_kwargs")
# Claude Code starts its system prompt with this line, and parts of it change with each request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*[\w-]+=[^;\s]*;?)*\s*")


@dataclass(frozen=True)
class ApiRequest:
    """The engine's requests for one HTTP request, a choice each, and how their replies are to be sent."""

    choices: Sequence[Request]
    writer: Writer
    stream: bool
    top_logprobs: int | None = None  # the number of alternatives for each token. None means no log-probabilities


class RequestBody(Fields):
    """The fields that every dialect has. Any sampling option with a flag is a field too, under the same name."""

    model_config = ConfigDict(extra="allow")
    # These fields cannot change an answer. They are for billing, routing, caching or display.
    ignored: ClassVar[Sequence[str]] = (
        *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "prediction", "usage"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "cache_control"),
        *("keep_alive", "ttl", "timings_per_token", "return_progress", "id_slot", "priority", "request_id"),
        *("session_id", "chat_id", "stream_options", "provider", "speed", "inference_geo", "storage_routing"),
    )
    # These are not implemented, and are accepted only with the value that turns them off.
    neutral: ClassVar[Mapping[str, object]] = {}

    model: str = ""
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**63)] | None = None  # -1 turns it off in vLLM
    seed: Annotated[int, Field(ge=-(2**63), le=2**64)] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    def sampling_options(self) -> Json:
        """Returns the sampling options that the request sets. A field that is left over is refused."""
        options = {"temp": self.temperature, "top_k": self.top_k and max(0, self.top_k)}
        options["seed"] = self.seed and self.seed % 2**63
        for name, value in (self.model_extra or {}).items():
            if name in SamplingParams.flags() and name not in ("temp", "max_tokens", "stop"):  # those have other names
                options[name] = _validated(name, value)
            elif name in self.neutral and value != self.neutral[name]:
                raise ApiError(f"{name} is supported only as {json.dumps(self.neutral[name])}.", name)
            elif name not in self.neutral and name not in self.ignored:
                raise ApiError(f"{name:.80} is not supported. Leave it out.", f"{name:.80}")
        return given(options)


def _validated(name: str, value: Any) -> Any:
    if isinstance(value, bool) and SamplingParams.flags()[name].type is not bool:  # Python would take it for a number
        raise ApiError(f"{name} cannot be true or false.", name)
    try:
        SamplingParams(**{name: value})
    except InputError as error:
        raise ApiError(str(error), name) from error
    return value


def given(options: Mapping[str, Any]) -> Json:
    """Returns the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """Returns a tool as chat templates take it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": given(function)}


def without_billing_header(text: str) -> str:
    return _BILLING_HEADER.sub("", text)


def with_one_system_message(messages: Sequence[Json]) -> list[Json]:
    """Joins the leading system messages, and makes each later one a part of the user's turn.

    Agents add system messages as they go. Some templates refuse those, and others move them to the start of the prompt,
    which would then have to be computed again.
    """
    result: list[Json] = []
    for message in messages:
        is_leading = not result or result[-1]["role"] == "system"
        role = "user" if message["role"] == "system" and not is_leading else message["role"]
        if role in ("system", "user") and result and result[-1]["role"] == role:
            result[-1]["content"] += [{"type": "text", "text": "\n\n"}, *message["content"]]
        elif role != "system" or message["content"]:
            result.append(message | {"role": role, "content": list(message["content"])})
    return result


@dataclass(frozen=True)
class Served:
    """The model that the server has, and the server's flags as options of `stream_generate`."""

    model: Model
    tokenizer: Tokenizer
    defaults: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The model's name for clients, which leaves out the folders above it."""
        return PurePosixPath(self.model.name).name or "model"

    def check_name(self, name: str) -> None:
        """Accepts any label as a model's name, but one that looks like a path or a Hub id has to be this model's."""
        if "/" in re.sub("^(openai|anthropic)/", "", name) and PurePosixPath(name).name.lower() != self.name.lower():
            message = f"The model {name!r:.100} is not the one that this server has, which is {self.name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def chat_options(self, options: Mapping[str, Any]) -> Json:
        """Returns a request's chat options, with the server's defaults where it has none."""
        if options.get("tools") and not self.tokenizer.takes_tools:
            raise ApiError("This model's chat template has no tools. Leave them out.", "tools")
        defaults = {name: self.defaults[name] for name in _TEMPLATE_DEFAULTS if name in self.defaults}
        with self._naming_fields({}):
            defaults = with_standard_thinking(defaults)
            requested = with_standard_thinking(given(options))
        if requested.keys() & {"thinking_effort", "reasoning_effort"}:
            defaults.pop("reasoning_effort", None)
        if not requested.get("tools"):
            requested.pop("tools", None)
        merged = defaults | requested
        if "chat_template_kwargs" in merged:
            merged["chat_template_kwargs"] = defaults.get("chat_template_kwargs", {}) | merged["chat_template_kwargs"]
        return merged

    def request(self, prompt: Any, options: Mapping[str, Any], field_names: Mapping[str, str]) -> Request:
        """Tokenizes a prompt. `field_names` says what the dialect calls "prompt", and any option that it renames."""
        defaults = {name: value for name, value in self.defaults.items() if name not in _TEMPLATE_DEFAULTS}
        if not isinstance(prompt, str):
            defaults.pop("allow_special_tokens", None)
        options = defaults | given(options)
        with self._naming_fields(field_names):
            params = SamplingParams.pick(options)
            if params.needs_temperature:
                options.setdefault("temp", 1.0)  # OpenAI's and Anthropic's default
            if params.top_p == 0:  # to OpenAI that keeps only the best token, and to mlx-lm it turns the filter off
                options["top_k"] = 1
            request = make_request(self.model, self.tokenizer, prompt, **options)
        return replace(request, runs_alone=params.seed is not None)

    def count_tokens(self, messages: Sequence[Json], options: Mapping[str, Any], field_names: Mapping[str, str]) -> int:
        """Returns the length of a chat's prompt, which may be beyond the context."""
        with self._naming_fields(field_names):
            require_plausible_length([messages, options], self.model.plan.context, self.tokenizer)
            return len(
                encode_prompt(self.tokenizer, messages, None, self.defaults.get("max_image_tokens"), options).ids
            )

    @contextmanager
    def _naming_fields(self, field_names: Mapping[str, str]) -> Iterator[None]:
        try:
            yield
        except ContextError as error:
            raise PromptTooLongError(error.tokens, self.model.plan.context, field_names["prompt"]) from error
        except InputError as error:
            option = error.option or "prompt"
            raise ApiError(str(error), field_names.get(option, option)) from error
