"""A shop's support chat. All its state is in coldagent, so any worker can take any request."""

import asyncio
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, Query, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from coldagent import (
    Agent,
    AsyncChatStream,
    Caller,
    ColdAgentError,
    MessageTooLargeError,
    RequestError,
    Turn,
)

PAGE_SIZE = 20
NEEDS_APPROVAL = ["refund"]
Json = dict[str, Any]


def order_status(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} was delivered on Monday."


def refund(order: int, amount: float, caller: Caller) -> str:
    """Refund an order, in the customer's currency."""
    return f"Refunded {amount:.2f} {caller.context['currency']} to {caller.user_id}."


agent = Agent(
    name="web-chat",
    system_message="You help the customers of a small shop. Be brief, and write plain text.",
    chat_memory={
        "per_user": True,
        "persistent_store": "sqlite:///web-chat.db",
        "keep_messages": "all",
    },
    tools=[order_status, refund],
    needs_approval=NEEDS_APPROVAL,
)
memory = agent.memory

app = FastAPI()
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


async def signed_in_user() -> str:
    # AUTHENTICATION GOES HERE. Whoever is given an id can read and erase that user's chats.
    return "demo"


User = Annotated[str, Depends(signed_in_user)]
CONTEXT = {"currency": "EUR"}  # For tools only. A real app passes the request's tenant or token.


@app.get("/api/chats")
async def chats(user: User, limit: Annotated[int, Query(gt=0)] = 50) -> Json:
    recent = await memory.arecent(user, limit=limit + 1)
    return {
        "more": len(recent) > limit,
        "chats": [{"name": chat.name, "title": chat.title} for chat in recent[:limit]],
    }


@app.get("/api/chats/{chat}")
async def transcript(chat: str, user: User, before: str | None = None) -> Json:
    turns = await memory.aturns(user, chat, before=before, limit=PAGE_SIZE + 1)
    return {"more": len(turns) > PAGE_SIZE, "turns": [as_json(turn) for turn in turns[-PAGE_SIZE:]]}


def as_json(turn: Turn) -> Json:
    said = [message.text for message in turn.messages if message.type == "ai" and message.text]
    return {
        "id": turn.id,
        "time": turn.created_at,
        "status": turn.status,
        "rating": turn.metadata.get("rating"),
        "question": turn.messages[0].text,
        "calls": [asdict(call) for call in turn.calls],
        "answer": "\n\n".join(said),
    }


@app.post("/api/chats/{chat}/turns")
async def ask(
    chat: str,
    user: User,
    text: Annotated[str, Body()],
    replace: Annotated[str | None, Body()] = None,
    last: Annotated[str | None, Body()] = None,
) -> Response:
    """Send a message. Edit and regenerate are the same, with the id of the turn to replace.

    Replacing also removes all later turns, so the page must have seen the `last` of them.
    """
    if replace and [turn.id for turn in await memory.aturns(user, chat, limit=1)] != [last]:
        message = "This chat has changed in another window. Please look again first."
        return JSONResponse({"message": message}, 409)
    stream = agent.achat_stream(text, user, conversation=chat, replace=replace, context=CONTEXT)
    return Reply(stream)


@app.post("/api/chats/{chat}/answers")
async def answer(chat: str, user: User, answers: dict[str, bool]) -> Response:
    """Approve or decline waiting calls, by id."""
    if answers.keys() - {call.id for call in await memory.apending(user, chat)}:
        return JSONResponse({"message": "That has already been answered."}, 409)
    return Reply(agent.aresume_stream(answers, user, conversation=chat, context=CONTEXT))


@app.put("/api/chats/{chat}/turns/{turn}/rating")
async def rate(
    chat: str,
    turn: str,
    user: User,
    rating: Annotated[Literal["up", "down"] | None, Body(embed=True)] = None,
) -> None:
    await memory.aannotate(turn, {"rating": rating}, user, chat)


@app.put("/api/chats/{chat}/title")
async def rename(chat: str, user: User, title: Annotated[str, Body(embed=True)]) -> None:
    await memory.aset_title(title, user, chat)


@app.delete("/api/chats/{chat}")
async def delete_chat(chat: str, user: User) -> None:
    await memory.aclear(user, chat)


@app.delete("/api/me")
async def delete_my_data(user: User) -> None:
    await memory.aforget(user)


class Reply(Response):
    """A turn as server-sent events.

    The page stops a turn by hanging up, which always reaches the worker that is running it.
    The headers wait for the first event, so a turn that cannot start gets an error status.
    """

    def __init__(self, stream: AsyncChatStream) -> None:
        super().__init__()
        self.stream = stream
        self.started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stop_on_hang_up() -> None:
            await receive()  # The body has been read, so only the disconnect is left.
            await self.stream.stop()

        async with self.stream:
            watcher = asyncio.create_task(stop_on_hang_up())
            try:
                async for event in self.stream.events():
                    data = {"type": event.type, **asdict(event)}
                    if event.type == "tool_call":
                        data["state"] = "waiting" if event.name in NEEDS_APPROVAL else "started"
                    await self.emit(send, data)
                await self.emit(send, {"type": "done"})
            except Exception as error:  # each provider's client has errors of its own
                if not self.started:
                    response = await failed(Request(scope), error)
                    await response(scope, receive, send)
                    return
                await self.emit(send, {"type": "error", "message": explain(error)})
            finally:
                watcher.cancel()
        await send({"type": "http.response.body"})

    async def emit(self, send: Send, event: Json) -> None:
        if not self.started:
            self.started = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        line = f"data: {json.dumps(event)}\n\n"
        await send({"type": "http.response.body", "body": line.encode(), "more_body": True})


def explain(error: Exception) -> str:
    """Log a failure, and return words for the customer."""
    # The provider's own words can quote the key, so only the kind of failure is logged.
    logging.getLogger("web-chat").error("A request failed: %s", type(error).__name__)
    if isinstance(error, MessageTooLargeError):
        return "That message is too long. Please shorten it."
    if isinstance(error, RequestError):
        return "We could not accept that. Please check it and try again."
    return "The assistant is not available just now. Please try again."


@app.exception_handler(ColdAgentError)
async def failed(request: Request, error: Exception) -> Response:
    return JSONResponse(
        {"message": explain(error)}, 400 if isinstance(error, RequestError) else 502
    )


app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
