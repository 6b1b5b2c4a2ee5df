"""Where a provider's LangChain class needs more than its keys renamed."""

import logging
import os
import re
from functools import cache
from math import ceil
from typing import Any

from coldagent.providers.dialect import Dialect, refuse_for_responses_api

# With a base_url LangChain asks for no usage, and takes a stream that broke off for a whole reply.
_WHOLE_STREAMS = {"stream_usage": True, "require_finish_signal": True}
_OPENAI_REASONING_MODEL = re.compile(r"(o\d|gpt-([5-9]|\d\d+(?!-turbo)))")
logger = logging.getLogger("coldagent")


def prepare(name: str, model_name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Put `given` in the form that the provider's class needs, and return further arguments."""
    if name == "ollama":
        if "api_key" in given:
            given["api_key"] = f"Bearer {given['api_key']}"
        if given.get("reasoning_effort") == "none":
            given["reasoning_effort"] = False
    elif name == "mistral" and "timeout" in given:
        given["timeout"] = ceil(given["timeout"])
    elif name == "azure_openai":
        return {"azure_deployment": model_name, **_WHOLE_STREAMS}
    return _WHOLE_STREAMS if name == "openai" else {}


def finish_openai(model: Any, name: str, given: dict[str, Any]) -> None:
    """Correct what the class could not be told through its arguments."""
    if Dialect(model).uses_responses_api():
        refuse_for_responses_api(model)
    elif (
        name == "openai"
        and model.max_tokens
        and (model.openai_api_base or os.getenv("OPENAI_BASE_URL"))
        and not _OPENAI_REASONING_MODEL.match(model.model_name)
    ):
        # LangChain sends max_completion_tokens, which some compatible servers ignore.
        model.extra_body = {"max_tokens": model.max_tokens, **(model.extra_body or {})}
        model.max_tokens = None
    if "temperature" in given and model.temperature is None:
        _log_dropped_temperature(model.model_name)


@cache
def _log_dropped_temperature(model_name: str) -> None:
    logger.warning("%s takes no temperature, so it is not sent.", model_name)
