"""Load and faults on real stores. The tests run them briefly, and the benchmarks at length."""

import asyncio
import itertools
import multiprocessing
import os
import random
import re
import resource
import signal
import sqlite3
import tempfile
import threading
import time
import uuid
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from coldagent import Agent, StoreError
from coldagent.testing import ScriptedChatModel, tool_call
from harness import servers
from harness.proxy import Proxy

HANG_SECONDS = 40
_USER = re.compile(r"\b(?:ada|bob|cy|parent|user\d+)\b")


class Forgetful(ScriptedChatModel):
    def _reply(self, messages, arguments):
        self.prompts.clear()  # or 10,000 prompts would stay in memory
        return super()._reply(messages, arguments)


def note(text: str) -> str:
    return text


def _reply(prompt):
    question = next(m.text for m in reversed(prompt) if m.type == "human")
    user = question.split()[0]
    named = {name for message in prompt for name in _USER.findall(message.text)}
    assert named == {user}, "another user's text was sent"
    return f"re: {question}" if prompt[-1].type == "tool" else tool_call("note", text=question)


def keeping_agent(url):
    """Each of its turns is four messages, and it keeps them all."""
    memory = {"persistent_store": url, "max_messages": 4, "keep_messages": "all"}
    return Agent(
        chat_model=Forgetful(_reply), chat_memory=memory, tools=[note], name=uuid.uuid4().hex
    )


def audit(agent, users, acknowledged):
    """Fails on a broken turn or one in the wrong place. Counts the turns stored and those lost."""
    found = Counter()
    for user in users:
        for turn in agent.memory.turns(user):
            texts = [str(message.text) for message in turn.messages]
            question, (call,) = texts[0], turn.calls
            assert question.split()[0] == user, "a turn in another user's conversation"
            assert call.arguments == {"text": question}, "a turn with another's call"
            if turn.status == "complete":
                assert texts == [question, "", question, f"re: {question}"], "a broken turn"
                found[question] += 1
    assert max(found.values(), default=1) == 1, "a turn was stored twice"
    return {"stored": len(found), "lost": len(set(acknowledged) - found.keys())}


def fork(work, *args):
    process = multiprocessing.get_context("fork").Process(target=work, args=args)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        process.start()
    return process


def join(processes, seconds):
    for process in processes:
        process.join(seconds)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def crowd(url, turns, users, processes=4, threads=8):
    """Forked processes share one agent, which was used before the fork."""
    names = [f"user{number}" for number in range(users)]
    questions = [f"{names[number % users]} {number}" for number in range(turns)]

    def work(share):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda question: agent.chat(question, question.split()[0]), share))

    with keeping_agent(url) as agent:
        agent.chat("parent first", "parent")
        random.Random(1).shuffle(questions)
        join([fork(work, questions[at::processes]) for at in range(processes)], 60 + turns / 5)
        return audit(agent, names, questions)


def kill_writers(url, times):
    chance, acknowledged = random.Random(2), []

    def write(round_, pipe):
        for number in range(10**6):
            agent.chat(question := f"ada {round_}.{number}", "ada")
            os.write(pipe, f"{question}\n".encode())

    with keeping_agent(url) as agent:
        for round_ in range(times):
            reading, writing = os.pipe()
            writer = fork(write, round_, writing)
            os.close(writing)
            with open(reading) as lines:
                acknowledged.append(lines.readline().strip())
                time.sleep(chance.uniform(0, 0.02))
                os.kill(writer.pid, signal.SIGKILL)
                acknowledged += lines.read().splitlines()
            writer.join()
        agent.chat("ada afterwards", "ada")
        return audit(agent, ["ada"], acknowledged)


def _paying_agent(url, ledger, retried):
    """Its tool appends a line to the ledger, which outlasts the process."""

    def note(text: str) -> str:
        os.write(ledger.fileno(), f"{text}\n".encode())
        return text

    def reply(prompt):
        """On a retry it repeats its call, as a model that had lost track would."""
        asked = max(at for at, message in enumerate(prompt) if message.type == "human")
        question = prompt[asked].text
        is_retrying = question in retried
        retried.discard(question)
        if is_retrying or asked == len(prompt) - 1:
            return {**tool_call("note", text=question), "id": "call_0"}
        return f"re: {question}"

    memory = {"persistent_store": url, "max_messages": 4, "keep_messages": "all"}
    return Agent(
        chat_model=Forgetful(reply), chat_memory=memory, tools=[note], name=uuid.uuid4().hex
    )


def _runs(agent, ledger, retries):
    ledger.seek(0)
    runs, turns = Counter(ledger.read().splitlines()), agent.memory.turns("ada")
    assert {turn.status for turn in turns} == {"complete"}, "a retry left its turn unfinished"
    asked = Counter(turn.messages[0].text for turn in turns)
    return {
        "retries": retries,
        "unknown": sum(call.state == "started" for turn in turns for call in turn.calls),
        "runs doubled": runs.total() - len(runs),
        "turns doubled": asked.total() - len(asked),
    }


def kill_and_retry(url, times):
    """Each kill cuts a turn short. Unless the store has its answer, the question is asked again."""
    chance, retries = random.Random(3), 0

    def write(round_, pipe):
        for number in range(10**6):
            os.write(pipe, f"{(question := f'ada {round_}.{number}')}\n".encode())
            agent.chat(question, "ada")

    with (
        tempfile.TemporaryFile("a+") as ledger,
        _paying_agent(url, ledger, again := set()) as agent,
    ):
        for round_ in range(times):
            reading, writing = os.pipe()
            writer = fork(write, round_, writing)
            os.close(writing)
            with open(reading) as lines:
                begun = [lines.readline(), lines.readline()]
                time.sleep(chance.uniform(0, 0.02))
                os.kill(writer.pid, signal.SIGKILL)
                question = [*begun, *lines][-1].strip()
            writer.join()
            time.sleep(0.02)  # the server may still be applying the last write that it was sent
            (latest,) = agent.memory.turns("ada", limit=1)
            if (latest.messages[0].text, latest.status) != (question, "complete"):
                retries += 1
                again.add(question)
                agent.chat(question, "ada")
        return _runs(agent, ledger, retries)


def time_out_and_retry(url, times):
    """`asyncio.wait_for` ends that many turns at a random moment, and each is asked again."""
    chance = random.Random(4)

    async def main():
        seconds, timeouts = 0.01, 0
        for number in itertools.count():
            question, started = f"ada {number}", time.perf_counter()
            try:
                await asyncio.wait_for(
                    agent.achat(question, "ada"), chance.uniform(0, 1.2) * seconds
                )
                seconds = time.perf_counter() - started
            except TimeoutError:
                again.add(question)
                await agent.achat(question, "ada")
                seconds, timeouts = 1.02 * seconds, timeouts + 1
            if timeouts == times:
                return

    with (
        tempfile.TemporaryFile("a+") as ledger,
        _paying_agent(url, ledger, again := set()) as agent,
    ):
        asyncio.run(main())
        return _runs(agent, ledger, times)


class Load:
    """Threads that keep taking turns while something goes wrong."""

    def __init__(self, agent):
        self.agent, self.acknowledged, self.failures, self.slowest = agent, [], 0, 0
        self.stopping = threading.Event()

    def write(self, user):
        while not self.stopping.wait(0.002):
            question, started = f"{user} {uuid.uuid4().hex}", time.monotonic()
            try:
                self.agent.chat(question, user)
                self.acknowledged.append(question)
            except StoreError:
                self.failures += 1
            self.slowest = max(self.slowest, time.monotonic() - started)

    def wait_for_turns(self):
        goal = len(self.acknowledged) + 12
        servers.wait_until(lambda: len(self.acknowledged) >= goal, HANG_SECONDS)

    @contextmanager
    def until_it_fails(self):
        before = self.failures
        yield
        servers.wait_until(lambda: self.failures > before, HANG_SECONDS)


def under_load(url, disturb, times):
    users = ["ada", "bob", "cy"]
    with keeping_agent(url) as agent, ThreadPoolExecutor() as pool:
        load = Load(agent)
        writers = [pool.submit(load.write, user) for user in users]
        try:
            load.wait_for_turns()
            for _ in range(times):
                disturb(load)
                load.wait_for_turns()
        finally:
            load.stopping.set()
            for writer in writers:
                writer.result(HANG_SECONDS)  # raises whatever was not a StoreError
        figures = {"failures": load.failures, "slowest": round(load.slowest, 1)}
        return audit(agent, users, load.acknowledged) | figures


def _server_fault(kind, start, end, *options):
    def scenario(times):
        def disturb(load):
            with load.until_it_fails():
                start(server)
            end(server)

        with kind(*options) as server:
            return under_load(server.url, disturb, times)

    return scenario


_redis_fault = partial(_server_fault, servers.Redis)
postgres_restart = _server_fault(servers.Postgres, servers.Postgres.kill, servers.Postgres.start)
redis_restart = _redis_fault(
    servers.Redis.kill, servers.Redis.start, "--appendonly", "yes", "--appendfsync", "always"
)
redis_full = _redis_fault(
    lambda server: server.do("CONFIG", "SET", "maxmemory", 1),
    lambda server: server.do("CONFIG", "SET", "maxmemory", 0),
)
redis_frozen = _redis_fault(
    lambda server: server.process.send_signal(signal.SIGSTOP),
    lambda server: server.process.send_signal(signal.SIGCONT),
)


def redis_read_only(times):
    def disturb(load):
        with load.until_it_fails():
            server.do("REPLICAOF", "127.0.0.1", silent.port)
        server.do("REPLICAOF", "NO", "ONE")

    # Memcached stands in for a master that never completes a sync.
    with servers.Redis() as server, servers.Memcached() as silent:
        return under_load(server.url, disturb, times)


def redis_failover(times):
    def once():
        with servers.sentinel() as (url, master, _):
            return under_load(url, lambda load: master.kill() or time.sleep(0.1), 1)

    runs = [once() for _ in range(times)]
    return {key: (max if key == "slowest" else sum)(run[key] for run in runs) for key in runs[0]}


def redis_resharded(times):
    """Each time, every user's slot moves to another node; at first, to one that had none."""

    def disturb(load):
        slots = {slot for node in nodes for slot in slots_on(node)}
        for number, slot in enumerate(slots):
            (source,) = (node for node in nodes if slot in slots_on(node))
            target = nodes[0 if source is nodes[-1] else -1]
            servers.move_slot(nodes, slot, source, target, pause=0.1 if number else 1.5)
        for node in nodes:  # a key on a node that does not own its slot would be redirected
            assert all(node.do("EXISTS", key) for key in node.do("KEYS", "*"))

    def slots_on(node):
        return {node.do("CLUSTER", "KEYSLOT", key) for key in node.do("KEYS", "*")}

    with servers.cluster(spare=1) as (url, nodes):
        result = under_load(url, disturb, times)
        keys = [key.decode() for node in nodes for key in node.do("KEYS", "*")]
        name = keys[0].partition("{")[2].partition(":")[0]
        with Agent(chat_model=Forgetful([]), chat_memory={"persistent_store": url}, name=name) as a:
            for user in "ada", "bob", "cy":
                a.memory.forget(user)
        assert all(b":forgotten:" in key for node in nodes for key in node.do("KEYS", "*"))
        return result


def _lost_replies(kind):
    def scenario(times):
        def disturb(load):
            cuts, proxy.cut_after = proxy.cuts, b'"step"'
            servers.wait_until(lambda: proxy.cuts > cuts)

        with kind() as server, Proxy(server.port) as proxy:
            return under_load(server.url.replace(str(server.port), str(proxy.port)), disturb, times)

    return scenario


redis_lost_reply = _lost_replies(servers.Redis)
postgres_lost_reply = _lost_replies(servers.Postgres)
memcached_lost_reply = _lost_replies(servers.Memcached)


def sqlite_locked(times):
    def hold(load):
        with closing(sqlite3.connect(path, timeout=30)) as other:
            with load.until_it_fails():
                other.execute("BEGIN EXCLUSIVE")
            other.rollback()

    path = os.path.abspath(f"{uuid.uuid4().hex}.db")
    return under_load(f"sqlite:///{path}", hold, times)


def sqlite_full(times):
    """In a child process, whose files are forbidden to grow."""

    def disturb(load):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with load.until_it_fails():
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    reading, writing = multiprocessing.Pipe(duplex=False)
    url = f"sqlite:///{uuid.uuid4().hex}.db"
    with reading, writing:
        join([fork(lambda: writing.send(under_load(url, disturb, times)))], HANG_SECONDS * times)
        return reading.recv()


FAULTS = {
    "Redis killed and restarted from its append-only file": redis_restart,
    "Redis full": redis_full,
    "Redis read-only": redis_read_only,
    "Redis frozen": redis_frozen,
    "Redis master killed, Sentinel fails over": redis_failover,
    "Redis Cluster resharded": redis_resharded,
    "Redis connection cut between write and reply": redis_lost_reply,
    "Memcached connection cut between write and reply": memcached_lost_reply,
    "PostgreSQL crashed and restarted": postgres_restart,
    "PostgreSQL connection cut between write and reply": postgres_lost_reply,
    "SQLite locked by another program": sqlite_locked,
    "SQLite's file cannot grow": sqlite_full,
}
