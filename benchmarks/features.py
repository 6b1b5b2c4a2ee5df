"""What each feature costs with a short transcript and a long one. See docs/performance.md.

python -m benchmarks.features
"""

import statistics
import time
import uuid

from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.reliability import every_store
from benchmarks.report import table
from coldagent import Agent
from coldagent.testing import tool_call
from harness.faults import Forgetful

QUESTION, ANSWER = "Could you tell me more about how that works? " * 3, "It works like so. " * 80
SIZES = 100, 100_000


def refund() -> str:
    return "Refunded."


def reply(prompt):
    return tool_call("refund") if prompt[-1].text == "Refund" else ANSWER


def operations(store, size):
    memory = {"persistent_store": store, "keep_messages": "all"}
    agent = Agent(
        chat_model=Forgetful(reply),
        chat_memory=memory,
        name=uuid.uuid4().hex,
        tools=[refund],
        needs_approval="refund",
    )
    for _ in range(0, size, 100):
        agent.memory.history("ada").add_messages([HumanMessage(QUESTION), AIMessage(ANSWER)] * 50)
    for number in range(size // 100):
        agent.chat(QUESTION, "bob", conversation=number)
    for number in range(20):
        agent.chat(QUESTION, "bob", conversation=f"new {number}")
    memory, middle = agent.memory, agent.memory.turns("ada", limit=size // 4)[0].id

    def approve():
        (call,) = agent.chat("Refund", "ada").pending
        agent.resume({call.id: True}, "ada")

    return {
        "`chat`": lambda: agent.chat(QUESTION, "ada"),
        "`undo`": lambda: memory.undo("ada"),
        "`chat`, then `replace` it": lambda: agent.chat(
            QUESTION, "ada", replace=agent.chat(QUESTION, "ada").turn_id
        ),
        "pause and `resume`": approve,
        "`turns`, newest 20": lambda: memory.turns("ada", limit=20),
        "`turns`, 20 from the middle": lambda: memory.turns("ada", before=middle, limit=20),
        "`annotate` in the middle": lambda: memory.annotate(middle, {"thumbs": "up"}, "ada"),
        "`recent`, 20": lambda: memory.recent("bob", limit=20),
    }


def medians(store):
    """Taken in turn on the two sizes."""
    sides, times = [operations(store, size) for size in SIZES], {}
    for _ in range(40):
        for name in sides[0]:
            for at, side in enumerate(sides):
                started = time.perf_counter()
                side[name]()
                times.setdefault(name, ([], []))[at].append(1000 * (time.perf_counter() - started))
    return {n: " → ".join(f"{statistics.median(t):.2f}" for t in pair) for n, pair in times.items()}


def main():
    with every_store() as stores:
        columns = {name: medians(stores[name]) for name in ("Redis", "PostgreSQL", "SQLite")}
    rows = [[name, *(column[name] for column in columns.values())] for name in columns["Redis"]]
    print(table([f"ms, {SIZES[0]} → {SIZES[1]:,} messages", *columns], rows))


if __name__ == "__main__":
    main()
