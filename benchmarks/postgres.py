"""A turn on PostgreSQL, beside the peers and against the number of users. See docs/performance.md.

python -m benchmarks.postgres
"""

import asyncio
import gc
import random
import statistics
import sys
import time
from urllib.request import urlopen

from benchmarks import instant_provider
from benchmarks.contenders import AgentsSdk, Bare, ColdAgent, CreateAgent, Setup
from benchmarks.report import table
from benchmarks.scale import TURN, agent_on, costs
from harness import servers

ROUNDS, TURNS = 8, 20


class LangGraph(CreateAgent):
    name = "create_agent, PostgresSaver"

    def connect(self):
        from langgraph.checkpoint.postgres import PostgresSaver

        super().connect()
        opening = PostgresSaver.from_conn_string(self.setup.memory["persistent_store"])
        self.saver = opening.__enter__()
        self.saver.setup()
        self.closers.append(lambda: opening.__exit__(None, None, None))


class AsyncLangGraph(CreateAgent):
    name = LangGraph.name

    def connect(self):
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

        super().connect()
        opening = AsyncPostgresSaver.from_conn_string(self.setup.memory["persistent_store"])
        self.saver = self.setup.loop.run_until_complete(opening.__aenter__())
        self.setup.loop.run_until_complete(self.saver.setup())
        self.closers.append(lambda: opening.__aexit__(None, None, None))

    def load(self, user, turns):
        self.setup.loop.run_until_complete(asyncio.to_thread(super().load, user, turns))


class SqlAlchemy(AgentsSdk):
    name = "Agents SDK, SQLAlchemySession"

    def connect(self):
        from sqlalchemy.ext.asyncio import create_async_engine

        super().connect()
        url = self.setup.memory["persistent_store"]
        self.engine = create_async_engine(url.replace("://", "+asyncpg://"))
        self.closers.append(self.engine.dispose)

    def session(self, user):
        from agents.extensions.memory import SQLAlchemySession

        if user not in self.sessions:
            self.sessions[user] = SQLAlchemySession(
                user,
                engine=self.engine,
                create_tables=True,
                session_settings=self.sdk.SessionSettings(limit=self.setup.window),
            )
        return self.sessions[user]


def sample(started):
    return time.process_time() - started[0], time.perf_counter() - started[1]


def play(contender, user, turns):
    for _ in range(turns):
        started = time.process_time(), time.perf_counter()
        contender.chat(user)
        yield sample(started)


def aplay(contender, user, turns):
    async def turn():
        started = time.process_time(), time.perf_counter()
        await contender.achat(user)
        return sample(started)

    async def all_turns():
        return [await turn() for _ in range(turns)]

    return contender.setup.loop.run_until_complete(all_turns())


def side_by_side(setup, user, play, graph):
    """Median CPU and wall time. They play in rounds, in a new order each time."""
    samples = {kind(setup): [] for kind in (Bare, ColdAgent, graph, SqlAlchemy)}
    for contender in samples:
        contender.load(user, setup.window // 2)
        list(play(contender, user, 10))
        with urlopen(setup.url) as last_request:
            assert int(last_request.read()) == setup.window + 1, contender.name
    gc.collect()
    gc.freeze()  # or everyone would pay to scan the other libraries' objects
    for round_ in range(ROUNDS):
        for contender in random.Random(round_).sample(list(samples), len(samples)):
            samples[contender] += play(contender, user, TURNS)
    for contender in samples:
        contender.close()
    return {
        contender.name: [1000 * statistics.median(column) for column in zip(*times, strict=True)]
        for contender, times in samples.items()
    }


def copy_first_user(server, users):
    server.do(
        "INSERT INTO coldagent_chats (owner, name, recency, summary, first, last) "
        "SELECT replace(owner, ':0}', ':' || n || '}'), name, recency, summary, first, last "
        "FROM coldagent_chats, generate_series(1, %s) n",
        users - 1,
    )
    server.do(
        "INSERT INTO coldagent_records SELECT id, position, record "
        "FROM coldagent_chats, coldagent_records WHERE id <> chat"
    )
    server.do("VACUUM ANALYZE")


def flatness():
    with (
        servers.Postgres() as small,
        servers.Postgres() as large,
        agent_on(small.url, 1) as few,
        agent_on(large.url, 1) as many,
    ):
        copy_first_user(small, 100)
        copy_first_user(large, 100_000)
        assert len(many.memory.history(99_999).messages) == len(TURN)
        header = ["wall ms, 100 → 100,000 users", "turn", "`export`", "`forget`"]
        return table(header, [["PostgreSQL", *costs(few, many)]])


def main():
    provider = servers.Server()
    provider.command = [sys.executable, instant_provider.__file__, provider.port]
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    with provider, servers.Postgres() as server:
        url, memory = f"http://127.0.0.1:{provider.port}/v1", {"persistent_store": server.url}
        setup = Setup(url, f"redis://127.0.0.1:{servers.free_port()}", loop, memory=memory)
        columns = [
            side_by_side(setup, "ada", play, LangGraph),
            side_by_side(setup, "bob", aplay, AsyncLangGraph),
        ]
        loop.run_until_complete(loop.shutdown_asyncgens())
    rows = [[name, *("{:.2f} / {:.2f}".format(*c[name]) for c in columns)] for name in columns[0]]
    print(table(["client CPU / wall, ms", "sync", "async"], rows), flush=True)
    print(flatness())


if __name__ == "__main__":
    main()
