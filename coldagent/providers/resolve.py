"""Gives the LangChain chat model for a model object, its keys, or its name in the settings."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from coldagent.config.context import Context
from coldagent.config.keys import fold, suggest
from coldagent.config.sections import ModelKeys
from coldagent.errors import ConfigError
from coldagent.providers.build import build_model
from coldagent.providers.dialect import chat_models_in, rewired


def resolve_model(
    given: object, extra_keys: Mapping[str, Any], context: Context, path: str = ""
) -> Runnable[Any, AIMessage]:
    models = list(_models(given, extra_keys, context, path, names=()))
    if len(models) == 1:
        return models[0]
    from coldagent.providers.fallbacks import with_fallbacks

    return with_fallbacks(models)


def _models(
    given: object,
    extra_keys: Mapping[str, Any],
    context: Context,
    path: str,
    names: tuple[str, ...],
    response_format: object = None,
) -> Iterator[Runnable[Any, AIMessage]]:
    """The model, then its fallbacks. `names` are the named models that led to it."""
    if isinstance(given, str):
        if fold(given) in map(fold, names):
            raise ConfigError(f"{path}: these models form a cycle: {' -> '.join((*names, given))}.")
        names = (*names, given)
    if next(chat_models_in(given), None):
        if extra_keys:
            raise ConfigError(f"{next(iter(extra_keys))}: set this on the LangChain model itself.")
        yield rewired(cast("Runnable[Any, AIMessage]", given))
        return
    if isinstance(given, str) or (given is None and not extra_keys):
        overrides = {fold(key): value for key, value in extra_keys.items()}
        named, path = _from_settings(given, context, path)
        keys = ModelKeys.parse({**named, **overrides}, path=path)
    elif given is None or isinstance(given, Mapping):
        keys = ModelKeys.parse(given or {}, extra_keys, path=path)
    else:
        raise ConfigError(
            f"{path or 'ChatModel'}: expected a dict of keys, a name from the settings or a "
            f"LangChain chat model, not {type(given).__name__}."
        )
    if keys.response_format is None:  # the app expects one format, whichever model answers
        keys.response_format = response_format
    yield build_model(keys, path, context)
    for index, fallback in enumerate(keys.fallbacks):
        place = f"{path}.fallbacks.{index}".lstrip(".")
        if fallback is None:
            raise ConfigError(f"{place}: it is blank. Fill it in, or remove it.")
        if not next(chat_models_in(fallback), None):
            fallback = getattr(fallback, "runnable", fallback)  # a ChatModel holds its model
        yield from _models(fallback, {}, context, place, names, keys.response_format)


def _from_settings(name: str | None, context: Context, path: str) -> tuple[dict[str, Any], str]:
    settings = context.settings
    if name is None:
        if not settings.model:
            raise ConfigError(
                "No chat model is set. Pass chat_model, or set COLDAGENT_MODEL__PROVIDER and "
                "COLDAGENT_MODEL__MODEL_NAME (provider 'local' needs no key or name)."
            )
        return settings.model, "settings.model"
    if fold(name) not in settings.models:
        raise ConfigError(
            f"{path or 'ChatModel'}: the settings have no model named '{name[:40]}'. "
            f"{suggest(name, settings.models)} To name a provider's model, pass "
            "{'provider': ..., 'model_name': ...}."
        )
    return settings.models[fold(name)], f"models.{name}"
