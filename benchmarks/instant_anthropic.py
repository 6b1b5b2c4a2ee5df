"""An Anthropic-compatible server that answers at once. It runs in its own process."""

import asyncio
import json
import sys

from benchmarks.instant_provider import ANSWER, Connection

PIECES = [ANSWER[at : at + 4] for at in range(0, len(ANSWER), 4)]
_START = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "claude-haiku-4-5",
    "content": [],
    "usage": {"input_tokens": 300, "output_tokens": len(PIECES)},
}
_END = {"stop_reason": "end_turn", "stop_sequence": None}


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


TEXT = json.dumps({**_START, **_END, "content": [{"type": "text", "text": ANSWER}]}).encode()
STREAM = "".join(
    [
        _event("message_start", message=_START),
        _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(
            _event("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
            for piece in PIECES
        ),
        _event("content_block_stop", index=0),
        _event("message_delta", delta=_END, usage=_START["usage"]),
        _event("message_stop"),
    ]
).encode()


class Messages(Connection):
    def answer(self, request):
        if not request:
            return super().answer(request)
        Connection.last = request
        is_streamed = b'"stream":true' in request
        kind, body = (b"text/event-stream", STREAM) if is_streamed else (b"application/json", TEXT)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        return self.transport.write(head % (kind, len(body)) + body)


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Messages, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
