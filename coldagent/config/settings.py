"""Named models and stores: the counterpart of ColdFusion's Administrator."""

from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from pydantic import Field, PositiveFloat, ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from coldagent.config.documents import read_document, read_text
from coldagent.config.keys import Keys, describe, fold
from coldagent.errors import ConfigError

DOTENV, SETTINGS_FILE = Path(".env"), Path("coldagent.toml")


class Settings(BaseSettings):
    """The default model, named models and stores, and the sizes of the process's caches.

    They come from arguments, then the environment, then `.env`, then `coldagent.toml`.
    """

    model_config = SettingsConfigDict(
        env_prefix="coldagent_", env_nested_delimiter="__", hide_input_in_errors=True
    )

    model: dict[str, Any] = Field(default={}, repr=False)
    """The keys of the model to use when none is given."""
    models: dict[str, dict[str, Any]] = Field(default={}, repr=False)
    stores: dict[str, Any] = Field(default={}, repr=False)
    turn_cache_mb: PositiveFloat | None = None
    """The size of the process's cache of conversations' latest turns. The default is 200."""
    index_cache_mb: PositiveFloat | None = None
    """The size of the process's cache of recall's indexes. The default is 1000."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as invalid:
            raise ConfigError(describe(invalid, "settings")) from None
        except SettingsError:
            raise ConfigError(
                "A COLDAGENT_ variable is missing its key. Write it like "
                "COLDAGENT_MODEL__MODEL_NAME or COLDAGENT_STORES__MYCACHE."
            ) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        sources = {"settings": init_settings(), "environment": env_settings()}
        if DOTENV.is_file():
            sources[str(DOTENV)] = _DotEnvSource(cls)()
        if SETTINGS_FILE.is_file():
            sources[str(SETTINGS_FILE)] = read_document(SETTINGS_FILE)
        return tuple(InitSettingsSource(cls, _folded(*source)) for source in sources.items())


def dotenv_variables(*folders: Path) -> dict[str, str]:
    """The variables of `.env` in the working folder and then in each of these. The last wins."""
    variables: dict[str, str] = {}
    for folder in Path(), *folders:
        if (file := folder / DOTENV).is_file():
            variables |= read_dotenv(file)
    return variables


def read_dotenv(file: Path) -> dict[str, str]:
    variables = dotenv_values(stream=StringIO(read_text(file)))
    return {name: value for name, value in variables.items() if value is not None}


class _DotEnvSource(EnvSettingsSource):
    """This source reads `.env` with our own file reader, to give the same clear errors."""

    def _load_env_vars(self) -> Mapping[str, str | None]:
        return {name.lower(): value for name, value in dotenv_variables().items()}


class _SettingsKeys(Keys):
    """These are the keys that each source of settings may have."""

    model: dict[str, Any] = Field(default={})
    models: dict[str, dict[str, Any]] = Field(default={})
    stores: dict[str, Any] = Field(default={})
    turn_cache_mb: PositiveFloat | None = None
    index_cache_mb: PositiveFloat | None = None


def _folded(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Give names one spelling, so that sources override one another whatever their case."""
    if not values:
        return {}
    keys = _SettingsKeys.parse(values, path=source)

    def names(section: Mapping[str, Any]) -> dict[str, Any]:
        folded = {fold(name): value for name, value in section.items()}
        if len(folded) < len(section):
            raise ConfigError(f"{source}: one of {', '.join(section)} is given twice. Keep one.")
        return folded

    models = {name: names(model) for name, model in names(keys.models).items()}
    sizes = keys.model_dump(include={"turn_cache_mb", "index_cache_mb"}, exclude_none=True)
    return {"model": names(keys.model), "models": models, "stores": names(keys.stores), **sizes}
