"""Many streams at once, and server CPU beside LiteLLM's proxy. See docs/serving.md.

python -m benchmarks.serve [--litellm PROGRAM] [--only streams|cpu]
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import instant_provider
from benchmarks.report import table
from coldagent import Agent
from harness import servers

STREAMS, STREAMED_TURNS = 500, 4
ROUNDS, CHATS, TURNS = 3, 3, 8
PATH = "/v1/chat/completions"
TLS = httpx.create_ssl_context()  # or each client would load the certificates
KEY = f"sk-{uuid.uuid4().hex}{uuid.uuid4().hex}"


class Service(servers.Server):
    """A service is a server that stops its own workers when it is asked to stop."""

    def kill(self):
        self.process.terminate()
        self.process.wait()

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Case(NamedTuple):
    """A case is one way to ask one server."""

    server: Service
    streams: bool
    names_conversation: bool


def provider(module, *arguments):
    server = servers.Server()
    server.command = [sys.executable, "-m", f"benchmarks.{module}", server.port, *arguments]
    return server


def endpoint(provider):
    return {"base_url": f"http://127.0.0.1:{provider.port}/v1", "api_key": "none"}


def coldagent(provider, redis, workers, **memory):
    keys = {
        "name": "helper",
        "chat_model": {"provider": "openai", "model_name": "gpt-4o-mini", **endpoint(provider)},
        "chat_memory": {"max_messages": 20, "persistent_store": redis.url, **memory},
    }
    server = Service()
    (server.folder / "helper.json").write_text(json.dumps(keys))
    server.command = [sys.executable, "-m", "coldagent", "serve", "helper.json"]
    server.command += ["--port", server.port, "--workers", workers]
    return server


def litellm(program, provider):
    model = {"model": "openai/gpt-4o-mini", "api_base": endpoint(provider)["base_url"]}
    config = {
        "model_list": [{"model_name": "helper", "litellm_params": {**model, "api_key": "none"}}],
        "litellm_settings": {"telemetry": False},
    }
    server = Service()
    (server.folder / "litellm.yaml").write_text(json.dumps(config))
    server.command = [program, "--config", "litellm.yaml", "--host", "127.0.0.1"]
    server.command += ["--port", server.port]
    return server


class Chat:
    """A chat is a client that sends its whole transcript, as front ends do."""

    def __init__(self, user, streams, names_conversation):
        self.messages = []
        self.body = {"model": "helper", "user": user, "stream": streams}
        self.headers = {"x-conversation-id": uuid.uuid4().hex} if names_conversation else {}

    async def say(self, client, text):
        self.messages.append({"role": "user", "content": text})
        body = {**self.body, "messages": self.messages}
        response = await client.post(PATH, json=body, headers=self.headers)
        response.raise_for_status()
        if self.body["stream"]:
            *events, last = response.text.strip().split("\n\n")
            assert last == "data: [DONE]", last
            choices = [c for each in events for c in json.loads(each[6:])["choices"]]
            reply = "".join(choice["delta"].get("content") or "" for choice in choices)
        else:
            reply = response.json()["choices"][0]["message"]["content"]
        self.messages.append({"role": "assistant", "content": reply})
        return reply


def client_of(server):
    url, headers = f"http://127.0.0.1:{server.port}", {"authorization": f"Bearer {KEY}"}
    return httpx.AsyncClient(
        base_url=url, headers=headers, timeout=120, verify=TLS, trust_env=False
    )


async def hold_streams(server):
    """Each user has two chats at once, and only one of them names its conversation."""

    async def play(number):
        chat, said = Chat(f"user-{number // 2}", True, number % 2), []
        for turn in range(STREAMED_TURNS):
            said.append(f"chat-{number}-turn-{turn}")
            async with client_of(server) as client:  # a new connection can reach either worker
                reply = await chat.say(client, said[-1])
            assert reply == " ".join(["Heard", *said]), reply
        return chat

    return await asyncio.gather(*map(play, range(STREAMS)))


def many_streams(redis):
    with provider("gated_provider", STREAMS) as gated, coldagent(gated, redis, 2) as server:
        chats = asyncio.run(hold_streams(server))
        with Agent.from_file(server.folder / "helper.json") as agent:
            stored = [
                (user, [m.text for turn in agent.memory.turns(user, name) for m in turn.messages])
                for user in {chat.body["user"] for chat in chats}
                for name in agent.memory.conversations(user)
            ]
    wanted = [(chat.body["user"], [m["content"] for m in chat.messages]) for chat in chats]
    assert sorted(stored) == sorted(wanted), "the store differs from the clients' transcripts"
    turns = sum(len(texts) // 2 for _, texts in stored)
    print(f"{STREAMS} streams at once: {turns:,} turns, stored in {len(stored)} conversations.\n")


async def cpu_ms(case, chats, turns):
    """Server CPU per request, while one user takes turns in several chats."""
    user = uuid.uuid4().hex
    playing = [Chat(user, case.streams, case.names_conversation) for _ in range(chats)]
    async with client_of(case.server) as client:
        before = case.server.cpu_seconds()
        for turn in range(turns):
            for number, chat in enumerate(playing):
                reply = await chat.say(client, f"How do I cook bean dish {number}.{turn}?")
                assert reply.strip() == instant_provider.ANSWER.strip(), reply
        await asyncio.sleep(0.1)  # for work that a server does after its reply
    return 1000 * (case.server.cpu_seconds() - before) / (chats * turns)


def cpu(redis, program):
    with ExitStack() as stack:
        instant = stack.enter_context(provider("instant_provider"))
        ours = stack.enter_context(coldagent(instant, redis, 1))
        theirs = stack.enter_context(litellm(program, instant))
        columns = [(theirs, False), (ours, True), (ours, False)]
        rows = {
            name: [Case(server, streams, named) for server, named in columns]
            for name, streams in (("Not streamed", False), ("Streamed", True))
        }
        samples = {case: [] for row in rows.values() for case in row}
        for case in samples:
            asyncio.run(cpu_ms(case, 1, 3))  # to warm up
        for round_ in range(ROUNDS):
            for case in random.Random(round_).sample(list(samples), len(samples)):
                chats = CHATS if case.streams else 4 * CHATS  # the CPU clock counts in 10 ms
                samples[case].append(asyncio.run(cpu_ms(case, chats, TURNS)))
    lines = []
    for name, row in rows.items():
        peer, *own = (statistics.median(samples[case]) for case in row)
        lines.append([name, f"{peer:.1f}", *(f"{ms:.1f} ({ms / peer:.0%})" for ms in own)])
    header = ["CPU ms per request", "LiteLLM", "With a conversation header", "Without"]
    print(table(header, lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", default="litellm", help="the path of LiteLLM's program")
    parser.add_argument("--only", choices=["streams", "cpu"])
    options = parser.parse_args()
    os.environ |= {
        "COLDAGENT_API_KEY": KEY,
        "LITELLM_MASTER_KEY": KEY,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "PYTHONPATH": str(Path(__file__).resolve().parent.parent),
    }
    with servers.Redis() as redis:
        if options.only != "cpu":
            many_streams(redis)
        if options.only != "streams":
            cpu(redis, options.litellm)


if __name__ == "__main__":
    main()
