"""Running one request's turn, and sending its reply for as long as the client listens."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coldagent.agent import Agent
from coldagent.request import OMITTED, UserId
from coldagent.response import ChatResponse
from coldagent.server.conversations import Placement, place, release
from coldagent.server.failures import ApiError, reported
from coldagent.server.parsing import CompletionRequest
from coldagent.server.replies import Completion, event
from coldagent.server.served import ServedAgent
from coldagent.streams import AsyncChatStream


class TurnResponse(Response):
    """This response runs the turn as it is sent, so that it can notice a client that hangs up."""

    def __init__(self, served: ServedAgent, request: CompletionRequest) -> None:
        super().__init__()
        self._served, self._request = served, request
        self._completion = Completion(request.model)
        self._headers_to_send: dict[str, str] = {}
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._run(scope, receive, send)
        except Exception as error:
            told = reported(error)
            if self._has_started:
                await send({"type": "http.response.body", "body": event(told.body())})
            else:
                told.headers |= self._headers_to_send
                await told.response()(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        served, request = self._served, self._request
        user: UserId = OMITTED if request.user is None else request.user
        if request.is_background:
            agent, placement = served.for_background, Placement(None)
        elif user is OMITTED and served.needs_user:
            message = "This agent remembers each user. Send user, or the header X-User-Id."
            raise ApiError(message, code="missing_user", param="user")
        else:
            agent, placement = served.agent, await place(served, request, user)
        if placement.conversation:
            self._headers_to_send["x-conversation-id"] = placement.conversation
        response = None
        try:
            response = await self._take_turn(agent, user, placement, receive, send)
        finally:
            if not (response and response.turn_id):
                await release(served, user, placement)
        if response and not request.streams:
            body = self._completion.whole(response)
            reply = Response(body, 200, self._headers_to_send, "application/json")
            await reply(scope, receive, send)

    async def _take_turn(
        self, agent: Agent, user: UserId, placement: Placement, receive: Receive, send: Send
    ) -> ChatResponse | None:
        """None if the client hung up before an answer that is not streamed."""
        request = self._request
        asked: Any = request.messages
        if request.answers:
            asked = {"resume": request.answers}
        elif request.schema:
            asked = {"user_message": request.messages, "schema": request.schema}
        options: dict[str, Any] = {
            "conversation": placement.conversation,
            "replace": placement.replace,
            "metadata": placement.metadata,
            "context": request.context,
        }
        if request.streams:
            async with agent.achat_stream(asked, user, **options) as stream:
                with _on_hang_up(receive, stream.stop):
                    await self._send_stream(stream, send)
            return stream.response
        turn = asyncio.create_task(agent.achat(asked, user, **options))
        with _on_hang_up(receive, turn.cancel) as hang_up:
            try:
                return await turn
            except asyncio.CancelledError:
                if hang_up.done():
                    return None
                raise

    async def _send_stream(self, stream: AsyncChatStream, send: Send) -> None:
        completion = self._completion
        async for text in stream:
            await self._send_chunk(completion.text_chunk(text), send, is_last=False)
        last = completion.last_chunks(stream.response, self._request.wants_usage)
        await self._send_chunk(last, send, is_last=True)

    async def _send_chunk(self, body: bytes, send: Send, is_last: bool) -> None:
        """The status goes out with the first text, so that an earlier error has its own."""
        if not self._has_started:
            self._has_started = True
            headers = {
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
                "x-accel-buffering": "no",
                **self._headers_to_send,
            }
            raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            body = self._completion.first_chunk() + body
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})


@contextmanager
def _on_hang_up(receive: Receive, stop: Callable[[], object]) -> Iterator[asyncio.Task[None]]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        stop()

    watcher = asyncio.create_task(watch())
    try:
        yield watcher
    finally:
        watcher.cancel()
