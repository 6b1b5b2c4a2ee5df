"""`create_agent` with MemoryMiddleware, beside a checkpointer and trimming. See docs/langchain.md.

python -m benchmarks.middleware
"""

import gc
import random
import sqlite3
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
from langchain.agents import create_agent
from langchain.agents.middleware import before_agent
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks.report import table
from coldagent.middleware import MemoryMiddleware
from coldagent.testing import ScriptedChatModel
from harness import servers

TURNS, WINDOW, QUESTION, ANSWER = 200, 20, 150, 1500
WORDS = Path(__file__).with_name("small_talk.txt").read_text("utf-8").split()
CONFIG = {"configurable": {"session_id": "ada", "thread_id": "ada"}}
CONTENDERS = {
    "`MemoryMiddleware`": {},
    '`MemoryMiddleware`, `keep_messages="all"`': {"keep_messages": "all"},
    "Checkpointer and trimming": {"durability": "async"},
    'Checkpointer and trimming, `durability="exit"`': {"durability": "exit"},
}


def text(seed, length):
    return " ".join(random.Random(seed).choices(WORDS, k=length))[:length]


@before_agent
def trim(state, runtime):
    return {"messages": [RemoveMessage(message.id) for message in state["messages"][: -WINDOW - 1]]}


def player(url, keys, stack):
    """A function that takes a turn and gives its CPU time. The model is in the process."""
    answers = iter([text(f"answer {turn}", ANSWER) for turn in range(TURNS)])
    lengths, saver = [], None

    def answer(prompt):
        lengths.append(len(prompt))
        return next(answers)

    if durability := keys.get("durability"):
        kind = SqliteSaver if url.startswith("sqlite") else PostgresSaver
        saver = stack.enter_context(kind.from_conn_string(url.removeprefix("sqlite:///")))
        saver.setup()
        middleware = trim
    else:
        middleware = MemoryMiddleware(persistent_store=url, max_messages=WINDOW, **keys)
        stack.enter_context(middleware)
    graph = create_agent(ScriptedChatModel(answer), middleware=[middleware], checkpointer=saver)

    def play(turn):
        given, started = {"messages": [text(turn, QUESTION)]}, time.process_time()
        graph.invoke(given, CONFIG, durability=durability)
        spent = time.process_time() - started
        assert lengths[-1] == min(2 * turn, WINDOW) + 1  # everyone sends the same window
        return spent

    return play


def stored_bytes(url):
    """Tables and indexes, once compacted."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.execute("VACUUM")
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return db.execute(query).fetchone()[0]
    with psycopg.connect(url, autocommit=True) as db:
        tables = "FROM pg_stat_user_tables"
        for (name,) in db.execute(f"SELECT relname {tables}").fetchall():
            db.execute(f"VACUUM FULL {name}")
        return int(db.execute(f"SELECT sum(pg_total_relation_size(relid)) {tables}").fetchone()[0])


def side_by_side(urls):
    with ExitStack() as stack:
        times = {player(u, k, stack): [] for u, k in zip(urls, CONTENDERS.values(), strict=True)}
        gc.collect()
        gc.freeze()
        for turn in range(TURNS):  # in a new order each time, as the machine's speed drifts
            for play in random.Random(turn).sample(list(times), len(times)):
                times[play].append(play(turn))
    return [
        [f"{1000 * statistics.median(spent):.1f}", f"{stored_bytes(url) / 1000:,.0f}"]
        for url, spent in zip(urls, times.values(), strict=True)
    ]


def main():
    names = [f"contender{number}" for number in range(len(CONTENDERS))]
    with tempfile.TemporaryDirectory() as folder, servers.Postgres() as server:
        for name in names:
            server.do(f"CREATE DATABASE {name}")
        lite = side_by_side([f"sqlite:///{folder}/{name}.db" for name in names])
        postgres = side_by_side([f"{server.url.rpartition('/')[0]}/{name}" for name in names])
    header = ["", "SQLite: CPU, ms", "stored, kB", "PostgreSQL: CPU, ms", "stored, kB"]
    rows = zip(CONTENDERS, lite, postgres, strict=True)
    print(table(header, [[name, *left, *right] for name, left, right in rows]))


if __name__ == "__main__":
    main()
