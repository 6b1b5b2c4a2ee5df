"""Cost against the number of users, and memory over many turns. See docs/reliability.md.

python -m benchmarks.scale
"""

import gc
import statistics
import time
import tracemalloc

from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.reliability import every_store
from benchmarks.report import table
from coldagent import Agent
from harness.faults import Forgetful

TURN = [HumanMessage("What is the weather like today?"), AIMessage("Sunny, with a light breeze.")]


def agent_on(store, users):
    agent = Agent(chat_model=Forgetful(), chat_memory={"persistent_store": store})
    for user in range(users):
        agent.memory.history(user).add_messages(TURN)
    return agent


def costs(few, many):
    """Median wall time of each operation, taken in turn on the two stores."""
    times = {}
    for user in range(0, 3000, 7):
        for size, agent in ("few", few), ("many", many):
            id_ = user % 100 if agent is few else user * 31
            agent.memory.history(id_).add_messages(TURN * 10)
            operations = {
                "turn": lambda u, a=agent: a.chat("Hello", u),
                "`export`": agent.memory.export,
                "`forget`": agent.memory.forget,
            }
            for name, operation in operations.items():
                started = time.perf_counter()
                operation(id_)
                times.setdefault(name, {}).setdefault(size, []).append(
                    time.perf_counter() - started
                )
            agent.memory.history(id_).add_messages(TURN)
    medians = [
        [1000 * statistics.median(each) for each in pair.values()] for pair in times.values()
    ]
    return [f"{small:.2f} → {large:.2f}" for small, large in medians]


def memory_over_turns():
    agent = Agent(chat_model=Forgetful(), chat_memory=True)
    tracemalloc.start()
    for turn in range(1, 100_001):
        agent.chat("Hello", turn % 100)
        if turn in (10_000, 100_000):
            gc.collect()
            megabytes = tracemalloc.get_traced_memory()[0] / 1e6
            print(f"Python heap after {turn:,} turns: {megabytes:.2f} MB")


def main():
    lines = []
    with every_store() as small, every_store() as large:
        small["SQLite"] = "sqlite:///few.db"
        small["in process"] = large["in process"] = "memory://"
        for name in "in process", "Redis", "PostgreSQL", "SQLite", "Memcached":
            with agent_on(small[name], 100) as few, agent_on(large[name], 100_000) as many:
                lines.append([name, *costs(few, many)])
    print(table(["ms, 100 → 100,000 users", "turn", "`export`", "`forget`"], lines), flush=True)
    memory_over_turns()


if __name__ == "__main__":
    main()
