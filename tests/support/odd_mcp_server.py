"""A real MCP server with awkward tools: `odd_mcp_server.py [port [http|legacy|sse]]`.

A file named `deny` in its folder makes it answer 401, and one named `expire` ends a session.
"""

import asyncio
import sys
import time
from pathlib import Path

import uvicorn
from fastmcp import Context, FastMCP
from fastmcp.tools import Tool, ToolResult
from mcp import types
from starlette.responses import Response

server = FastMCP("odd")
SCHEMAS = {
    "files.read": {"type": "object"},
    "files_read": {"type": "object", "properties": {"tags": {"type": "array"}, "any": True}},
    "3d/" + "x" * 80: {"type": "object", "oneOf": [{"properties": {"a": {"type": "string"}}}]},
}


class Named(Tool):
    async def run(self, arguments):
        return ToolResult(f"ran {self.name}")


for name, schema in SCHEMAS.items():
    server.add_tool(Named(name=name, parameters=schema))


@server.tool
def everything() -> ToolResult:
    blob = types.BlobResourceContents(uri="x://z", blob="WklQ", mime_type="application/zip")
    content = [
        types.TextContent(text="A chart."),
        types.ImageContent(data="UElDVFVSRSEh", mime_type="image/png"),
        types.AudioContent(data="U09VTkQh", mime_type="audio/wav"),
        types.ResourceLink(uri="file:///plan.png", name="plan", mime_type="image/png"),
        types.EmbeddedResource(resource=blob),
    ]
    return ToolResult(content, structured_content={"total": 1250})


@server.tool
async def wait_for(file: str) -> str:
    Path(f"{file}.waiting").touch()
    while not Path(file).exists():
        await asyncio.sleep(0.02)
    return "came"


@server.tool
async def freeze() -> None:
    time.sleep(600)


@server.tool
async def grow(context: Context) -> None:
    server.add_tool(Named(name="grown", parameters={"type": "object"}))
    await context.send_notification(types.ToolListChangedNotification())


def gated(app, kind):
    async def gate(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        if scope["type"] == "http" and Path("deny").exists():
            answer = Response(status_code=401)
        elif kind == "legacy" and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=400)
        elif scope.get("method") == "POST" and b"mcp-session-id" in headers:
            if Path("expire").exists():
                Path("expire").unlink()
                expired.add(headers[b"mcp-session-id"])
            if headers[b"mcp-session-id"] in expired:
                answer = Response(status_code=404)
        await answer(scope, receive, send)

    expired = set()
    return gate


if __name__ == "__main__":
    if sys.argv[1:]:
        port, kind = sys.argv[1:]
        app = server.http_app("/mcp", transport="sse" if kind == "sse" else "http")
        uvicorn.run(gated(app, kind), host="127.0.0.1", port=int(port), log_level="critical")
    else:
        server.run(show_banner=False, log_level="CRITICAL")
