"""The profiles of OpenAI, with the servers that copy its API, and of Azure OpenAI."""

import logging
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from coldagent.messages.content import calls_of
from coldagent.private_names import uses_responses_api
from coldagent.providers.http.wiring import is_stock, sdk_client
from coldagent.providers.profiles.base import (
    AUDIO_MODELS,
    PENALTIES,
    PICTURES,
    STANDARD,
    Arguments,
    Fields,
    ProviderProfile,
    marked,
    refuse,
    same,
)

_OWN_MODEL = re.compile(r"(ft:|openai/)?(gpt-\d|o\d|chatgpt|codex)")
_REASONING_MODEL = re.compile(r"(o\d|gpt-([5-9]|\d\d+(?!-turbo)))")
_GPT_VERSION = re.compile(r"(?:ft:)?gpt-(?!35)(\d+)(?:\.(\d+))?")
_FIRST_WITH_BREAKPOINTS = 5, 6
_BREAKPOINTS_WRITTEN = 3
_NOT_IN_RESPONSES_API = "stop", "seed", "presence_penalty", "frequency_penalty"
logger = logging.getLogger("coldagent")


class OpenAI(ProviderProfile):
    """This profile is for OpenAI's Chat Completions and Responses APIs, on any server."""

    name = "openai"
    module, class_name = "coldagent.providers.openai.chat", "ChatOpenAI"
    base_class = "BaseChatOpenAI"
    arguments = STANDARD | PENALTIES | same("seed")
    key_variables: tuple[str, ...] = ("OPENAI_API_KEY",)
    takes_formats = True
    media_types = f"{PICTURES}|application/pdf"
    audio_models = AUDIO_MODELS
    needs_file_names = True

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        # With a base_url LangChain asks for no usage, and takes a broken stream for a whole reply.
        return {"stream_usage": True, "require_finish_signal": True}

    def client_arguments(self, given: Fields, connect: float | None) -> Arguments:
        if given.keys() & {"openai_proxy", "http_socket_options"} or os.getenv("OPENAI_PROXY"):
            return {}  # the class refuses or ignores these beside a client; `rewired` applies them
        return _http_clients(given, connect)

    def rewired(self, model: Any, connect: float | None) -> Any:
        update: Arguments = {}
        for name, root, completions in (
            ("http_client", "root_client", "client"),
            ("http_async_client", "root_async_client", "async_client"),
        ):
            sdk = getattr(model, root)
            proxy = self._proxy(model) if getattr(model, name) else None
            if not sdk or not (proxy or is_stock(sdk)):
                continue
            if getattr(model, completions) is sdk.chat.completions:  # and not the app's stand-in
                pool = {"proxy": proxy, "socket_options": model.http_socket_options}
                client = sdk_client("openai", name, sdk.base_url, connect, **pool)
                sdk = sdk.with_options(http_client=client)
                update |= {name: client, root: sdk, completions: sdk.chat.completions}
        return model.model_copy(update={**update, "openai_proxy": None}) if update else model

    def finish(self, model: Any, given: Fields) -> None:
        if uses_responses_api(model, {}):
            _refuse_for_responses_api(model)
        elif model.max_tokens and self._needs_max_tokens(model):
            model.extra_body = {"max_tokens": model.max_tokens, **(model.extra_body or {})}
            model.max_tokens = None
        if "temperature" in given and model.temperature is None:
            _log_dropped_temperature(model.model_name)

    def can_express(self, schema: Fields) -> bool:
        return schema.get("type") == "object"

    def combines_format_with_tools(self, model: Any) -> bool:
        host = getattr(getattr(model.root_client, "base_url", None), "host", "api.openai.com")
        return host.endswith("api.openai.com") or bool(_OWN_MODEL.match(model.model_name))

    def format_arguments(
        self, model: Any, bound: Fields, response_format: Arguments, with_tools: bool
    ) -> Arguments:
        tools: Arguments = {"tools": [{}]} if with_tools else {}
        if uses_responses_api(model, {**tools, **bound}):
            return {"response_format": response_format}
        # As a plain argument it would go to the SDK's parser, which refuses ordinary tools.
        body = bound.get("extra_body", model.extra_body) or {}
        return {"extra_body": {**body, "response_format": response_format}}

    def set_default_format(self, model: Any, schema: Fields | None, arguments: Arguments) -> bool:
        if "extra_body" not in arguments:
            return super().set_default_format(model, schema, arguments)
        model.extra_body = arguments["extra_body"]
        return True

    def default_format(self, model: Any) -> tuple[Fields | None, Arguments]:
        body = dict(model.extra_body or {})
        return body.pop("response_format", None), {"extra_body": body}

    def arguments_for_tools(self, model: Any, bound: Fields) -> Arguments | None:
        if not uses_responses_api(model, bound):
            return None
        _refuse_for_responses_api(model, f", which {model.model_name} uses for tools,")
        given, without = self.default_format(model)
        return {"response_format": given, **without} if given else {}

    def needs_cache_marks(self, model: Any) -> bool:
        version = _GPT_VERSION.match(model.model_name)
        return bool(version and tuple(map(int, version.groups("0"))) >= _FIRST_WITH_BREAKPOINTS)

    def with_cache_marks(
        self, messages: list[BaseMessage], stable: int
    ) -> tuple[list[BaseMessage], Arguments]:
        # The Responses API has no breakpoint for a model's own text. The cache is read only at
        # breakpoints, so the one that the turn before wrote is marked again.
        inputs = [at for at in range(stable) if messages[at].type in ("system", "human")]
        mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}
        return marked(messages, inputs[-_BREAKPOINTS_WRITTEN:], mark), {}

    def must_finish(self, message: AIMessage, is_streamed: bool) -> bool:
        return is_streamed and bool(calls_of(message))  # the class checks the rest, if told to

    def _proxy(self, model: Any) -> Any:
        return model.openai_proxy

    def _needs_max_tokens(self, model: Any) -> bool:
        """LangChain sends max_completion_tokens, which some compatible servers ignore."""
        is_elsewhere = model.openai_api_base or os.getenv("OPENAI_BASE_URL")
        return bool(is_elsewhere) and not _REASONING_MODEL.match(model.model_name)


class AzureOpenAI(OpenAI):
    """This profile is for OpenAI's models in a deployment on Azure."""

    name, synonyms = "azure_openai", ("azure",)
    class_name = base_class = "AzureChatOpenAI"
    arguments = OpenAI.arguments | {"base_url": "azure_endpoint", "version": "api_version"}
    key_variables = "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"
    token_options: Mapping[str, str] = {"AZURE_OPENAI_AD_TOKEN": "azure_ad_token"}
    server_variables = ("AZURE_OPENAI_ENDPOINT",)
    required_keys: Mapping[str, str] = {
        "base_url": "AZURE_OPENAI_ENDPOINT",
        "version": "OPENAI_API_VERSION",
    }

    def is_own_server(self, url: str) -> bool:
        return True  # each customer has an address of their own

    def prepare(self, model_name: str, given: Arguments) -> Arguments:
        return {"azure_deployment": model_name, **super().prepare(model_name, given)}

    def client_arguments(self, given: Fields, connect: float | None) -> Arguments:
        return _http_clients(given, connect)

    def combines_format_with_tools(self, model: Any) -> bool:
        return True

    def needs_cache_marks(self, model: Any) -> bool:
        return False  # a deployment's name does not say which model it runs

    def _proxy(self, model: Any) -> Any:
        return None  # the class ignores openai_proxy

    def _needs_max_tokens(self, model: Any) -> bool:
        return False


def _http_clients(given: Fields, connect: float | None) -> Arguments:
    server = given.get("azure_endpoint") or given.get("base_url")
    return {
        name: sdk_client("openai", name, server, connect)
        for name in ("http_client", "http_async_client")
        if given.get(name) is None
    }


def _refuse_for_responses_api(model: Any, why: str = "") -> None:
    keys = {key for key in _NOT_IN_RESPONSES_API if getattr(model, key) not in (None, [])}
    refuse(f"OpenAI's Responses API{why}", keys)


@cache
def _log_dropped_temperature(model_name: str) -> None:
    logger.warning("%s takes no temperature, so it is not sent.", model_name)
