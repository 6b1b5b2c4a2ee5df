"""Showing a URL in an error or a log without its credentials."""


def without_secrets(url: str) -> str:
    """The scheme, host and path. Cut by hand, as a password may hold `/`, `?` or `#` unescaped."""
    scheme, _, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    if "?" in login:  # the "@" may belong to a password in the query
        return f"{scheme}://..."
    return f"{scheme}://{place.partition('?')[0].partition('#')[0]}"
