"""The MCP server of the benchmark's MCP row."""

from fastmcp import FastMCP

server = FastMCP("adding")


@server.tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


server.run(show_banner=False, log_level="CRITICAL")
