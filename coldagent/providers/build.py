"""From validated keys to a LangChain chat model."""

import importlib
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from pydantic import ValidationError

from coldagent.config.keys import describe, fold, suggest
from coldagent.config.sections import ModelKeys
from coldagent.errors import ConfigError
from coldagent.providers import quirks
from coldagent.providers.catalog import DEFAULT_LOCAL_MODEL, PROVIDERS, SYNONYMS, refuse
from coldagent.providers.credentials import key_text, settle_key
from coldagent.providers.dialect import Dialect
from coldagent.providers.wiring import client_arguments, rewired
from coldagent.runtime import require

TIMEOUT_SECONDS = 600
CONNECT_SECONDS = 10
_NOT_ARGUMENTS = {"provider", "model_name", "options", "response_format"}
_NAMES = {fold(name): SYNONYMS.get(name, name) for name in [*PROVIDERS, *SYNONYMS]}


def build_model(keys: ModelKeys, path: str, folder: Path) -> BaseChatModel:
    name = _NAMES.get(fold(keys.provider))
    model_name = keys.model_name or (DEFAULT_LOCAL_MODEL if name == "local" else None)
    given = {
        key: value for key, value in keys if key not in _NOT_ARGUMENTS and value not in (None, [])
    }
    try:
        if keys.api_key is not None:
            given["api_key"] = key_text(keys.api_key.get_secret_value())
        if not model_name:
            raise ConfigError("model_name: name the model, such as 'gpt-5-nano'.")
        if name:
            model = _build_known(name, model_name, given, dict(keys.options), folder)
        else:
            model = _build_other(keys.provider, model_name, given, dict(keys.options), folder)
        if keys.response_format is not None:
            Dialect(model).set_default_format(keys.response_format)
    except ConfigError as error:
        raise ConfigError(f"{path}{'.' * bool(path)}{error}") from error.__cause__
    except ValidationError as invalid:
        raise ConfigError(describe(invalid, path or keys.provider)) from None
    return model


def _build_known(
    name: str, model_name: str, given: dict[str, Any], options: dict[str, Any], folder: Path
) -> BaseChatModel:
    provider = PROVIDERS[name]
    refuse(name, given.keys() - provider.arguments.keys())
    if "api_key" in provider.arguments:
        settle_key(name, given, options, folder)
    if "timeout" in provider.arguments:
        _settle_timeout(given, options)
    if provider.counts_first_attempt and "max_retries" in given:
        given["max_retries"] += 1
    arguments: dict[str, Any] = {
        "model": model_name,
        **quirks.prepare(name, model_name, given),
    }
    for key, value in given.items():
        *parents, last = provider.arguments[key].split(".")
        target = arguments
        for parent in parents:
            target = target.setdefault(parent, {})
        target[last] = value
    arguments = _merged(arguments, options)
    try:
        model_class = getattr(require(provider.module, provider.extra), provider.class_name)
    except ConfigError as error:
        raise ConfigError(f"provider: {error}") from error.__cause__
    arguments |= client_arguments(name, arguments, CONNECT_SECONDS)
    model: BaseChatModel = rewired(model_class(**arguments), CONNECT_SECONDS)
    if name in ("openai", "azure_openai"):
        quirks.finish_openai(model, name, given)
    return model


def _settle_timeout(given: dict[str, Any], options: dict[str, Any]) -> None:
    if options.keys() & {"timeout", "request_timeout", "default_request_timeout"}:
        return
    seconds = given.get("timeout", TIMEOUT_SECONDS)
    client = options.get("http_client") or options.get("http_async_client")
    theirs = getattr(client, "timeout", None)
    if theirs is None:
        given["timeout"] = seconds
    elif "timeout" in given or theirs == type(theirs)(5):  # httpx's default, so nobody's choice
        given["timeout"] = type(theirs)(seconds, connect=min(seconds, CONNECT_SECONDS))
    else:
        given["timeout"] = theirs


def _merged(ours: Any, theirs: Any) -> Any:
    if not isinstance(ours, dict):
        return theirs
    theirs = theirs or {}
    return {**ours, **{key: _merged(ours.get(key), theirs[key]) for key in theirs}}


def _build_other(
    provider: str, model_name: str, given: dict[str, Any], options: dict[str, Any], folder: Path
) -> BaseChatModel:
    unknown = f"provider: '{provider}' is not built in. {suggest(provider, PROVIDERS)}"
    try:
        chat_models = require("langchain.chat_models.base", "langchain")
    except ConfigError as error:
        raise ConfigError(f"{unknown} For LangChain's other providers: {error}") from None
    known = {fold(name): name for name in chat_models._BUILTIN_PROVIDERS}
    if fold(provider) not in known:
        raise ConfigError(unknown)
    name = known[fold(provider)]
    module, class_name, *_ = chat_models._BUILTIN_PROVIDERS[name]
    try:
        fields = getattr(importlib.import_module(module), class_name).model_fields
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ConfigError(f"provider: {provider} needs a package: pip install {package}") from error
    accepted = {each for key, field in fields.items() for each in (key, field.alias)}
    refuse(provider, given.keys() - accepted)
    if "api_key" in accepted and "base_url" not in given:
        settle_key(name, given, options, folder)
    if "timeout" in accepted:
        _settle_timeout(given, options)
    try:
        model: BaseChatModel = chat_models.init_chat_model(
            model_name, model_provider=name, **{**given, **options}
        )
    except ImportError as error:
        raise ConfigError(f"provider: {error}") from error
    return rewired(model, CONNECT_SECONDS)
