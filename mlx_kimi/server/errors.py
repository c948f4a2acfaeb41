"""HTTP errors, with bodies in the shapes of OpenAI's and Anthropic's."""

from typing import Any

from starlette.responses import JSONResponse

from mlx_kimi.errors import DoesNotFitError, Error, InputError, UnsupportedError

_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_SHARED_TYPES, 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ApiError(Error):
    """An error to send to a client. `param` names the field of the request that caused it."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        # Both may quote the request, whose lone surrogates could not be sent as UTF-8.
        super().__init__(message.encode(errors="replace").decode())
        self.param = param and param.encode(errors="replace").decode()
        self.status = status
        self.code = code
        self.headers: dict[str, str] = {}

    @classmethod
    def from_exception(cls, error: BaseException) -> "ApiError":
        """Chooses the status for any exception. The text of an unexpected one is kept from the client."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError | DoesNotFitError | UnsupportedError):
            return cls(str(error))
        return cls(str(error) if isinstance(error, Error) else "The server failed. Its log says how.", status=500)

    def openai_body(self) -> dict[str, Any]:
        kind = _SHARED_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> JSONResponse:
        """Returns the error in the dialect of the route at `path`."""
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.openai_body()
        return JSONResponse(body, self.status, self.headers)


class PromptTooLongError(ApiError):
    """An agent shortens its conversation only if it gets this error in its own API's exact words."""

    def __init__(self, tokens: int, context: int, param: str) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, your request has {tokens} input "
            "tokens. Shorten it, or start the server with a larger --context.",
            param,
            code="context_length_exceeded",
        )
        self.tokens = tokens
        self.context = context

    def anthropic_body(self) -> dict[str, Any]:
        return ApiError(f"prompt is too long: {self.tokens} tokens > {self.context} maximum").anthropic_body()
