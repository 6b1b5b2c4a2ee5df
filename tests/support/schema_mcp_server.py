"""A real MCP server with a tool for each schema in a JSON file."""

import json
import sys
from pathlib import Path

from fastmcp import FastMCP
from fastmcp.tools import Tool, ToolResult


class Echo(Tool):
    async def run(self, arguments):
        return ToolResult(json.dumps(arguments))


if __name__ == "__main__":
    server = FastMCP("schemas", dereference_schemas=False)
    for name, schema in json.loads(Path(sys.argv[1]).read_text()).items():
        server.add_tool(Echo(name=name, parameters={"type": "object", **schema}))
    server.run(show_banner=False, log_level="CRITICAL")
