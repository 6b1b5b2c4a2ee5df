"""The profile of Ollama."""

from typing import Any
from urllib.parse import urlsplit

from langchain_core.messages import AIMessage

from coldagent.providers.http.wiring import rebuilt, transport_arguments
from coldagent.providers.profiles.base import Arguments, Fields, ProviderProfile, same


class Ollama(ProviderProfile):
    """This profile is for Ollama's own API, on a server of the app's or at ollama.com."""

    name = extra = "ollama"
    module = "langchain_ollama"
    class_name = base_class = "ChatOllama"
    arguments = same("base_url", "temperature", "top_p", "top_k", "stop", "seed") | {
        "api_key": "client_kwargs.headers.Authorization",
        "max_tokens": "num_predict",
        "timeout": "client_kwargs.timeout",
        "reasoning_effort": "reasoning",
    }
    server_variables = ("OLLAMA_HOST",)
    takes_formats = True
    media_types = "image/(png|jpeg|webp)"
    takes_picture_urls = False

    def is_own_server(self, url: str) -> bool:
        """Its hosted service is reached by `base_url`, and is what OLLAMA_API_KEY is for."""
        return urlsplit(url)[:2] == ("https", "ollama.com")

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        if "api_key" in given:
            given["api_key"] = f"Bearer {given['api_key']}"
        if given.get("reasoning_effort") == "none":
            given["reasoning_effort"] = False
        return {}

    def client_arguments(self, given: Fields, connect: float | None) -> Arguments:
        from coldagent.providers.http.transports import Untruncated

        sides = {
            name: {**(given.get("client_kwargs") or {}), **(given.get(name) or {})}
            for name in ("sync_client_kwargs", "async_client_kwargs")
        }
        return {
            name: {**(given.get(name) or {}), **ours, "transport": Untruncated(ours["transport"])}
            for name, side in sides.items()
            if (ours := transport_arguments("httpx", given.get("base_url"), connect, side))
        }

    def rewired(self, model: Any, connect: float | None) -> Any:
        if update := self.client_arguments(vars(model), connect):
            update["validate_model_on_init"] = False  # it has asked the server already
        return rebuilt(model, update)

    def set_default_format(self, model: Any, schema: Fields | None, arguments: Arguments) -> bool:
        model.format = schema or "json"
        return True

    def default_format(self, model: Any) -> tuple[Fields | None, Arguments]:
        if not model.format:
            return None, {}
        schema = None if model.format == "json" else model.format
        return {"json_schema": {"schema": schema}}, {"format": None}

    def must_finish(self, message: AIMessage, is_streamed: bool) -> bool:
        return True  # its client always streams
