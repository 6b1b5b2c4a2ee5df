"""Giving each provider's client our transport, through its own arguments or on a copy.

An HTTP client or transport that the app supplied is left as it is. Telling those from stock ones
takes a look at private attributes; if one moves, the model is used as it came.
"""

import importlib
import os
from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from pydantic import BaseModel

from coldagent.providers.connections import ssl_context, transport
from coldagent.providers.dialect import WRAPPED, family_of

T = TypeVar("T")
Fields = Mapping[str, Any]
_CLIENT_SETTINGS = "base_url", "headers", "params", "auth", "timeout", "event_hooks"


def client_arguments(provider: str | None, given: Fields, connect: float | None) -> dict[str, Any]:
    """Arguments for the classes whose stock clients are slow to make, or cannot be replaced."""
    if provider == "azure_openai" or (provider == "openai" and not _sets_up_the_pool(given)):
        server = given.get("azure_endpoint") or given.get("base_url")
        return {
            name: _sdk_client("openai", name, server, connect)
            for name in ("http_client", "http_async_client")
            if given.get(name) is None
        }
    if provider == "ollama":
        from coldagent.providers.transports import Untruncated

        sides = {
            name: {**(given.get("client_kwargs") or {}), **(given.get(name) or {})}
            for name in ("sync_client_kwargs", "async_client_kwargs")
        }
        return {
            name: {**(given.get(name) or {}), **ours, "transport": Untruncated(ours["transport"])}
            for name, side in sides.items()
            if (ours := _transport_arguments("httpx", given.get("base_url"), connect, side))
        }
    if provider == "gemini" and not _google_presents_a_certificate():
        theirs = given.get("client_args") or {}
        chosen = os.getenv("GOOGLE_GENAI_HTTP_CLIENT", "").strip().lower()
        library = "httpx" if chosen == "httpx" else "httpx2"
        if ours := _transport_arguments(library, given.get("base_url"), connect, theirs):
            # Ours come first, as they pick the library. Without contexts it would make two.
            contexts = dict.fromkeys(("verify", "ssl"), ssl_context(library))
            return {"client_args": {**ours, **contexts, **theirs, **ours}}
    return {}


def rewired(model: T, connect: float | None = None) -> T:
    """`model` if it needs nothing, or else a shallow copy that uses our transport."""
    if isinstance(model, BaseChatModel):
        return _rewired_model(model, connect)  # type: ignore[no-any-return]
    if not isinstance(model, BaseModel):
        return model
    fields = vars(model)
    update = {name: rewired(fields[name], connect) for name in WRAPPED if name in fields}
    if "fallbacks" in fields:
        update["fallbacks"] = [rewired(each, connect) for each in fields["fallbacks"]]
    return model.model_copy(update=update) if update else model


def _rewired_model(model: Any, connect: float | None) -> Any:
    family = family_of(model)
    if family == "openai":
        return _openai(model, connect)
    if family == "anthropic":
        return _anthropic(model, connect)
    if family == "mistral":
        return _mistral(model, connect)
    if family == "gemini" and _peek(model, "_client_cleanup._client") is not model.client:
        return model
    if update := client_arguments(family, vars(model), connect):
        if family == "ollama":
            update["validate_model_on_init"] = False  # it has asked the server already
        return model.model_validate(model.model_copy(update=update))  # which makes new clients
    return model


def _openai(model: Any, connect: float | None) -> Any:
    update: dict[str, Any] = {}
    for name, root, completions in (
        ("http_client", "root_client", "client"),
        ("http_async_client", "root_async_client", "async_client"),
    ):
        sdk = getattr(model, root)
        # LangChain refuses a client beside openai_proxy, except for Azure, which has no proxy.
        proxied = getattr(model, name) and not hasattr(model, "azure_endpoint")
        proxy = model.openai_proxy if proxied else None
        if not sdk or not (proxy or _is_stock(sdk)):
            continue
        if getattr(model, completions) is sdk.chat.completions:  # and not the app's stand-in
            pool = {"proxy": proxy, "socket_options": model.http_socket_options}
            client = _sdk_client("openai", name, sdk.base_url, connect, **pool)
            sdk = sdk.with_options(http_client=client)
            update |= {name: client, root: sdk, completions: sdk.chat.completions}
    return model.model_copy(update={**update, "openai_proxy": None}) if update else model


def _anthropic(model: Any, connect: float | None) -> Any:
    copy = model.model_copy()
    for name, sdk in ("http_client", "client"), ("http_async_client", "async_client"):
        cached = vars(model).get(f"_{sdk}")  # once the model has been called
        if not (getattr(model, name) or getattr(model, sdk)) and (not cached or _is_stock(cached)):
            server, proxy = model.anthropic_api_url, model.anthropic_proxy or None
            setattr(copy, name, _sdk_client("anthropic", name, server, connect, proxy=proxy))
            copy.anthropic_proxy = None  # the class refuses it beside a client
            vars(copy).pop(f"_{sdk}", None)
    return copy


def _mistral(model: Any, connect: float | None) -> Any:
    from coldagent.providers.transports import Retrying

    stock = _peek(importlib.import_module("langchain_mistralai"), "chat_models.global_ssl_context")
    update = {}
    for name in "client", "async_client":
        client = getattr(model, name)
        if stock and _peek(client, "_transport._pool._ssl_context") is stock:
            update[name] = type(client)(
                **{key: getattr(client, key) for key in _CLIENT_SETTINGS},
                transport=Retrying(
                    transport("httpx", client.base_url, connect, {}), model.max_retries
                ),
            )
    return model.model_copy(update=update) if update else model


def _sdk_client(sdk: str, name: str, server: object, connect: float | None, **pool: Any) -> Any:
    module = importlib.import_module(sdk)
    kind = module.DefaultAsyncHttpxClient if "async" in name else module.DefaultHttpxClient
    plain = kind.__base__  # from httpx or httpx2, by the SDK's version
    library = plain.__module__.partition(".")[0]
    return plain(transport=transport(library, server, connect, pool), follow_redirects=True)


def _transport_arguments(
    library: str, server: object, connect: float | None, theirs: Fields
) -> dict[str, Any]:
    if theirs.get("transport") or theirs.get("mounts"):
        return {}
    # Given the proxy as well, the client would go around the transport.
    return {"transport": transport(library, server, connect, theirs), "proxy": None}


def _sets_up_the_pool(given: Fields) -> bool:
    """`ChatOpenAI` refuses or ignores these beside a client, so `rewired` applies them later."""
    return bool(given.keys() & {"openai_proxy", "http_socket_options"} or os.getenv("OPENAI_PROXY"))


def _google_presents_a_certificate() -> bool:
    """Its client loads that for mutual TLS only into a transport of its own making."""
    default = "true" if os.getenv("GOOGLE_API_CERTIFICATE_CONFIG") else ""
    return os.getenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", default).lower() == "true"


def _is_stock(sdk: object) -> bool:
    """Whether LangChain or the SDK made this SDK client's HTTP client."""
    return type(_peek(sdk, "_client")).__name__.endswith("HttpxClientWrapper")


def _peek(value: object, path: str) -> Any:
    return reduce(lambda holder, name: getattr(holder, name, None), path.split("."), value)
