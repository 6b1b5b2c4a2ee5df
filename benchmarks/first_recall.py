"""What a user costs a worker that has not seen them yet. See docs/performance.md.

python -m benchmarks.first_recall FOLDER

FOLDER is as benchmarks/conversations.py describes. It needs Linux, for resident memory.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

import redis
from langchain_core.messages import messages_from_dict

from benchmarks.conversations import as_messages, load, set_of, texts_of
from benchmarks.recall_speed import agent_on
from benchmarks.report import table
from harness import servers

PER_CONVERSATION = 50
USERS = {1000: 80, 10_000: 10}
RECALL = {"scope": "user"}


def fill(agent, user, texts, size):
    for name in range(size // PER_CONVERSATION):
        numbered = (f"{text} {name}" for text in islice(texts, PER_CONVERSATION))
        agent.memory.history(user, name).add_messages(as_messages(numbered))


def resident_bytes(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def timed(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return 1000 * (time.perf_counter() - started)


def measure(url, users, size, questions):
    """Median ms as JSON, as messages, and for first and second turns; then MB for each user."""
    client, agent = redis.from_url(url), agent_on(url, RECALL)

    def as_json(user):
        keys = (f"coldagent:{{:{user}}}:chat:{name}" for name in range(size // PER_CONVERSATION))
        records = [json.loads(record) for key in keys for record in client.lrange(key, 0, -1)]
        assert len(records) == size
        return records

    def times(user, question):
        return (
            min(timed(as_json, user) for _ in range(2)),  # the first may wait for new memory
            timed(lambda: messages_from_dict(as_json(user))),
            timed(agent.chat, question, user, conversation="new"),
            timed(agent.chat, question, user, conversation="new"),
        )

    asked = zip(range(users), cycle(questions))
    for user, question in islice(asked, users // 2):  # these pay for imports and shared tables
        times(user, question)
    gc.collect()
    before = resident_bytes()
    samples = [times(user, question) for user, question in asked]
    megabytes = (resident_bytes() - before) / len(samples) / 1e6
    return *map(statistics.median, zip(*samples, strict=True)), megabytes


def line(server, kind, sources, size):
    all_texts = [text for source in sources for text in texts_of(source)]
    questions = [asked["question"] for source in sources for asked in source["questions"]]
    server.do("FLUSHALL")
    with agent_on(server.url, False) as agent:
        texts = cycle(all_texts)
        for user in range(USERS[size]):
            fill(agent, user, texts, size)
    with multiprocessing.get_context("spawn").Pool(1) as worker:
        arguments = server.url, USERS[size], size, questions
        as_json, as_objects, first, second, megabytes = worker.apply(measure, arguments)
    return [
        f"{kind}, {size:,}",
        f"{statistics.mean(map(len, all_texts)) * size / 1e6:.2f}",
        f"{megabytes:.2f}",
        *(f"{each:.1f}" for each in (first, first / as_json, first / as_objects, second)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    users, lines = load(parser.parse_args().folder), []
    with servers.Redis() as server:
        for size in USERS:
            for kind in dict.fromkeys(map(set_of, users)):
                sources = [user for name, user in users.items() if set_of(name) == kind]
                lines.append(line(server, kind, sources, size))
    header = "text, MB", "resident, MB", "first turn, ms", "÷ JSON", "÷ messages", "next turn, ms"
    print(table(["messages", *header], lines))


if __name__ == "__main__":
    main()
