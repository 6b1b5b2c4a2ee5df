"""The time that recall across conversations adds to a turn. See docs/long-conversations.md.

python -m benchmarks.recall_speed FOLDER

FOLDER is as benchmarks/conversations.py describes. Its messages are repeated to make up the sizes.
"""

import argparse
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.conversations import as_messages, load, set_of, texts_of
from benchmarks.report import table
from coldagent import Agent
from harness import servers
from harness.faults import Forgetful

SIZES, PER_CONVERSATION, TURNS = (1000, 10_000, 100_000), 200, 150
MODES = {"no recall": False, "words": {"scope": "user"}}
MODES["semantic"] = {"scope": "user", "semantic": True}


def agent_on(store, recall):
    memory = {"max_tokens": 4000, "keep_messages": "all", "persistent_store": store}
    model = Forgetful(lambda prompt: "I see.", model_name="gpt-4o")
    return Agent(chat_model=model, chat_memory={**memory, "recall": recall})


def times(users, store, size):
    """For each mode, the median turn's milliseconds and the first's. Chats last five turns."""
    texts = cycle(text for user in users for text in texts_of(user))
    questions = [asked["question"] for user in users for asked in user["questions"]]
    with agent_on(store, False) as plain:
        plain.memory.forget(size)
        for name in range(size // PER_CONVERSATION):
            numbered = (f"{text} {name}" for text in islice(texts, PER_CONVERSATION))
            plain.memory.history(size, name).add_messages(as_messages(numbered))
        for recall in MODES.values():
            agent, taken = agent_on(store, recall), []
            for at, question in enumerate(islice(cycle(questions[::3]), TURNS)):
                started = time.perf_counter()
                agent.chat(question, size, conversation="new")
                taken.append(1000 * (time.perf_counter() - started))
                if at % 5 == 4:
                    agent.memory.clear(size, "new")
            yield f"{statistics.median(taken):.1f}" + (f" ({taken[0]:,.0f})" if recall else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    users = load(parser.parse_args().folder)
    with servers.Redis() as redis, servers.Postgres() as postgres:
        for kind in dict.fromkeys(map(set_of, users)):
            chosen = [user for name, user in users.items() if set_of(name) == kind]
            lines = [
                [f"{place}, {size:,} messages", *times(chosen, server.url, size)]
                for place, server in (("Redis", redis), ("PostgreSQL", postgres))
                for size in SIZES
            ]
            print(table([f"{kind}: median ms (first turn)", *MODES], lines), flush=True)


if __name__ == "__main__":
    main()
