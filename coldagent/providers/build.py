"""Builds a LangChain chat model from validated keys."""

import importlib
from typing import Any

from langchain_core.language_models import BaseChatModel
from pydantic import ValidationError

from coldagent.config.context import Context
from coldagent.config.keys import describe, fold, suggest
from coldagent.config.sections import ModelKeys
from coldagent.errors import ConfigError
from coldagent.providers.credentials import key_text, settle_key
from coldagent.providers.dialect import Dialect, rewired
from coldagent.providers.profiles import PROFILES, ProviderProfile, profile_named
from coldagent.providers.profiles.base import refuse
from coldagent.providers.unused_model import UnusedModel
from coldagent.runtime import require

TIMEOUT_SECONDS = 600
CONNECT_SECONDS = 10
_NOT_ARGUMENTS = {"provider", "model_name", "options", "response_format", "fallbacks"}
_NOT_ARGUMENTS |= {"log_requests", "log_responses"}


def build_model(keys: ModelKeys, path: str, context: Context) -> BaseChatModel:
    profile = profile_named(keys.provider)
    model_name = keys.model_name or (profile.default_model if profile else None)
    given = {
        key: value for key, value in keys if key not in _NOT_ARGUMENTS and value not in (None, [])
    }
    try:
        if keys.api_key is not None:
            given["api_key"] = key_text(keys.api_key.get_secret_value())
        if not model_name:
            raise ConfigError("model_name: name the model, such as 'gpt-5-nano'.")
        if profile:
            model = _build_known(profile, model_name, given, dict(keys.options), context)
        else:
            model = _build_other(keys.provider, model_name, given, dict(keys.options), context)
        if keys.response_format is not None and not context.offline:
            Dialect(model).set_default_format(keys.response_format)
    except ConfigError as error:
        prefix = f"{path}." if path else ""
        raise ConfigError(f"{prefix}{error}") from error.__cause__
    except ValidationError as invalid:
        raise ConfigError(describe(invalid, path or keys.provider)) from None
    return model


def _build_known(
    profile: ProviderProfile,
    model_name: str,
    given: dict[str, Any],
    options: dict[str, Any],
    context: Context,
) -> BaseChatModel:
    refuse(profile.name, given.keys() - profile.arguments.keys())
    if context.offline:
        return UnusedModel()
    if "api_key" in profile.arguments:
        settle_key(profile, given, options, context.folder)
    if "timeout" in profile.arguments:
        _settle_timeout(given, options)
    arguments: dict[str, Any] = {"model": model_name, **profile.prepare(model_name, given)}
    for key, value in given.items():
        *parents, last = profile.arguments[key].split(".")
        target = arguments
        for parent in parents:
            target = target.setdefault(parent, {})
        target[last] = value
    arguments = _merged(arguments, options)
    try:
        model_class = getattr(require(profile.module, profile.extra), profile.class_name)
    except ConfigError as error:
        raise ConfigError(f"provider: {error}") from error.__cause__
    arguments |= profile.client_arguments(arguments, CONNECT_SECONDS)
    model: BaseChatModel = rewired(model_class(**arguments), CONNECT_SECONDS)
    profile.finish(model, given)
    return model


def _settle_timeout(given: dict[str, Any], options: dict[str, Any]) -> None:
    if options.keys() & {"timeout", "request_timeout", "default_request_timeout"}:
        return
    seconds = given.get("timeout", TIMEOUT_SECONDS)
    client = options.get("http_client") or options.get("http_async_client")
    theirs = getattr(client, "timeout", None)
    if theirs is None:
        given["timeout"] = seconds
    elif "timeout" in given or theirs == type(theirs)(5):  # 5 is httpx's default
        given["timeout"] = type(theirs)(seconds, connect=min(seconds, CONNECT_SECONDS))
    else:
        given["timeout"] = theirs


def _merged(ours: Any, theirs: Any) -> Any:
    if not isinstance(ours, dict):
        return theirs
    theirs = theirs or {}
    return {**ours, **{key: _merged(ours.get(key), theirs[key]) for key in theirs}}


def _build_other(
    provider: str, model_name: str, given: dict[str, Any], options: dict[str, Any], context: Context
) -> BaseChatModel:
    names = [profile.name for profile in PROFILES]
    unknown = f"provider: '{provider}' is not built in. {suggest(provider, names)}"
    try:
        chat_models = require("langchain.chat_models.base", "langchain")
    except ConfigError as error:
        raise ConfigError(f"{unknown} For LangChain's other providers: {error}") from None
    # Only this private table tells a provider's class, and so its keys, before one is built.
    if not (classes := getattr(chat_models, "_BUILTIN_PROVIDERS", None)):
        raise ConfigError(
            f"{unknown} This version of langchain does not list its providers, so build the model "
            "with its init_chat_model and pass that."
        )
    known = {fold(name): name for name in classes}
    if fold(provider) not in known:
        raise ConfigError(unknown)
    name = known[fold(provider)]
    module, class_name, *_ = classes[name]
    try:
        fields = getattr(importlib.import_module(module), class_name).model_fields
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ConfigError(f"provider: {provider} needs a package: pip install {package}") from error
    accepted = {each for key, field in fields.items() for each in (key, field.alias)}
    refuse(provider, given.keys() - accepted)
    if context.offline:
        return UnusedModel()
    if "api_key" in accepted and "base_url" not in given:
        profile = ProviderProfile()
        profile.name = name
        settle_key(profile, given, options, context.folder)
    if "timeout" in accepted:
        _settle_timeout(given, options)
    try:
        model: BaseChatModel = chat_models.init_chat_model(
            model_name, model_provider=name, **{**given, **options}
        )
    except ImportError as error:
        raise ConfigError(f"provider: {error}") from error
    return rewired(model, CONNECT_SECONDS)
