"""The routes."""

import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from coldagent.agent import Agent
from coldagent.errors import ConfigError
from coldagent.server.access import check_access
from coldagent.server.failures import ApiError, reported
from coldagent.server.parsing import parse
from coldagent.server.served import ServedAgent
from coldagent.server.turns import TurnResponse

MAX_BODY_BYTES = 20_000_000


def create_app(*agents: Agent, api_key: str | None = None) -> Starlette:
    """An ASGI app that serves each agent as a model of its name. The caller closes the agents.

    Without `api_key`, it answers only programs on this machine.
    """
    if api_key is not None and not api_key.strip():
        raise ConfigError("The API key is blank.")
    by_name, created = _by_name(agents), int(time.time())

    def named(name: str) -> ServedAgent:
        if name not in by_name:
            message = f"No agent has that name. The models are: {', '.join(by_name)}."
            raise ApiError(message, 404, code="model_not_found", param="model")
        return by_name[name]

    def described(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "coldagent",
            "description": named(name).agent.description,
        }

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        check_access(request, api_key)
        return JSONResponse({"object": "list", "data": [described(name) for name in by_name]})

    async def model(request: Request) -> Response:
        check_access(request, api_key)
        return JSONResponse(described(request.path_params["name"]))

    async def completions(request: Request) -> Response:
        check_access(request, api_key)
        asked = parse(await _body(request), request.headers)
        return TurnResponse(named(asked.model), asked)

    return Starlette(
        routes=[
            Route("/v1/chat/completions", completions, methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/health", health),
        ],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
    )


def _by_name(agents: tuple[Agent, ...]) -> dict[str, ServedAgent]:
    if not agents:
        raise ConfigError("Give at least one agent to serve.")
    by_name = {}
    for number, agent in enumerate(agents, 1):
        if not agent.name:
            raise ConfigError(f"Agent {number} needs a name, which clients send as the model.")
        if agent.name in by_name:
            raise ConfigError(f"Two agents are named '{agent.name}'. Rename one.")
        by_name[agent.name] = ServedAgent(agent)
    return by_name


async def _body(request: Request) -> bytes:
    """Starlette's own size limit is not used, because it answers in plain text."""
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise ApiError(f"The body is over {MAX_BODY_BYTES:,} bytes.", 413)
            chunks.append(chunk)
    except ClientDisconnect:
        raise ApiError("The body is incomplete.") from None
    return b"".join(chunks)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}. See /v1/chat/completions.", error.status_code)
    return reported(error).response()
