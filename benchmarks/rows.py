"""What is timed. A row's `play` takes turns and gives each one's (CPU, wall) seconds."""

import asyncio
import compileall
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contenders import QUESTION

KEY = "A" * 43
IN_PROCESS = {"persistent_store": "memory://"}
TRACED = {"is_traced": True}


def now():
    return time.process_time(), time.perf_counter()


def since(start):
    return tuple(end - begin for begin, end in zip(start, now(), strict=True))


def one_by_one(turn):
    def play(contender, users):
        samples = []
        for user in users:
            start = now()
            turn(contender, user)
            samples.append(since(start))
        return samples

    return play


def awaited(turn):
    async def play(contender, users):
        samples = []
        for user in users:
            start = now()
            samples.append(await turn(contender, user, start) or since(start))
        return samples

    return lambda contender, users: contender.setup.loop.run_until_complete(play(contender, users))


async def achat(contender, user, start):
    await contender.achat(user)


async def astream(contender, user, start):
    async for _ in contender.astream(user):
        pass


async def first_token(contender, user, start):
    first = None
    async for text in contender.astream(user):
        first = first or (text and since(start))
    return first


def at_once(contender, users):
    async def one(user):
        await contender.achat(user)
        return since(start)[1]

    async def play():
        return await asyncio.gather(*map(one, users))

    start = now()
    walls = contender.setup.loop.run_until_complete(play())
    cpu = since(start)[0] / len(users)
    return [(cpu, wall) for wall in walls]


def batch(contender, users):
    start = now()
    contender.batch(users)
    return [tuple(seconds / len(users) for seconds in since(start))]


def cold_start(contender, users):
    setup = contender.setup
    # As pip has done for the peers. An editable install may have no bytecode.
    compileall.compile_dir(Path(__file__).parents[1] / "coldagent", quiet=1)
    setup_arguments = [contender.name, setup.url, setup.redis_url]
    command = [sys.executable, "-m", "benchmarks.contenders", *setup_arguments]
    start = now()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    ) as process:
        cpu = float(process.stdout.readline())
        return [(cpu, since(start)[1])]


chat = one_by_one(lambda contender, user: contender.chat(user))
stream = one_by_one(lambda contender, user: list(contender.stream(user)))


@dataclass
class Row:
    name: str
    play: Callable = chat
    needs: str = "chat"
    setup: dict = field(default_factory=dict)
    users: int = 1
    turns: int = 20
    """Per user, in each round."""
    age: int | None = None
    """Turns in each conversation beforehand; by default, enough to fill the window."""
    rounds: int = 8


def rows(stores):
    def memory(name, window=20, **keys):
        return Row(name, setup={"window": window, "memory": keys}, turns=20 if window < 500 else 3)

    return [
        Row("`chat`"),
        Row("`achat`", awaited(achat)),
        Row("`achat`, 30 at once", at_once, users=30, turns=1),
        Row("`achat`, 500 at once", at_once, users=500, turns=1, rounds=3),
        Row("stream", stream, "stream"),
        Row("async stream", awaited(astream)),
        Row("async stream, first token", awaited(first_token)),
        Row("traced `chat`", setup=TRACED),
        Row("traced `achat`, 30 at once", at_once, setup=TRACED, users=30, turns=1),
        Row("traced stream", stream, "stream", setup=TRACED),
        Row("traced async stream", awaited(astream), setup=TRACED),
        Row("traced, 200 messages", setup={**TRACED, "window": 200}),
        Row("`invoke`", one_by_one(lambda contender, user: contender.invoke(user)), "invoke"),
        Row("`batch` of 50", batch, "batch", users=50, turns=1),
        Row("tool turn", setup={"tools": "python"}),
        Row("MCP turn, async", awaited(achat), setup={"tools": "mcp"}),
        Row("agent built per request", one_by_one(lambda c, user: (c.build(), c.chat(user)))),
        Row("cold start", cold_start, turns=1, rounds=5),
        memory("in process", **IN_PROCESS),
        Row("in process, `achat`", awaited(achat), setup={"memory": IN_PROCESS}),
        *(memory(name, persistent_store=url) for name, url in stores.items()),
        memory("encrypted", encryption_key=KEY),
        memory("`keep_messages` 1,000", keep_messages=1000),
        Row("turn 2,000", age=2000, turns=4, rounds=20),
        memory("200 messages", 200),
        # The peers get the message window that sends the same prompt.
        memory("4,000 tokens", 20, max_tokens=4000),
        memory("100,000 tokens", 510, max_tokens=100_000),
        Row("100 KB pastes", setup={"question": (QUESTION + "\n") * 675}, turns=4),
    ]
