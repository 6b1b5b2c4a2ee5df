"""From validated keys to a LangChain chat model."""

import logging
import os
import re
import warnings
from functools import cache
from math import ceil
from typing import Any

from langchain_core.language_models import BaseChatModel
from pydantic import ValidationError

from coldagent.config.keys import describe, fold, suggest
from coldagent.config.sections import ModelKeys
from coldagent.errors import ConfigError
from coldagent.providers.catalog import DEFAULT_LOCAL_MODEL, PROVIDERS, SYNONYMS, Provider
from coldagent.providers.dialect import Dialect
from coldagent.runtime import require

_NOT_ARGUMENTS = {"provider", "model_name", "options", "response_format"}
_NOT_IN_RESPONSES_API = {"stop", "seed", "presence_penalty", "frequency_penalty"}
_OPENAI_REASONING_MODEL = re.compile(r"(o\d|gpt-([5-9]|\d\d+(?!-turbo)))")
_CREDENTIAL_OPTIONS = re.compile("api_key|token_provider|ad_token|auth_token|credentials|vertexai")
_NAMES = {fold(name): SYNONYMS.get(name, name) for name in [*PROVIDERS, *SYNONYMS]}
logger = logging.getLogger("coldagent")


def build_model(keys: ModelKeys, path: str) -> BaseChatModel:
    name = _NAMES.get(fold(keys.provider))
    model_name = keys.model_name or (DEFAULT_LOCAL_MODEL if name == "local" else None)
    given = {
        key: value for key, value in keys if key not in _NOT_ARGUMENTS and value not in (None, [])
    }
    try:
        if keys.api_key is not None:
            given["api_key"] = _key_text(keys.api_key.get_secret_value())
        if not model_name:
            raise ConfigError("model_name: name the model, such as 'gpt-5-nano'.")
        if name:
            model = _build_known(name, model_name, given, keys.options)
        else:
            model = _build_other(keys.provider, model_name, given, keys.options)
        if keys.response_format is not None:
            Dialect(model).set_default_format(keys.response_format)
    except ConfigError as error:
        raise ConfigError(f"{path}{'.' * bool(path)}{error}") from error.__cause__
    except ValidationError as invalid:
        raise ConfigError(describe(invalid, path or keys.provider)) from None
    return model


def _key_text(key: str) -> str:
    # HTTP clients quote an illegal header value, key and all, in their errors.
    if not re.fullmatch(r"[ -~]+", key := key.strip()):
        raise ConfigError("api_key: it is blank, or holds characters that no key has.")
    return key


def _build_known(
    name: str, model_name: str, given: dict[str, Any], options: dict[str, Any]
) -> BaseChatModel:
    provider = PROVIDERS[name]
    _refuse(name, given.keys() - provider.arguments.keys())
    _settle_key(name, provider, given, options)
    if provider.counts_first_attempt and "max_retries" in given:
        given["max_retries"] += 1
    arguments: dict[str, Any] = {"model": model_name, **_adjusted(name, model_name, given, options)}
    for key, value in given.items():
        *parents, last = provider.arguments[key].split(".")
        target = arguments
        for parent in parents:
            target = target.setdefault(parent, {})
        target[last] = value
    for key, value in options.items():
        ours = arguments.get(key)
        arguments[key] = {**ours, **value} if isinstance(ours, dict) else value
    try:
        model_class = getattr(require(provider.module, provider.extra), provider.class_name)
    except ConfigError as error:
        raise ConfigError(f"provider: {error}") from error.__cause__
    model: BaseChatModel = model_class(**arguments)
    if name in ("openai", "azure_openai"):
        _finish_openai(model, name, given)
    elif name == "gemini":
        _prefer_httpx(model)
    return model


def _settle_key(
    name: str, provider: Provider, given: dict[str, Any], options: dict[str, Any]
) -> None:
    if "api_key" in given or not provider.key_variables:
        return
    if any(_CREDENTIAL_OPTIONS.search(option) for option in options):
        return
    if "base_url" in given and name != "azure_openai":
        given["api_key"] = "none"  # or LangChain would send this server the provider's own key
    elif not any(os.environ.get(variable) for variable in provider.key_variables):
        raise ConfigError(
            f"api_key: {name} needs one. Pass api_key, or set {provider.key_variables[0]}."
        )


def _adjusted(
    name: str, model_name: str, given: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Put `given` in the form that the provider's class needs, and return further arguments."""
    if name == "ollama":
        if "api_key" in given:
            given["api_key"] = f"Bearer {given['api_key']}"
        if given.get("reasoning_effort") == "none":
            given["reasoning_effort"] = False
    elif name == "mistral" and "timeout" in given:
        given["timeout"] = ceil(given["timeout"])
    elif name == "azure_openai":
        needs = ("base_url", "AZURE_OPENAI_ENDPOINT"), ("version", "OPENAI_API_VERSION")
        for key, variable in needs:
            if not (
                key in given or PROVIDERS[name].arguments[key] in options or os.getenv(variable)
            ):
                raise ConfigError(f"{key}: Azure needs one. Pass {key}, or set {variable}.")
        return {"azure_deployment": model_name, **_WHOLE_STREAMS}
    return _WHOLE_STREAMS if name == "openai" else {}


# With a base_url LangChain asks for no usage, and takes a stream that broke off for a whole reply.
_WHOLE_STREAMS = {"stream_usage": True, "require_finish_signal": True}


def _finish_openai(model: Any, name: str, given: dict[str, Any]) -> None:
    if Dialect(model).uses_responses_api():
        _refuse("OpenAI's Responses API", given.keys() & _NOT_IN_RESPONSES_API)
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


def _prefer_httpx(gemini: Any) -> None:
    """Left alone, its client warns and leaves a connection open on every event loop."""
    client = gemini.client._api_client
    client._http_options.httpx_async_client = client._async_httpx_client
    if client._async_httpx_client:
        client._async_httpx_client._per_loop = False  # `isolate_connections` does this, and closes


@cache
def _log_dropped_temperature(model_name: str) -> None:
    logger.warning("%s takes no temperature, so it is not sent.", model_name)


def _build_other(
    provider: str, model_name: str, given: dict[str, Any], options: dict[str, Any]
) -> BaseChatModel:
    unknown = f"provider: '{provider}' is not built in. {suggest(provider, PROVIDERS)}"
    try:
        chat_models = require("langchain.chat_models.base", "langchain")
    except ConfigError as error:
        raise ConfigError(f"{unknown} For LangChain's other providers: {error}") from None
    known = {fold(name): name for name in chat_models._BUILTIN_PROVIDERS}
    if fold(provider) not in known:
        raise ConfigError(unknown)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*model_kwargs")  # refused just below instead
            model: BaseChatModel = chat_models.init_chat_model(
                model_name, model_provider=known[fold(provider)], **{**given, **options}
            )
    except ImportError as error:
        raise ConfigError(f"provider: {error}") from error
    fields = type(model).model_fields
    accepted = {name for key, field in fields.items() for name in (key, field.alias)}
    _refuse(provider, given.keys() - accepted)
    return model


def _refuse(provider: str, keys: set[str]) -> None:
    if keys:
        raise ConfigError(f"{min(keys)}: {provider} cannot take this key. Leave it out.")
