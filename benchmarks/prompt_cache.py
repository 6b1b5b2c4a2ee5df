"""What evict_to saves on a server with a prompt cache. See docs/long-conversations.md.

python -m benchmarks.prompt_cache FOLDER BASE_URL [--set NAME] [--live] [--chart FILE]

FOLDER is as benchmarks/conversations.py describes. BASE_URL is an OpenAI-compatible server that
reports cached tokens, such as llama.cpp's llama-server.
"""

import argparse
import time
import uuid
from itertools import accumulate, chain
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.conversations import as_messages, load, set_of, texts_of
from benchmarks.report import table
from coldagent import Agent

CACHED_PRICE = 0.1
WARM_UP, TURNS = 21, 33  # until the first cut, then three whole cycles
WINDOWS = {
    "sliding, 20 messages": {"max_messages": 20},
    "40 messages, evict_to 20": {"max_messages": 40, "evict_to": 20},
}


class Cost(NamedTuple):
    first_token_ms: float
    billed: float
    sent: int


def friend(base_url, memory, reply_tokens):
    model = {"model_name": "any", "base_url": base_url, "temperature": 0}
    # A new first line each time, or the server would answer from its cache of an earlier run.
    persona = f"Chat {uuid.uuid4().hex[:8]}. You are a good friend."
    return Agent(
        chat_model={**model, "max_tokens": reply_tokens}, chat_memory=memory, system_message=persona
    )


def ask(agent, text):
    started, stream = time.perf_counter(), agent.chat_stream(text)
    next(stream)
    waited = time.perf_counter() - started
    list(stream)
    usage = stream.response.usage
    billed = usage.input_tokens - (1 - CACHED_PRICE) * usage.cached_tokens
    return Cost(1000 * waited, billed, usage.input_tokens)


def replay_recorded(texts, base_url, memory):
    """Each reply gives way to the recorded one, so that every window sees the same transcript."""
    agent, costs = friend(base_url, memory, reply_tokens=4), []
    for turn in range(WARM_UP + TURNS):
        question, answer = texts[2 * turn : 2 * turn + 2]
        if turn >= WARM_UP:
            costs.append(ask(agent, question))
            agent.memory.undo()
        agent.memory.history().add_messages(as_messages([question, answer]))
    return costs


def replay_live(texts, base_url, memory):
    """The model's own replies stay in the history, and so in the server's cache."""
    agent = friend(base_url, memory, reply_tokens=40)
    return [ask(agent, question) for question in texts[::2][: WARM_UP + TURNS]][WARM_UP:]


def comparison(sliding, evicting):
    """Table cells, each the sliding window's figure, evict_to's, and their ratio."""
    figures = (median, "first_token_ms"), (mean, "first_token_ms"), (mean, "billed"), (mean, "sent")
    for average, field in figures:
        old, new = (average(getattr(cost, field) for cost in run) for run in (sliding, evicting))
        yield f"{old:,.0f} → {new:,.0f} ({old / new:.2f}x)"


def chart(runs, path):
    from matplotlib import pyplot

    figure, (each, total) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="tight")
    for name, costs, colour in zip(WINDOWS, runs, ("#9aa0a6", "#1a73e8"), strict=True):
        each.plot([cost.first_token_ms for cost in costs], color=colour)
        total.plot(list(accumulate(cost.billed for cost in costs)), color=colour, label=name)
    each.set(xlabel="turn", ylabel="ms to the first token", ylim=0)
    total.set(xlabel="turn", ylabel="billed input tokens, cumulative")
    total.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("base_url")
    parser.add_argument("--set", default="locomo", help="which of the folder's sets to replay")
    parser.add_argument("--live", action="store_true", help="keep the model's own replies")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    replay = replay_live if options.live else replay_recorded
    results = {
        name: [replay(texts_of(user), options.base_url, memory) for memory in WINDOWS.values()]
        for name, user in load(options.folder).items()
        if set_of(name) == options.set
    }
    if not results:
        parser.error(f"{options.folder} holds no {options.set}-*.json files.")
    results["all"] = [list(chain(*runs)) for runs in zip(*results.values(), strict=True)]
    header = ["per turn", "first token, median ms", "mean ms", "billed input", "tokens sent"]
    print(table(header, [[name, *comparison(*runs)] for name, runs in results.items()]))
    if options.chart:
        chart(results["all"], options.chart)


if __name__ == "__main__":
    main()
