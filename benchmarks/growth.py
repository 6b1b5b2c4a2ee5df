"""How a feature's cost grows with its input, through each interface. See docs/performance.md.

python -m benchmarks.growth [--only TEXT]
"""

import argparse
import asyncio
import gc
import statistics
import time
import uuid
from contextlib import ExitStack
from functools import partial

import httpx2
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage

from benchmarks.contenders import QUESTION, add
from benchmarks.instant_provider import ANSWER
from benchmarks.report import table
from coldagent import Agent
from coldagent.middleware import MemoryMiddleware
from coldagent.server import create_app
from coldagent.testing import tool_call
from harness import servers
from harness.faults import Forgetful

SAMPLES = 7


class Bench:
    """A bench makes agents on one store, and gives the ways to take a turn with one."""

    def __init__(self, store, loop):
        self.memory, self.run = {"persistent_store": store}, loop.run_until_complete

    def agent(self, reply=lambda prompt: ANSWER, memory=(), **keys):
        memory = {**self.memory, **dict(memory)}
        return Agent(chat_model=Forgetful(reply), chat_memory=memory, name=uuid.uuid4().hex, **keys)

    def ways(self, agent):
        def stream(*arguments, **options):
            return "".join(agent.chat_stream(*arguments, **options))

        def achat(*arguments, **options):
            return self.run(agent.achat(*arguments, **options))

        return {"sync": agent.chat, "async": achat, "stream": stream}


def exchanges(turns):
    pairs = ((HumanMessage(f"{n}. {QUESTION}"), AIMessage(ANSWER)) for n in range(turns))
    return [message for pair in pairs for message in pair]


def as_dicts(turns):
    roles = {"human": "user", "ai": "assistant"}
    return [{"role": roles[m.type], "content": m.content} for m in exchanges(turns)]


def resending(send, turns):
    """Each call sends the whole transcript, with one more turn than the last call."""
    transcript = as_dicts(turns)

    def turn():
        transcript.append({"role": "user", "content": f"{len(transcript)}. {QUESTION}"})
        send(transcript)
        transcript.append({"role": "assistant", "content": ANSWER})

    return turn


def tool_rounds(bench, rounds):
    def reply(prompt):
        done = next(n for n, m in enumerate(reversed(prompt)) if m.type == "human") // 2
        return tool_call("add", a=done, b=1) if done < rounds else ANSWER

    agent = bench.agent(reply, {"max_tokens": 8000}, tools=[add], max_tool_rounds=rounds)
    return {name: partial(way, QUESTION, name) for name, way in bench.ways(agent).items()}


def calls_in_a_round(bench, count):
    def reply(prompt):
        calls = [{"name": "add", "args": {"a": n, "b": 1}, "id": f"c{n}"} for n in range(count)]
        return ANSWER if prompt[-1].type == "tool" else AIMessage("", tool_calls=calls)

    agent = bench.agent(reply, {"max_tokens": 8000}, tools=[add])
    return {name: partial(way, QUESTION, name) for name, way in bench.ways(agent).items()}


def facts(bench, count):
    agent = bench.agent(memory={"learn": True, "max_tokens": 8000})
    for number in range(count):
        agent.memory.set_fact(f"topic {number}", QUESTION[:80], "ada")
    return {name: partial(way, QUESTION, "ada") for name, way in bench.ways(agent).items()}


def template(bench, count):
    agent = bench.agent(system_template="".join(f"{{{{context.v{n}}}}}\n" for n in range(count)))
    context = {f"v{n}": QUESTION for n in range(count)}
    ways = bench.ways(agent).items()
    return {name: partial(way, QUESTION, name, context=context) for name, way in ways}


def resent(bench, turns):
    ways = bench.ways(bench.agent(memory={"keep_messages": "all"})).items()
    return {name: resending(partial(way, user_id=name), turns) for name, way in ways}


def served(bench, turns):
    agent = bench.agent(memory={"keep_messages": "all"})
    transport = httpx2.ASGITransport(create_app(agent, api_key="key"))
    client = httpx2.AsyncClient(transport=transport, headers={"authorization": "Bearer key"})

    def send(transcript, stream):
        body = {"model": agent.name, "user": "ada", "messages": transcript, "stream": stream}
        posting = client.post("http://localhost/v1/chat/completions", json=body)
        bench.run(posting).raise_for_status()

    ways = {"async": False, "stream": True}
    return {name: resending(partial(send, stream=each), turns) for name, each in ways.items()}


def thread(bench, turns):
    """The state is passed on by hand, so that no checkpointer's own cost is counted."""
    middleware = MemoryMiddleware(bench.memory, keep_messages="all", name=uuid.uuid4().hex)
    graph = create_agent(Forgetful(lambda prompt: ANSWER), middleware=[middleware])
    states = {name: exchanges(turns) for name in ("sync", "async")}

    def turn(name):
        given = {"messages": [*states[name], HumanMessage(QUESTION)]}
        config = {"configurable": {"session_id": name, "thread_id": name}}
        if name == "sync":
            states[name] = graph.invoke(given, config)["messages"]
        else:
            states[name] = bench.run(graph.ainvoke(given, config))["messages"]

    return {name: partial(turn, name) for name in states}


def on_a_transcript(method, share):
    """Call a method of `memory` on the turns that lie after that share of a conversation."""

    def case(bench, size):
        memory = bench.agent(memory={"keep_messages": "all"}).memory
        for _ in range(0, size, 1000):
            memory.history("ada").add_messages(exchanges(500))
        ids = [turn.id for turn in memory.turns("ada")[int(share * size / 2) :]]

        def call(prefix):
            options = {"to": uuid.uuid4().hex} if method == "fork" else {}
            return getattr(memory, prefix + method)(ids.pop(0), "ada", **options)

        return {"sync": partial(call, ""), "async": lambda: bench.run(call("a"))}

    return case


CASES = [
    ("Tool rounds in a turn", tool_rounds, 1, 50),
    ("Calls in a round", calls_in_a_round, 1, 100),
    ("Facts", facts, 1, 50),
    ("Values in a template", template, 1, 200),
    ("Turns in a resent transcript", resent, 20, 2000),
    ("The same, served with no header", served, 20, 2000),
    ("Turns in a graph's thread", thread, 20, 2000),
    ("Messages, `delete` of a late turn", on_a_transcript("delete", 0.9), 1000, 100_000),
    ("Messages, `delete` of the first turn", on_a_transcript("delete", 0), 1000, 100_000),
    ("Messages, `fork` at the first turn", on_a_transcript("fork", 0), 1000, 100_000),
    ("Messages, `fork` at a late turn", on_a_transcript("fork", 0.9), 1000, 100_000),
]


def cpu_ms(work):
    """The median, after a first call. Slow work gets fewer samples."""
    work()
    gc.collect()
    gc.freeze()  # or it would pay to scan the benchmark's own data
    samples = []
    while len(samples) < SAMPLES and sum(samples) < 3:
        started = time.process_time()
        work()
        samples.append(time.process_time() - started)
    gc.unfreeze()
    milliseconds = 1000 * statistics.median(samples)
    return f"{milliseconds:,.{1 if milliseconds < 100 else 0}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this")
    only, lines = parser.parse_args().only, []
    with ExitStack() as stack:
        redis, runner = stack.enter_context(servers.Redis()), stack.enter_context(asyncio.Runner())
        bench = Bench(redis.url, runner.get_loop())
        for name, case, *sizes in (each for each in CASES if only in each[0]):
            cells = {"sync": [], "async": [], "stream": []}
            for size in sizes:
                for way, work in case(bench, size).items():
                    cells[way].append(cpu_ms(work))
                redis.do("FLUSHALL")
            lines.append([f"{name}: {sizes[0]:,} → {sizes[1]:,}", *map(" → ".join, cells.values())])
    print(table(["CPU, ms", "sync", "async", "stream"], lines))


if __name__ == "__main__":
    main()
