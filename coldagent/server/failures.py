"""Errors in OpenAI's form. A provider's own text, which can quote a key, never reaches a client."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from coldagent.errors import (
    ColdAgentError,
    EmptyReplyError,
    GuardrailError,
    MessageTooLargeError,
    RequestError,
    StoreError,
)

logger = logging.getLogger("coldagent")


class ApiError(Exception):
    """This error is what a client is told about a request that failed."""

    def __init__(
        self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers: dict[str, str] = {}

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def reported(error: Exception) -> ApiError:
    """What to tell the client. A fault that is not the client's is also logged."""
    if isinstance(error, ApiError):
        return error
    told = _translated(error)
    if told.status != 400:
        is_ours = isinstance(error, ColdAgentError)
        logger.error("%s %s", told, error if is_ours else "")
    if getattr(error, "tool_execution_requests", None):
        # OpenAI's SDKs retry on their own, which could run the tools a second time.
        told.headers["x-should-retry"] = "false"
    return told


def _translated(error: Exception) -> ApiError:
    if isinstance(error, MessageTooLargeError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, RequestError):
        return ApiError(str(error))
    if isinstance(error, GuardrailError):
        message = "A guardrail blocked the turn, or the reply did not match the schema."
        return ApiError(message, code="content_filter")
    if isinstance(error, StoreError):
        return ApiError("The agent's memory is unavailable.", 503, code="store_unavailable")
    if isinstance(error, EmptyReplyError):
        return ApiError("The model gave no answer.", 502, code="empty_reply")
    status = getattr(error, "status_code", None)
    if status == 429:
        return ApiError("The model's provider limits requests.", 429, code="rate_limit_exceeded")
    if isinstance(status, int):
        return ApiError(f"The model's provider answered {status}.", 502, code="provider_error")
    return ApiError(f"The turn failed with {type(error).__name__}.", 500)
