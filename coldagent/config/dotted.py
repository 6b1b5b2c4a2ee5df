"""Objects named by dotted path, such as `shop.tools.Orders`."""

import pkgutil
from typing import Any

from coldagent.errors import ConfigError


def load(value: Any, path: str) -> Any:
    """The object that `value` names if it is text; otherwise `value` itself."""
    if not isinstance(value, str):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigError(f"{path}: cannot import '{value}': {error}.") from error


def instance(value: Any, path: str) -> Any:
    """As `load`, but a class is instantiated."""
    if not isinstance(value := load(value, path), type):
        return value
    try:
        return value()
    except TypeError as error:
        raise ConfigError(
            f"{path}: {value.__name__} cannot be created without arguments. Pass an instance."
        ) from error


def function(value: Any, path: str) -> Any:
    """As `load`, for something that must be callable, if it is given at all."""
    if (value := load(value, path)) is not None and not callable(value):
        raise ConfigError(f"{path}: expected a function, not {type(value).__name__}.")
    return value
