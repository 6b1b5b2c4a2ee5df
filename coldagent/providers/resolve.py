"""Gives the LangChain chat model for a model object, its keys, or its name in the settings."""

from collections.abc import Mapping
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
    if next(chat_models_in(given), None):
        if extra_keys:
            raise ConfigError(f"{next(iter(extra_keys))}: set this on the LangChain model itself.")
        model = rewired(cast("Runnable[Any, AIMessage]", given))
    elif isinstance(given, str) or (given is None and not extra_keys):
        overrides = {fold(key): value for key, value in extra_keys.items()}
        keys, path = _from_settings(given, context, path)
        model = build_model(ModelKeys.parse({**keys, **overrides}, path=path), path, context.folder)
    elif given is None or isinstance(given, Mapping):
        model = build_model(
            ModelKeys.parse(given or {}, extra_keys, path=path), path, context.folder
        )
    else:
        raise ConfigError(
            f"{path or 'ChatModel'}: expected a dict of keys, a name from the settings or a "
            f"LangChain chat model, not {type(given).__name__}."
        )
    return model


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
