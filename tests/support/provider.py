"""A loopback model provider for the real LangChain clients. It refuses what providers refuse."""

import json
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.proxy import Serving
from tests.support.wire_formats import RefusedError, format_for


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    """(name, arguments) pairs."""
    reasoning: bool = False
    out_of_tokens: bool = False
    status: int = 200
    error: dict | None = None
    """The body that goes with a failing `status`. With status 200, a stream's only event."""
    delay: float = 0
    breaks_off: bool = False
    finish: str | None = None
    """The finish reason, in the provider's own words."""
    body: str | None = None
    """Sent as it is."""


@dataclass
class Received:
    path: str
    headers: dict
    body: dict
    port: int


class Provider(Serving, ThreadingHTTPServer):
    """Gives `replies` in order, then echoes the last user message or fills in a schema."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = deque()
        self.requests = []
        self.is_paused = False
        self.context_characters = None
        """Refuses a prompt whose messages, system prompt and tools are longer, as JSON."""
        self.expired_urls = set()
        """Refuses a prompt with one of these pictures. Gemini's client needs `picture_url`."""

    @property
    def body(self):
        return self.requests[-1].body

    def picture_url(self, name="cat"):
        return f"{self.url}/{name}.png"

    def script(self, *replies):
        self.replies += [Reply(each) if isinstance(each, str) else each for each in replies]

    def config(self, provider="openai", **keys):
        suffix = "/v1" if provider in ("openai", "mistral", "responses") else ""
        config = {"provider": provider, "base_url": self.url + suffix, "api_key": "test-key"}
        return config | _DEFAULTS[provider] | keys

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # a client that times out hangs up
            super().handle_error(request, client_address)


_DEFAULTS = {
    "openai": {"model_name": "gpt-4o-mini", "max_retries": 0},
    "responses": {
        "provider": "openai",
        "model_name": "gpt-5-nano",
        "max_retries": 0,
        "options": {"use_responses_api": True},
    },
    "azureOpenAI": {"model_name": "my-deployment", "version": "2024-10-21", "max_retries": 0},
    "anthropic": {"model_name": "claude-haiku-4-5", "max_retries": 0},
    "gemini": {"model_name": "gemini-3.1-pro-preview", "max_retries": 0},
    "mistral": {"model_name": "mistral-small-latest", "max_retries": 0},
    "ollama": {"model_name": "llama3.2"},
}
PROVIDERS = list(_DEFAULTS)


def _example(schema):
    if schema.get("type") == "object":
        return {name: _example(field) for name, field in schema["properties"].items()}
    return {"string": "text", "number": 1, "boolean": True, "array": []}.get(schema.get("type"))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        expired = self.server.url + self.path in self.server.expired_urls
        self._send(403 if expired else 200, "image/png", "a picture")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(Received(self.path, headers, body, self.client_address[1]))
        wire = format_for(self.path, body)
        wire.is_paused, self.server.is_paused = self.server.is_paused, False
        try:
            question = wire.check()
        except RefusedError as refusal:
            return self._fail(400, wire.error(str(refusal)))
        limit = self.server.context_characters
        cuts = self.path.endswith("/api/chat") and body.get("truncate", True)  # and says nothing
        if limit is not None and len(wire.prompt) > limit and not cuts:
            return self._fail(400, wire.too_long(len(wire.prompt), limit))
        for url in self.server.expired_urls:
            if json.dumps(url) in wire.prompt:
                return self._fail(400, wire.cannot_download(url))
        try:
            reply = self.server.replies.popleft()
        except IndexError:
            schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
            reply = Reply(
                json.dumps(_example(schema)) if schema else f"You said: {question[-200:]}"
            )
        self.server.is_paused = reply.finish == "pause_turn"
        time.sleep(reply.delay)
        if reply.status != 200:
            return self._fail(
                reply.status, reply.error or wire.error("scripted failure", reply.status)
            )
        if reply.body is not None:
            return self._send(
                200, wire.stream_type if wire.streams else "application/json", reply.body
            )
        if reply.error:
            return self._send(200, wire.stream_type, wire.sse(reply.error))
        if not wire.streams:
            return self._send(200, "application/json", json.dumps(wire.whole(reply)))
        events = list(wire.events(reply))
        return self._send(
            200, wire.stream_type, "".join(events[:2] if reply.breaks_off else events)
        )

    def _fail(self, status, body):
        self._send(status, "application/json", json.dumps(body))

    def _send(self, status, content_type, text):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", len(data := text.encode()))
        self.end_headers()
        self.wfile.write(data)
