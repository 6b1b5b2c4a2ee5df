"""A real MCP server: on stdio, or on HTTP when it is given a port."""

import asyncio
import os
import sys

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.server.dependencies import get_http_headers

server = FastMCP("test")
calls = []


@server.tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool
def count() -> int:
    """How often this has been called."""
    calls.append(1)
    return len(calls)


@server.tool
def describe(config: str = "") -> str:
    """This process, and what it was given."""
    return f"{os.getpid()} {os.getenv('GREETING')} {get_http_headers().get('x-team')} {config}"


@server.tool
def refuse() -> str:
    """Answer with isError."""
    raise ToolError("Out of stock")


@server.tool
def die() -> str:
    """Exit without answering."""
    os._exit(1)


@server.tool
async def hang() -> str:
    """Take far too long."""
    await asyncio.sleep(60)
    return "late"


if __name__ == "__main__":
    where = (
        {"transport": "http", "host": "127.0.0.1", "port": int(sys.argv[1])} if sys.argv[1:] else {}
    )
    server.run(show_banner=False, log_level="CRITICAL", **where)
