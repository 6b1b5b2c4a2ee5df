"""Client CPU and wall time per turn, beside the peers. See docs/performance.md.

python -m benchmarks.overhead [--only TEXT] [--chart FILE]
"""

import argparse
import asyncio
import contextlib
import gc
import os
import random
import statistics
import sys
import uuid
import warnings
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

from benchmarks import instant_provider
from benchmarks.contenders import CONTENDERS, PEERS, Bare, ColdAgent, Setup, Stock
from benchmarks.reliability import every_store
from benchmarks.report import table
from benchmarks.rows import cold_start, rows
from harness import servers
from harness.proxy import Proxy


def measure(row, base):
    """Each contender's samples. They play in rounds, in a new order each time."""
    setup = replace(base, **row.setup)
    kinds = [kind for kind in CONTENDERS if hasattr(kind, row.needs)]
    contenders = [kind(setup) for kind in kinds if not (setup.tools and kind is Stock)]
    if "max_tokens" in setup.memory:
        contenders.append(ColdAgent(replace(setup, memory={})))
        contenders[-1].name = "message window"
    samples, users = {contender.name: [] for contender in contenders}, {}
    for round_ in range(row.rounds):
        for contender in random.Random(round_).sample(contenders, len(contenders)):
            # The stock recipe slows as its list grows, so it gets a new user where that is cheap.
            if contender not in users or (
                type(contender) is Stock and row.users == 1 and not row.age
            ):
                users[contender] = warmed_up(contender, row)
                gc.collect()
                gc.freeze()  # or everyone would pay to scan the other libraries' objects
            samples[contender.name] += row.play(contender, users[contender] * row.turns)
    for contender in contenders:
        contender.close()
    gc.unfreeze()
    return samples


def warmed_up(contender, row):
    setup, users = contender.setup, [uuid.uuid4().hex for _ in range(row.users)]
    for user in users:
        contender.load(user, row.age or setup.window // 2)
    if row.play is not cold_start:
        row.play(contender, users * (6 if setup.tools else 1))
        with urlopen(setup.url) as last_request:
            sent, wanted = int(last_request.read()), setup.window + (3 if setup.tools else 1)
        assert sent == wanted, f"{row.name}: {contender.name} sent {sent} messages, not {wanted}"
    return users


def redis_use(base, redis):
    lines = []
    for kind in ColdAgent, PEERS[0], Stock:
        redis.do("FLUSHALL")
        with Proxy(redis.port) as proxy:
            contender = kind(replace(base, redis_url=f"redis://127.0.0.1:{proxy.port}"))
            sizes = []
            for turns in 20, 180:
                before = proxy.round_trips
                for _ in range(turns):
                    contender.chat("ada")
                sizes.append(
                    sum(
                        redis.do("MEMORY USAGE", key, "SAMPLES", 0) for key in redis.do("KEYS", "*")
                    )
                )
            lines.append(
                [
                    kind.name,
                    f"{(proxy.round_trips - before) / turns:.1f}",
                    *(f"{size:,}" for size in sizes),
                ]
            )
            contender.close()
    return table(["", "round trips per turn", "bytes at turn 20", "bytes at turn 200"], lines)


def milliseconds(seconds):
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def cpu(samples):
    return statistics.median(sample[0] for sample in samples)


def spread(samples, column):
    values = sorted(sample[column] for sample in samples)
    return " / ".join(
        map(milliseconds, (statistics.median(values), values[len(values) * 99 // 100]))
    )


def fastest_peer(samples):
    return min(
        (kind.name for kind in PEERS if kind.name in samples), key=lambda name: cpu(samples[name])
    )


def report(results):
    names = [kind.name for kind in CONTENDERS]
    medians, spreads, windows = [], [], []
    for row, samples in results.items():
        ours, best = samples[ColdAgent.name], samples[fastest_peer(samples)]
        figures = [milliseconds(cpu(samples[name])) if name in samples else "" for name in names]
        medians.append(
            [
                row,
                *figures,
                f"{cpu(ours) / cpu(samples[Bare.name]):.2f}",
                f"{cpu(best) / cpu(ours):.1f}",
            ]
        )
        spreads.append([row, *(spread(each, column) for column in (0, 1) for each in (ours, best))])
        if same := samples.get("message window"):
            windows.append(f"{row}: {cpu(ours) / cpu(same):.2f} times the message window's CPU.")
    print("Median client CPU per turn, in ms:\n")
    print(table(["", *names, "÷ bare", "best peer ÷"], medians))
    print("Median / p99, in ms:\n")
    print(
        table(["", "coldagent CPU", "best peer CPU", "coldagent wall", "best peer wall"], spreads)
    )
    print(*windows, "", sep="\n")


def chart(results, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.32 * len(results) + 1), layout="tight")
    series = ("coldagent", "#1a73e8", -0.2), ("fastest peer", "#9aa0a6", 0.2)
    for label, colour, shift in series:
        ratios = [
            cpu(each.get(label) or each[fastest_peer(each)]) / cpu(each[Bare.name])
            for each in results.values()
        ]
        axes.barh([at + shift for at in range(len(ratios))], ratios, 0.4, color=colour, label=label)
    axes.set_yticks(range(len(results)), [row.replace("`", "") for row in results])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xlabel="client CPU per turn, as a multiple of the bare ChatOpenAI call",
        ylim=(len(results) - 0.4, -0.6),
    )
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", help="run the rows whose name holds this")
    parser.add_argument("--chart", type=lambda path: Path(path).resolve())
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ |= {"FASTMCP_CHECK_FOR_UPDATES": "off", "PYDANTIC_AI_NO_BANNER": "1"}
    provider = servers.Server()
    provider.command = [sys.executable, instant_provider.__file__, provider.port]
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        redis, stores = enter(servers.Redis()), enter(every_store())
        del stores["Redis"]  # the rows that vary something else use `redis`
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        base = Setup(f"http://127.0.0.1:{enter(provider).port}/v1", redis.url, loop)
        results = {}
        for row in rows(stores):
            if not options.only or any(text in row.name for text in options.only):
                print(row.name, file=sys.stderr)
                results[row.name] = measure(row, base)
                redis.do("FLUSHALL")
        report(results)
        print(redis_use(base, redis))
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
