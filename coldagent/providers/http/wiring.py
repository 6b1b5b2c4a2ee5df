"""What profiles use to give a client our transport, through its own arguments or on a copy.

An HTTP client or transport that the app supplied is left as it is. Telling those from stock ones
takes a look at private attributes; if one moves, the model is used as it came.
"""

import importlib
from collections.abc import Mapping
from functools import reduce
from typing import Any

from coldagent.providers.http.connections import transport


def rebuilt(model: Any, update: dict[str, Any]) -> Any:
    """A copy with these arguments, validated again so that it makes new clients."""
    return model.model_validate(model.model_copy(update=update)) if update else model


def sdk_client(sdk: str, name: str, server: object, connect: float | None, **pool: Any) -> Any:
    module = importlib.import_module(sdk)
    kind = module.DefaultAsyncHttpxClient if "async" in name else module.DefaultHttpxClient
    plain = kind.__base__  # from httpx or httpx2, by the SDK's version
    library = plain.__module__.partition(".")[0]
    return plain(transport=transport(library, server, connect, pool), follow_redirects=True)


def transport_arguments(
    library: str, server: object, connect: float | None, theirs: Mapping[str, Any]
) -> dict[str, Any]:
    if theirs.get("transport") or theirs.get("mounts"):
        return {}
    # Given the proxy as well, the client would go around the transport.
    return {"transport": transport(library, server, connect, theirs), "proxy": None}


def is_stock(sdk: object) -> bool:
    """Whether LangChain or the SDK made this SDK client's HTTP client."""
    return type(peek(sdk, "_client")).__name__.endswith("HttpxClientWrapper")


def peek(value: object, path: str) -> Any:
    return reduce(lambda holder, name: getattr(holder, name, None), path.split("."), value)
