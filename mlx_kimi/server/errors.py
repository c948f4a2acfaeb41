"""Failures, in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from mlx_kimi.errors import DoesNotFitError, Error, InputError, UnsupportedError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Problem(Error):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.param, self.status, self.code = param and param.encode(errors="replace").decode(), status, code

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        if isinstance(error, Problem):
            return error
        if isinstance(error, InputError | DoesNotFitError | UnsupportedError):
            return cls(str(error))
        return cls(str(error) if isinstance(error, Error) else "The server failed. Its log says how.", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: dict[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body(), self.status, headers)
