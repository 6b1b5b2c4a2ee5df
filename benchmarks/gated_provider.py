"""A provider that holds every stream half-sent until a given number are open at once.

Its reply repeats the prompt's user messages, so a reply shows whose turns were sent.
"""

import asyncio
import json
import sys

from benchmarks.instant_provider import Connection, event

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"


class GatedConnection(Connection):
    """This connection finishes its reply only when enough others are waiting too."""

    def __init__(self, waiting, streams):
        self.waiting, self.streams = waiting, streams

    def answer(self, request):
        said = [m["content"] for m in json.loads(request)["messages"] if m["role"] == "user"]
        self.transport.write(HEAD + event(role="assistant", content="Heard").encode())
        self.waiting.append((self.transport, said))
        if len(self.waiting) < self.streams:
            return
        for transport, texts in self.waiting:
            rest = [*(event(content=f" {text}") for text in texts), event("stop")]
            transport.write("".join([*rest, "data: [DONE]\n\n"]).encode())
            transport.close()
        self.waiting.clear()


async def serve(port, streams):
    waiting = []
    server = await asyncio.get_running_loop().create_server(
        lambda: GatedConnection(waiting, streams), "127.0.0.1", port, backlog=2048
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*map(int, sys.argv[1:])))
