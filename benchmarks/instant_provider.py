"""An OpenAI-compatible server that answers at once. It runs in its own process."""

import asyncio
import json
import re
import sys

ANSWER = "".join(
    f"**Step {number}.** Soak the beans overnight, then simmer them with an onion and a bay leaf "
    "until they are tender. Don't add salt or tomatoes before that.\n\n"
    for number in range(1, 11)
)
PIECES = re.findall(r"\s*\w{1,6}|\s*\W", ANSWER)  # about a token each
_USAGE = {"prompt_tokens": 300, "completion_tokens": 350, "total_tokens": 650}
_CALL = {
    "id": "call_ID",
    "type": "function",
    "function": {"name": "add", "arguments": '{"a":1,"b":2}'},
}


def _body(kind, reason, **choice):
    choices = [{"index": 0, "finish_reason": reason, **choice}]
    head = {"id": "chat-ID", "object": kind, "created": 1, "model": "gpt-4o-mini"}
    return json.dumps({**head, "choices": choices, **({"usage": _USAGE} if reason else {})})


def _whole(reason, **message):
    return _body("chat.completion", reason, message={"role": "assistant", **message}).encode()


def event(reason=None, **delta):
    return f"data: {_body('chat.completion.chunk', reason, delta=delta)}\n\n"


TEXT = _whole("stop", content=ANSWER)
TOOL_CALL = _whole("tool_calls", content=None, tool_calls=[_CALL])
STREAM = "".join(
    [
        event(role="assistant", content=""),
        *(event(content=piece) for piece in PIECES),
        event("stop"),
        "data: [DONE]\n\n",
    ]
).encode()


class Connection(asyncio.Protocol):
    last, served = b"", 0

    def connection_made(self, transport):
        self.transport, self.buffer = transport, bytearray()

    def data_received(self, data):
        self.buffer += data
        if (end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        length = re.search(rb"(?i)content-length: (\d+)", self.buffer[:end])
        if len(self.buffer) >= end + 4 + int(length[1] if length else 0):
            request, self.buffer = bytes(self.buffer[end + 4 :]), bytearray()
            self.answer(request)

    def answer(self, request):
        kind, body = b"application/json", TEXT
        if not request:  # lets the benchmark check that everyone sends the same window
            body = b"%d" % sum(
                m["role"] != "system" for m in json.loads(Connection.last)["messages"]
            )
        else:
            Connection.last, Connection.served = request, Connection.served + 1
            if b'"stream":true' in request:
                kind, body = b"text/event-stream", STREAM
            elif b'"tools":' in request and request.rfind(b'"role":"user"') > request.rfind(
                b'"role":"tool"'
            ):
                body = TOOL_CALL
            body = body.replace(b"ID", b"%d" % Connection.served)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % (kind, len(body)) + body)


async def serve(port):
    loop = asyncio.get_running_loop()
    await (await loop.create_server(Connection, "127.0.0.1", port, backlog=2048)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
