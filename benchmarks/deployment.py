"""Many users with recall, who take turns at random on two workers. See docs/serving.md.

python -m benchmarks.deployment FOLDER [--messages N]

FOLDER is as benchmarks/conversations.py describes. It needs Linux, for resident memory.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
from itertools import cycle
from pathlib import Path

from benchmarks.conversations import load, set_of, texts_of
from benchmarks.first_recall import RECALL, fill, resident_bytes
from benchmarks.report import table
from benchmarks.serve import KEY, PATH, client_of, coldagent, provider
from coldagent import Agent
from harness import servers

USERS, WORKERS, CLIENTS = 5000, 2, 8
STAGES, TURNS_PER_STAGE = 3, 4000
SOURCE = "longmemeval"


async def play(server, questions, seed):
    """Each turn's seconds. Every request has a new connection, so it can reach either worker."""
    chance, seconds = random.Random(seed), []
    turns = iter(range(TURNS_PER_STAGE))

    async def take_turns():
        async with client_of(server) as client:
            for _ in turns:
                asked = [{"role": "user", "content": chance.choice(questions)}]
                body = {"model": "helper", "user": str(chance.randrange(USERS)), "messages": asked}
                headers = {"x-conversation-id": "new", "connection": "close"}
                started = time.perf_counter()
                (await client.post(PATH, json=body, headers=headers)).raise_for_status()
                seconds.append(time.perf_counter() - started)

    await asyncio.gather(*(take_turns() for _ in range(CLIENTS)))
    return seconds


def largest_worker(server):
    pid = server.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return max(map(resident_bytes, children))


def stage(server, questions, number):
    started = time.perf_counter()
    seconds = asyncio.run(play(server, questions, number))
    return [
        f"{number * TURNS_PER_STAGE + 1:,} to {(number + 1) * TURNS_PER_STAGE:,}",
        f"{len(seconds) / (time.perf_counter() - started):.0f}",
        f"{1000 * statistics.median(seconds):.0f}",
        f"{1000 * statistics.quantiles(seconds, n=100)[-1]:,.0f}",
        f"{largest_worker(server) / 1e6:,.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--messages", type=int, default=200, help="for each user")
    options = parser.parse_args()
    sources = [user for name, user in load(options.folder).items() if set_of(name) == SOURCE]
    texts = cycle([text for source in sources for text in texts_of(source)])
    questions = [asked["question"] for source in sources for asked in source["questions"]]
    os.environ |= {"COLDAGENT_API_KEY": KEY, "PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    with (
        servers.Redis() as redis,
        provider("instant_provider") as instant,
        coldagent(instant, redis, WORKERS, recall=RECALL) as server,
    ):
        with Agent.from_file(server.folder / "helper.json") as agent:
            for user in range(USERS):
                fill(agent, user, texts, options.messages)
        lines = [stage(server, questions, number) for number in range(STAGES)]
    print(table(["turns", "turns a second", "median, ms", "p99, ms", "a worker's MB"], lines))


if __name__ == "__main__":
    main()
