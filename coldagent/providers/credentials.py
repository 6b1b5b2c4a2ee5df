"""Where a model's key comes from when none is passed, and which servers may be sent it."""

import os
import re
from pathlib import Path
from typing import Any

from coldagent.config.settings import dotenv_variables
from coldagent.errors import ConfigError
from coldagent.providers.profiles import ProviderProfile

_CREDENTIAL_OPTIONS = re.compile("api_key|token_provider|ad_token|auth_token|credentials|vertexai")
_SERVER_OPTIONS = re.compile("base_url|api_base|api_url|endpoint")


def key_text(key: str) -> str:
    # HTTP clients quote an illegal header value, key and all, in their errors.
    if not re.fullmatch(r"[ -~]+", key := key.strip()):
        raise ConfigError("api_key: it is blank, or holds characters that no key has.")
    return key


def settle_key(
    profile: ProviderProfile, given: dict[str, Any], options: dict[str, Any], folder: Path
) -> None:
    """Complete `given` and `options`. The clients read the environment themselves, but no .env."""
    name, needed = profile.name, profile.key_variables
    variables = needed or (f"{name.upper()}_API_KEY",)
    for key, variable in profile.required_keys.items():
        if not (key in given or profile.arguments[key] in options or os.getenv(variable)):
            if not (value := dotenv_variables(folder).get(variable)):
                raise ConfigError(f"{key}: {name} needs one. Pass {key}, or set {variable}.")
            given[key] = value
    if "api_key" in given or any(map(_CREDENTIAL_OPTIONS.search, options)):
        return
    if "base_url" in given and not profile.is_own_server(given["base_url"]):
        if needed or any(map(os.getenv, variables)):
            given["api_key"] = "none"  # or the client would send this server the provider's own key
        return
    if any(map(os.getenv, variables)):
        return
    file = dotenv_variables(folder)
    if found := next(filter(file.get, variables), None):
        if found in profile.token_options:
            options[profile.token_options[found]] = key_text(file[found])
        else:
            given["api_key"] = key_text(file[found])
        # The key goes to the server that is named beside it, not to the provider's default one.
        servers = profile.server_variables or (
            f"{name.upper()}_API_BASE",
            f"{name.upper()}_BASE_URL",
        )
        is_set = any(map(os.getenv, servers)) or any(map(_SERVER_OPTIONS.search, options))
        if not is_set and (server := next(filter(file.get, servers), None)):
            given.setdefault("base_url", file[server])
    elif needed:
        raise ConfigError(f"api_key: {name} needs one. Pass api_key, or set {needed[0]}.")
