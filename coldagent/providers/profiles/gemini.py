"""The profile of Gemini."""

import os
import re
from typing import Any

from coldagent.providers.http.connections import ssl_context
from coldagent.providers.http.wiring import peek, rebuilt, transport_arguments
from coldagent.providers.profiles.base import (
    PENALTIES,
    STANDARD,
    Arguments,
    Fields,
    ProviderProfile,
    same,
)

_GEMINI_3_ON = re.compile(r"gemini-([3-9]|\d\d)")


class Gemini(ProviderProfile):
    """This profile is for Gemini, through Google's API or Vertex AI."""

    name = extra = "gemini"
    synonyms = ("google_genai",)
    module = "langchain_google_genai"
    class_name = base_class = "ChatGoogleGenerativeAI"
    arguments = STANDARD | PENALTIES | same("seed", "top_k")
    key_variables = "GOOGLE_API_KEY", "GEMINI_API_KEY"
    server_variables = ("GOOGLE_GEMINI_BASE_URL",)
    takes_formats = True
    good_endings = frozenset({"stop", "max_tokens"})
    filter_endings = frozenset({"model_armor"})
    media_types = "image/(png|jpeg|webp|heic|heif)|audio/.+|video/.+|application/pdf"
    takes_media_in_results = True

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        if "max_retries" in given:
            given["max_retries"] += 1  # the class counts the first attempt
        return {}

    def client_arguments(self, given: Fields, connect: float | None) -> Arguments:
        if _presents_a_certificate():
            return {}
        theirs = given.get("client_args") or {}
        chosen = os.getenv("GOOGLE_GENAI_HTTP_CLIENT", "").strip().lower()
        library = "httpx" if chosen == "httpx" else "httpx2"
        if not (ours := transport_arguments(library, given.get("base_url"), connect, theirs)):
            return {}
        # Our arguments come first, since they pick the HTTP library. Without these SSL contexts,
        # the client would make two of its own.
        contexts = dict.fromkeys(("verify", "ssl"), ssl_context(library))
        return {"client_args": {**ours, **contexts, **theirs, **ours}}

    def rewired(self, model: Any, connect: float | None) -> Any:
        if peek(model, "_client_cleanup._client") is not model.client:  # the app's own client
            return model
        return rebuilt(model, self.client_arguments(vars(model), connect))

    def combines_format_with_tools(self, model: Any) -> bool:
        return bool(_GEMINI_3_ON.search(model.model))

    def set_default_format(self, model: Any, schema: Fields | None, arguments: Arguments) -> bool:
        model.response_mime_type, model.response_schema = "application/json", schema
        return True

    def default_format(self, model: Any) -> tuple[Fields | None, Arguments]:
        if model.response_mime_type != "application/json":
            return None, {}
        without = {"response_mime_type": None, "response_schema": None}
        return {"json_schema": {"schema": model.response_schema}}, without


def _presents_a_certificate() -> bool:
    """Whether mutual TLS is on. Gemini's client then has to make its own transport."""
    default = "true" if os.getenv("GOOGLE_API_CERTIFICATE_CONFIG") else ""
    return os.getenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", default).lower() == "true"
