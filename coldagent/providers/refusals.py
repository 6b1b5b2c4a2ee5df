"""Telling a refused prompt, which a smaller one might cure, from every other failure."""

import re
from typing import Literal

from langchain_core.exceptions import (
    ContextOverflowError,
    ModelConnectionError,
    ModelInvalidRequestError,
    ModelTimeoutError,
)

from coldagent.errors import ColdAgentError, WithheldReplyError

Refusal = Literal["too long", "invalid", "perhaps for its media"]

# A known wording only saves attempts: an unknown overflow is "invalid", and is shortened too.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt) length|too many tokens"
    r"|(prompt|input) (is )?too long|(request|payload)[ _](is )?too[ _]large"
    r"|exceeds the maximum number of tokens|payload size exceeds|model token limit"
    r"|reduce the length|range of input length",
    re.IGNORECASE,
)
# Gemini, Anthropic and Mistral answer these with 400 too, though no prompt would pass.
_NOT_THE_CONTENT = re.compile(
    r"API[ _]key|FAILED_PRECONDITION|credit balance|usage limits|invalid[ _]model", re.IGNORECASE
)
# OpenRouter answers flagged input with 403, which is otherwise about the key.
_FLAGGED = re.compile("moderation|flagged", re.IGNORECASE)


def refusal_of(error: Exception) -> Refusal | None:
    """What about the prompt may have caused this error of a model call. None if nothing did."""
    if isinstance(error, ContextOverflowError):
        return "too long"
    if isinstance(error, WithheldReplyError):
        return "invalid"
    if isinstance(error, ColdAgentError | ModelConnectionError | ModelTimeoutError):
        return None
    status = status_of(error)
    text = str(error)
    if status == 413 or (status == 429 and "Request too large" in text):
        return "too long"
    if status in (401, 402, 408, 429, 502, 503, 504, 529) or _NOT_THE_CONTENT.search(text):
        return None
    if _TOO_LONG.search(text):  # also inside a stream, whose own status was success
        return "too long"
    if status in (400, 415, 422, 451) or isinstance(error, ModelInvalidRequestError):
        return "invalid"
    if status == 403 and _FLAGGED.search(text):
        return "invalid"
    # OpenRouter refuses a picture with 404, and llama.cpp with 500. Gemini's client downloads
    # pictures itself, and raises whatever that download does.
    return "perhaps for its media"


def status_of(error: Exception) -> int:
    """The HTTP status of the error or of its cause, or else 0."""
    return _own_status(error) or _own_status(error.__cause__) or 0


def _own_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    places = (error, "status_code"), (error, "code"), (response, "status_code")
    found = (getattr(holder, name, None) for holder, name in places)
    return next((status for status in found if isinstance(status, int)), None)
