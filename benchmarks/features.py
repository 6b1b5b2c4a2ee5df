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
WHOLE_SIZES = 1000, 20_000
OLD_KEY, NEW_KEY = "A" * 43, "B" * 42 + "A"


def refund() -> str:
    return "Refunded."


def reply(prompt):
    return tool_call("refund") if prompt[-1].text == "Refund" else ANSWER


def fill(agent, size):
    for _ in range(0, size, 100):
        agent.memory.history("ada").add_messages([HumanMessage(QUESTION), AIMessage(ANSWER)] * 50)


def operations(store, size):
    memory = {"persistent_store": store, "keep_messages": "all"}
    agent = Agent(
        chat_model=Forgetful(reply),
        chat_memory=memory,
        name=uuid.uuid4().hex,
        tools=[refund],
        needs_approval="refund",
    )
    fill(agent, size)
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
        "stream of `events`": lambda: list(agent.chat_stream(QUESTION, "ada").events()),
        "pause and `resume`": approve,
        "`turns`, newest 20": lambda: memory.turns("ada", limit=20),
        "`turns`, 20 from the middle": lambda: memory.turns("ada", before=middle, limit=20),
        "`annotate` in the middle": lambda: memory.annotate(middle, {"thumbs": "up"}, "ada"),
        "`recent`, 20": lambda: memory.recent("bob", limit=20),
        "`search`, once indexed": lambda: memory.search("How does it work?", "ada"),
    }


def timed(operation):
    started = time.process_time()
    operation()
    return 1000 * (time.process_time() - started)


def per_thousand(store, size):
    """The operations that must read or write everything that a user has."""
    name, memory = uuid.uuid4().hex, {"persistent_store": store, "keep_messages": "all"}
    old, new = (
        Agent(chat_model=Forgetful(reply), chat_memory={**memory, "encryption_key": key}, name=name)
        for key in (OLD_KEY, [NEW_KEY, OLD_KEY])
    )
    fill(old, size)
    export = old.memory.export("ada")
    steps = {
        "`turns`, all": lambda: old.memory.turns("ada"),
        "`export`": lambda: old.memory.export("ada"),
        "`search`, the first": lambda: old.memory.search("How does it work?", "ada"),
        "`rekey`": lambda: new.memory.rekey("ada"),
        "`restore`, nothing missing": lambda: new.memory.restore(export),
        "`restore`": lambda: new.memory.restore({**export, "user_id": "bob"}),
    }
    return {name: timed(step) * 1000 / size for name, step in steps.items()}


def whole(store):
    per_thousand(store, 100)  # pays for imports
    small, large = (per_thousand(store, size) for size in WHOLE_SIZES)
    return {name: f"{small[name]:.0f} → {large[name]:.0f}" for name in small}


def medians(store):
    """Taken in turn on the two sizes."""
    sides, times = [operations(store, size) for size in SIZES], {}
    for _ in range(40):
        for name in sides[0]:
            for at, side in enumerate(sides):
                times.setdefault(name, ([], []))[at].append(timed(side[name]))
    return {n: " → ".join(f"{statistics.median(t):.2f}" for t in pair) for n, pair in times.items()}


def main():
    with every_store() as stores:
        for title, (small, large), measure in (
            ("CPU ms per 1,000 messages", WHOLE_SIZES, whole),
            ("CPU ms", SIZES, medians),
        ):
            columns = {name: measure(stores[name]) for name in ("Redis", "PostgreSQL", "SQLite")}
            rows = [[name, *(each[name] for each in columns.values())] for name in columns["Redis"]]
            print(table([f"{title}, {small:,} → {large:,} messages", *columns], rows), flush=True)


if __name__ == "__main__":
    main()
