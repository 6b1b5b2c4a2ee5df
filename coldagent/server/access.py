"""Who may call: whoever has the key or, without one, programs on this machine."""

from hmac import compare_digest
from ipaddress import ip_address

from starlette.requests import Request

from coldagent.server.failures import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_access(request: Request, api_key: str | None) -> None:
    headers = request.headers
    if api_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError("The API key is missing or wrong.", 401, code="invalid_api_key")
        return
    # A web page can reach loopback too: from its own origin, or by pointing its name there.
    host = headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name) or (request.client and not is_loopback(request.client.host)):
        raise ApiError("Without an API key, this server answers only on localhost.", 403)
    if (origin := headers.get("origin")) and origin.partition("://")[2] != host:
        raise ApiError("Without an API key, this server refuses other origins.", 403)
