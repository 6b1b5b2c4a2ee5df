"""The profile of Mistral."""

import importlib
from math import ceil
from typing import Any

from coldagent.providers.http.connections import transport
from coldagent.providers.http.wiring import peek
from coldagent.providers.profiles.base import (
    AUDIO_MODELS,
    PENALTIES,
    STANDARD,
    Arguments,
    Fields,
    ProviderProfile,
)

_CLIENT_SETTINGS = "base_url", "headers", "params", "auth", "timeout", "event_hooks"


class Mistral(ProviderProfile):
    """This profile is for Mistral's API."""

    name = extra = "mistral"
    synonyms = ("mistralai",)
    module = "langchain_mistralai"
    class_name = base_class = "ChatMistralAI"
    arguments = STANDARD | {"seed": "random_seed"} | {k: f"model_kwargs.{k}" for k in PENALTIES}
    key_variables = ("MISTRAL_API_KEY",)
    takes_formats = True
    audio_models = AUDIO_MODELS
    keeps_text_beside_calls = False

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        if "max_retries" in given:
            given["max_retries"] += 1  # the class counts the first attempt
        if "timeout" in given:
            given["timeout"] = ceil(given["timeout"])
        return {}

    def rewired(self, model: Any, connect: float | None) -> Any:
        from coldagent.providers.http.transports import Retrying

        stock = peek(importlib.import_module(self.module), "chat_models.global_ssl_context")
        update = {}
        for name in "client", "async_client":
            client = getattr(model, name)
            if stock and peek(client, "_transport._pool._ssl_context") is stock:
                update[name] = type(client)(
                    **{key: getattr(client, key) for key in _CLIENT_SETTINGS},
                    transport=Retrying(
                        transport("httpx", client.base_url, connect, {}), model.max_retries
                    ),
                )
        return model.model_copy(update=update) if update else model

    def default_format(self, model: Any) -> tuple[Fields | None, Arguments]:
        return model.model_kwargs.get("response_format"), {"response_format": {"type": "text"}}
