"""HTTP errors, with bodies in the shape of OpenAI's."""

from typing import Any

from starlette.responses import JSONResponse

from mlx_kimi.errors import DoesNotFitError, Error, InputError, UnsupportedError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Error):
    """An error to send to a client. `param` names the field of the request that caused it."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        # Both may quote the request, whose lone surrogates could not be sent as UTF-8.
        super().__init__(message.encode(errors="replace").decode())
        self.param = param and param.encode(errors="replace").decode()
        self.status = status
        self.code = code

    @classmethod
    def from_exception(cls, error: BaseException) -> "ApiError":
        """Chooses the status for any exception. The text of an unexpected one is kept from the client."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError | DoesNotFitError | UnsupportedError):
            return cls(str(error))
        return cls(str(error) if isinstance(error, Error) else "The server failed. Its log says how.", status=500)

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: dict[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body(), self.status, headers)
