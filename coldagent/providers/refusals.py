"""Telling a refused prompt, which a smaller one might cure, from every other failure."""

import re
from traceback import walk_tb
from typing import Literal

from langchain_core.exceptions import ContextOverflowError, ModelError, ModelInvalidRequestError
from langchain_core.language_models import BaseChatModel

# LangChain knows only a few of these wordings, and each for one client only.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|maximum model length|too many tokens"
    r"|(prompt|input) (is )?too long|(request|payload)[ _](is )?too[ _]large"
    r"|exceeds the maximum number of tokens|payload size exceeds",
    re.IGNORECASE,
)
# Gemini, Anthropic and Mistral answer these with 400 too, though no prompt would pass.
_NOT_THE_CONTENT = re.compile(
    r"API[ _]key|FAILED_PRECONDITION|credit balance|usage limits|invalid[ _]model", re.IGNORECASE
)


def refusal_of(error: Exception) -> Literal["too long", "invalid"] | None:
    """Why a chat model's provider refused the prompt, or None if something else went wrong."""
    if isinstance(error, ContextOverflowError):
        return "too long"
    modules = {frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)}
    if not isinstance(error, ModelError) and BaseChatModel.__module__ not in modules:
        return None
    if "langchain_google_genai._image_utils" in modules:
        return "invalid"  # this client downloads the pictures itself
    status, text = _status(error) or _status(error.__cause__), str(error)
    if status == 413 or (status == 429 and "Request too large" in text):
        return "too long"
    if status in (400, 422) or isinstance(error, ModelInvalidRequestError):
        if _TOO_LONG.search(text):
            return "too long"
        return None if _NOT_THE_CONTENT.search(text) else "invalid"
    # A refusal can also come inside a stream, whose own status was success.
    return "too long" if (status or 0) < 400 and _TOO_LONG.search(text) else None


def _status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    places = (error, "status_code"), (error, "code"), (response, "status_code")
    found = (getattr(holder, name, None) for holder, name in places)
    return next((status for status in found if isinstance(status, int)), None)
