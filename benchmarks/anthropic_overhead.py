"""Client CPU per turn with Anthropic's client. See docs/performance.md.

python -m benchmarks.anthropic_overhead
"""

import asyncio
import gc
import os
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

from benchmarks.contenders import Bare, ColdAgent, PydanticAi, Setup
from benchmarks.overhead import cpu, milliseconds
from benchmarks.report import table
from benchmarks.rows import astream, awaited, chat, stream
from coldagent import ChatModel
from harness import servers

MODEL, MAX_TOKENS, ROUNDS, TURNS = "claude-haiku-4-5", 1024, 10, 5
ROWS = [
    ("`chat`, 20 messages", 20, "chat", chat),
    ("`chat`, 200 messages", 200, "chat", chat),
    ("stream", 20, "stream", stream),
    ("async stream", 20, "astream", awaited(astream)),
]


class BareAnthropic(Bare):
    def connect(self):
        from langchain_anthropic import ChatAnthropic

        super().connect()
        self.runnable = ChatAnthropic(
            model=MODEL, base_url=self.setup.url, api_key="none", max_tokens=MAX_TOKENS
        )


class ColdAgentAnthropic(ColdAgent):
    def connect(self):
        super().connect()
        self.model = ChatModel(
            provider="anthropic",
            model_name=MODEL,
            base_url=self.setup.url,
            api_key="none",
            max_tokens=MAX_TOKENS,
        )


class PydanticAiAnthropic(PydanticAi):
    def connect(self):
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        super().connect()
        provider = AnthropicProvider(base_url=self.setup.url, api_key="none")
        self.closers.append(provider.client.close)
        self.model = AnthropicModel(MODEL, provider=provider, settings={"max_tokens": MAX_TOKENS})


KINDS = BareAnthropic, ColdAgentAnthropic, PydanticAiAnthropic


def medians(setup, needs, play):
    """The contenders play in turn, so that a busy machine slows them alike."""
    samples, user = {kind(setup): [] for kind in KINDS if hasattr(kind, needs)}, uuid.uuid4().hex
    for contender in samples:
        contender.load(user, setup.window // 2)
        play(contender, [user] * 2)
        with urlopen(setup.url) as last_request:
            assert int(last_request.read()) == setup.window + 1, contender.name
    gc.collect()
    gc.freeze()  # or everyone would pay to scan the other libraries' objects
    for _ in range(ROUNDS):
        for contender, taken in samples.items():
            taken += play(contender, [user] * TURNS)
    for contender in samples:
        contender.close()
    return list(map(cpu, samples.values()))


def main():
    os.environ |= {"PYDANTIC_AI_NO_BANNER": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    provider, lines = servers.Server(), []
    provider.command = [sys.executable, "-m", "benchmarks.instant_anthropic", provider.port]
    with provider, servers.Redis() as redis:
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        base = Setup(f"http://127.0.0.1:{provider.port}", redis.url, loop)
        for name, window, needs, play in ROWS:
            bare, ours, *peer = medians(replace(base, window=window), needs, play)
            theirs = [milliseconds(peer[0]), f"{peer[0] / ours:.1f}"] if peer else ["", ""]
            lines.append([name, *map(milliseconds, (bare, ours)), f"{ours / bare:.2f}", *theirs])
    print(table(["CPU, ms", "bare", "coldagent", "÷ bare", "Pydantic AI", "÷ coldagent"], lines))


if __name__ == "__main__":
    main()
