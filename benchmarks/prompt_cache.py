"""What evict_to saves on a server with a prompt cache. See docs/long-conversations.md.

python -m benchmarks.prompt_cache FOLDER BASE_URL [--chart FILE]

FOLDER is as for benchmarks.recall: one conversation's user messages are replayed. BASE_URL is an
OpenAI-compatible server that reports cached tokens, such as llama.cpp's llama-server.
"""

import argparse
import json
import statistics
import time
import uuid
from itertools import accumulate
from pathlib import Path

from benchmarks.report import table
from coldagent import Agent

CACHED_PRICE = 0.1
WARM_UP, TURNS = 21, 33  # until the first cut, then three whole cycles
WINDOWS = {
    "sliding, 20 messages": {"max_messages": 20},
    "40 messages, evict_to 20": {"max_messages": 40, "evict_to": 20},
}


def replay(texts, base_url, memory):
    model = {"model_name": "any", "base_url": base_url, "temperature": 0, "max_tokens": 40}
    # A new first line each time, or the server would answer from its cache of an earlier run.
    persona = f"Chat {uuid.uuid4().hex[:8]}. You are a good friend."
    agent = Agent(chat_model=model, chat_memory=memory, system_message=persona)
    turns = []
    for text in texts:
        started, stream = time.perf_counter(), agent.chat_stream(text)
        next(stream)
        first_token = time.perf_counter() - started
        list(stream)
        usage = stream.response.usage
        billed = usage.input_tokens - (1 - CACHED_PRICE) * usage.cached_tokens
        turns.append((1000 * first_token, billed, usage.input_tokens))
    return turns


def chart(results, path):
    from matplotlib import pyplot

    figure, (each, total) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="tight")
    for (name, turns), colour in zip(results.items(), ("#9aa0a6", "#1a73e8"), strict=True):
        each.plot([turn[0] for turn in turns], color=colour)
        total.plot(list(accumulate(turn[1] for turn in turns)), color=colour, label=name)
    each.set(xlabel="turn", ylabel="ms to the first token")
    total.set(xlabel="turn", ylabel="billed input tokens, cumulative")
    total.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("base_url")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    texts = json.loads(min(options.folder.glob("*.json")).read_bytes())["messages"][::2]
    results = {
        name: replay(texts[: WARM_UP + TURNS], options.base_url, memory)
        for name, memory in WINDOWS.items()
    }
    lines = []
    for name, turns in results.items():
        waits, billed, sent = zip(*turns[WARM_UP:], strict=True)
        figures = statistics.median(waits), *map(statistics.mean, (waits, billed, sent))
        lines.append([name, *(f"{figure:,.0f}" for figure in figures)])
    print(
        table(
            ["per turn", "first token, median ms", "mean ms", "billed input", "tokens sent"], lines
        )
    )
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
