"""A loopback server whose replies a test writes byte by byte."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.proxy import Serving


def event(delta, finish=None, ending="\n\n"):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice]})}{ending}"


class RawProvider(Serving, ThreadingHTTPServer):
    """Calls `answer` with each request's handler."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.bodies = None, []
        self.is_waiting, self.was_hung_up = threading.Event(), threading.Event()

    def config(self, **keys):
        config = {"provider": "openai", "model_name": "m", "api_key": "k", "base_url": self.url}
        return config | keys


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(self.body)
        with suppress(OSError):  # the client may leave first
            self.server.answer(self)

    def begin(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def write(self, text):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data := text.encode()), data))

    def wait_for_hangup(self):
        self.server.is_waiting.set()
        with suppress(ConnectionResetError):
            self.rfile.read(1)
        self.server.was_hung_up.set()
        self.close_connection = True

    def whole(self, text, kind="application/json", status=200):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(data := text.encode())))
        self.end_headers()
        self.wfile.write(data)

    def reply(self, *deltas):
        """Streamed if that was asked for. Otherwise the deltas must have different keys."""
        if self.body.get("stream"):
            events = [*map(event, deltas), event({}, "stop"), "data: [DONE]\n\n"]
            return self.whole("".join(events), "text/event-stream")
        message = {key: value for delta in deltas for key, value in delta.items()}
        return self.whole(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}))
