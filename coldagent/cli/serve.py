"""`coldagent serve`: agent files behind OpenAI's Chat Completions API."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from starlette.applications import Starlette

# Workers are new processes, and learn what to serve from their environment.
_FILES, _API_KEY = "COLDAGENT_SERVED_FILES", "COLDAGENT_API_KEY"


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs a key.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), show_default=True)
@click.option("--workers", default=1, type=click.IntRange(1), show_default=True)
@click.option("--api-key", envvar=_API_KEY, show_envvar=True, help="What clients must send.")
def serve(files: tuple[str, ...], host: str, port: int, workers: int, api_key: str | None) -> None:
    """Serve agent files to any OpenAI client. Each agent's name is a model."""
    from coldagent.server.access import is_loopback  # first, as it names a missing extra

    if not (api_key or is_loopback(host)):
        raise click.UsageError(f"To listen on {host}, set {_API_KEY} or pass --api-key.")
    import uvicorn

    app, agents = _open(files, api_key, workers)  # a wrong file is reported here, and only once
    if workers == 1:
        uvicorn.run(app, host=host, port=port, workers=1, access_log=False)
        return
    agents.close()
    os.environ.update({_FILES: json.dumps(files), _API_KEY: api_key or ""})
    factory = f"{__name__}:{worker_app.__name__}"
    uvicorn.run(factory, factory=True, host=host, port=port, workers=workers, access_log=False)


def worker_app() -> "Starlette":
    return _open(json.loads(os.environ[_FILES]), os.environ[_API_KEY] or None)[0]


def _open(
    files: tuple[str, ...], api_key: str | None, workers: int = 1
) -> tuple["Starlette", ExitStack]:
    """The app, and what closes its agents. The app does that itself when it shuts down."""
    from coldagent.agent import Agent
    from coldagent.server import create_app
    from coldagent.server.served import ServedAgent

    with ExitStack() as stack:
        agents = [stack.enter_context(Agent.from_file(file)) for file in files]
        for file, agent in zip(files, agents, strict=True):
            if workers > 1 and ServedAgent(agent).remembers_in_process:
                raise click.UsageError(
                    f"{file}: workers cannot share process memory. Set a persistent_store."
                )
        app = create_app(*agents, api_key=api_key)
        opened = stack.pop_all()

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        with opened:
            yield

    app.router.lifespan_context = lifespan
    return app, opened
