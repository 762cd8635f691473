"""Errors as the protocol reports them."""

from typing import Any, NamedTuple

from pdecode.errors import ContextLengthError, PdecodeError, QueueFullError, SettingError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class FieldError(SettingError):
    """One field of a body cannot be honoured."""

    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"The body's {field!r:.80} {complaint}")
        self.field = field[:80]


class StatusError(PdecodeError):
    """A request is refused with a status of its own."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Failure(NamedTuple):
    status: int
    code: str
    message: str
    param: str | None = None

    @staticmethod
    def of(cause: Exception) -> "Failure":
        if isinstance(cause, StatusError):
            return Failure(cause.status, cause.code, str(cause))
        if isinstance(cause, QueueFullError):
            return Failure(429, "queue_full", str(cause))
        if isinstance(cause, ContextLengthError):
            return Failure(400, "context_length_exceeded", str(cause))
        if not isinstance(cause, PdecodeError):
            return Failure(500, "server_error", "The server failed. Its log says where.")
        field = cause.field if isinstance(cause, FieldError) else None
        return Failure(400 if isinstance(cause, ValueError) else 500, error_code(cause), str(cause), field)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def error_code(cause: Exception) -> str:
    """The errors that a request can cause are all ValueErrors."""
    return "invalid_request" if isinstance(cause, ValueError) else "server_error"
