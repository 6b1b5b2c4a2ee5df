"""coldagent, its peers and the bare model call behind one interface.

Each imports its library only when it is built, so that a cold start loads nothing else.
"""

import asyncio
import sys
import time
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from benchmarks.instant_provider import ANSWER

MODEL, PERSONA = "gpt-4o-mini", "Be concise."
QUESTION = (
    "Could you tell me a little more about how that works in practice, please? I am cooking for "
    "six on Sunday, and I have never used dried beans before."
)
MCP_COMMAND = {
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("adding_server.py"))],
}


@dataclass
class Setup:
    url: str
    redis_url: str
    loop: asyncio.AbstractEventLoop
    window: int = 20
    """Messages of history in each prompt."""
    question: str = QUESTION
    tools: str | None = None
    """"python" or "mcp"."""
    memory: dict = field(default_factory=dict)
    """What coldagent's chat_memory has beyond, or in place of, Redis and a message window."""
    is_traced: bool = False
    """Whether each library reports its runs, in its own way, to a listener that drops them."""


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def chat_openai(contender):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=contender.setup.url, api_key="none", stream_usage=True)
    # Otherwise the collector would close its connections in the middle of a later row.
    contender.closers.append(model.root_async_client.close)
    return model


def past(setup, turns):
    from langchain_core.messages import AIMessage, HumanMessage

    return [m for _ in range(turns) for m in (HumanMessage(setup.question), AIMessage(ANSWER))]


def mcp_tools(setup):
    """LangChain's MCP tools on one open connection, and a coroutine function that closes it."""
    with warnings.catch_warnings(action="ignore"):
        from langchain.mcp import MCPAdapter
    from fastmcp.client.transports import StdioTransport

    adapter = MCPAdapter(StdioTransport(**MCP_COMMAND))
    setup.loop.run_until_complete(adapter.__aenter__())
    return setup.loop.run_until_complete(adapter.list_tools()), adapter.client.close


class Contender:
    """A method that is missing is an interface that the library does not have."""

    def __init__(self, setup):
        self.setup, self.question = setup, setup.question
        self.closers = []
        self.connect()
        self.build()

    def connect(self):
        """Make what an app would keep between requests: clients and pools."""

    def build(self):
        """Make the agent."""

    def close(self):
        for close in self.closers:
            if closing := close():
                self.setup.loop.run_until_complete(closing)


class RunnableContender(Contender):
    @cached_property
    def tracing(self):
        from langchain_core.callbacks import BaseCallbackHandler

        class Listener(BaseCallbackHandler):
            run_inline = True  # as LangSmith's tracer does

            def on_chat_model_start(self, *args, **kwargs):
                pass

        return {"callbacks": [Listener()]} if self.setup.is_traced else {}

    def config(self, user):
        return {"configurable": {"session_id": user, "thread_id": user}, **self.tracing}

    def chat(self, user):
        return self.runnable.invoke(self.input(), self.config(user))

    async def achat(self, user):
        return await self.runnable.ainvoke(self.input(), self.config(user))

    def stream(self, user):
        return (chunk.content for chunk in self.runnable.stream(self.input(), self.config(user)))

    async def astream(self, user):
        async for chunk in self.runnable.astream(self.input(), self.config(user)):
            yield chunk.content

    invoke = chat

    def batch(self, users):
        return self.runnable.batch([self.input() for _ in users], list(map(self.config, users)))


class Bare(RunnableContender):
    """The floor: LangChain's model call with a fixed prompt, and for tools the least loop."""

    name = "bare"

    def connect(self):
        from langchain_core.messages import HumanMessage, SystemMessage
        from langchain_core.tools import tool

        self.runnable, self.tool = chat_openai(self), None
        history = past(self.setup, self.setup.window // 2)
        self.prompt = [SystemMessage(PERSONA), *history, HumanMessage(self.question)]
        if self.setup.tools == "mcp":
            (self.tool,), close = mcp_tools(self.setup)
            self.closers.append(close)
        elif self.setup.tools:
            self.tool = tool(add)
        if self.tool:
            self.runnable = self.runnable.bind_tools([self.tool])

    def load(self, user, turns):
        pass

    def input(self):
        return self.prompt

    def config(self, user):
        return self.tracing

    def chat(self, user):
        reply = self.runnable.invoke(self.prompt, self.tracing)
        if self.tool:
            result = self.tool.invoke(reply.tool_calls[0], self.tracing)
            self.runnable.invoke([*self.prompt, reply, result], self.tracing)

    async def achat(self, user):
        reply = await self.runnable.ainvoke(self.prompt, self.tracing)
        if self.tool:
            result = await self.tool.ainvoke(reply.tool_calls[0], self.tracing)
            await self.runnable.ainvoke([*self.prompt, reply, result], self.tracing)


class ColdAgent(RunnableContender):
    name = "coldagent"

    def connect(self):
        from coldagent import ChatModel

        self.model = ChatModel(model_name=MODEL, base_url=self.setup.url)
        self.closers.append(lambda: self.runnable.close())

    def build(self):
        from coldagent import Agent

        memory = {"persistent_store": self.setup.redis_url, **self.setup.memory}
        if "max_tokens" not in memory:
            memory["max_messages"] = self.setup.window
        tools = {None: [], "python": [add], "mcp": [{"mcp_client": {"transport": MCP_COMMAND}}]}
        self.runnable = Agent(
            chat_model=self.model,
            chat_memory=memory,
            system_message=PERSONA,
            tools=tools[self.setup.tools],
        )

    def load(self, user, turns):
        filled = min(turns, self.setup.window // 2)
        self.runnable.memory.history(user).add_messages(past(self.setup, filled))
        for _ in range(turns - filled):
            self.chat(user)

    def input(self):
        return self.question

    def chat(self, user):
        return self.runnable.chat(self.question, user, config=self.tracing)

    async def achat(self, user):
        return await self.runnable.achat(self.question, user, config=self.tracing)

    def stream(self, user):
        return self.runnable.chat_stream(self.question, user, config=self.tracing)

    def astream(self, user):
        return self.runnable.achat_stream(self.question, user, config=self.tracing)


class Stock(RunnableContender):
    """RunnableWithMessageHistory, trim_messages and RedisChatMessageHistory, as shipped."""

    name = "stock"

    def connect(self):
        self.model = chat_openai(self)

    def build(self):
        from langchain_community.chat_message_histories import RedisChatMessageHistory
        from langchain_core.messages import trim_messages
        from langchain_core.prompts import ChatPromptTemplate
        from langchain_core.runnables.history import RunnableWithMessageHistory

        warnings.filterwarnings("ignore", "RunnableWithMessageHistory is deprecated")
        self.history = lambda session_id: RedisChatMessageHistory(session_id, self.setup.redis_url)
        prompt = ChatPromptTemplate([("system", PERSONA), ("placeholder", "{past}"), "{question}"])
        trim = trim_messages(
            max_tokens=self.setup.window + 2,
            token_counter=len,
            include_system=True,
            start_on="human",
        )
        self.runnable = RunnableWithMessageHistory(
            prompt | trim | self.model,
            self.history,
            input_messages_key="question",
            history_messages_key="past",
        )

    def load(self, user, turns):
        self.history(user).add_messages(past(self.setup, turns))

    def input(self):
        return {"question": self.question}


class CreateAgent(RunnableContender):
    """LangChain's create_agent, with an in-memory checkpointer and trimming middleware."""

    name = "create_agent"

    def connect(self):
        from langgraph.checkpoint.memory import InMemorySaver

        self.model, self.saver = chat_openai(self), InMemorySaver()
        self.tools = [add] if self.setup.tools else []
        if self.setup.tools == "mcp":
            self.tools, close = mcp_tools(self.setup)
            self.closers.append(close)

    def build(self):
        from langchain.agents import create_agent
        from langchain.agents.middleware import before_agent
        from langchain_core.messages import RemoveMessage

        @before_agent
        def trim(state, runtime):
            old = state["messages"][: -self.setup.window - 1]
            return {"messages": [RemoveMessage(message.id) for message in old]}

        self.runnable = create_agent(
            self.model,
            self.tools,
            system_prompt=PERSONA,
            middleware=[trim],
            checkpointer=self.saver,
        )

    def load(self, user, turns):
        history = past(self.setup, min(turns, self.setup.window // 2))
        self.runnable.update_state(self.config(user), {"messages": history}, "model")

    def input(self):
        return {"messages": [self.question]}

    def stream(self, user):
        pieces = self.runnable.stream(self.input(), self.config(user), stream_mode="messages")
        return (chunk.content for chunk, _ in pieces)

    async def astream(self, user):
        pieces = self.runnable.astream(self.input(), self.config(user), stream_mode="messages")
        async for chunk, _ in pieces:
            yield chunk.content


class AgentsSdk(Contender):
    """OpenAI's Agents SDK, with its RedisSession or SQLiteSession."""

    name = "Agents SDK"

    def connect(self):
        import agents
        import openai
        import redis.asyncio

        class Listener(agents.TracingProcessor):
            def drop(self, *args):
                pass

            on_trace_start = on_trace_end = on_span_start = on_span_end = drop
            shutdown = force_flush = drop

        agents.set_trace_processors([Listener()])  # in place of the one that uploads
        agents.set_tracing_disabled(not self.setup.is_traced)
        self.sdk, self.sessions = agents, {}
        client = openai.AsyncOpenAI(base_url=self.setup.url, api_key="none")
        self.model = agents.OpenAIChatCompletionsModel(MODEL, client)
        self.redis = redis.asyncio.from_url(self.setup.redis_url, max_connections=1000)
        self.closers += [client.close, self.redis.aclose]
        self.servers = []
        if self.setup.tools == "mcp":
            from agents.mcp import MCPServerStdio

            server = MCPServerStdio(
                MCP_COMMAND, cache_tools_list=True, client_session_timeout_seconds=60
            )
            self.servers = [hold_open(self, server)]

    def build(self):
        tools = [self.sdk.function_tool(add)] if self.setup.tools == "python" else []
        self.agent = self.sdk.Agent(
            "assistant",
            instructions=PERSONA,
            model=self.model,
            tools=tools,
            mcp_servers=self.servers,
        )

    def session(self, user):
        if user not in self.sessions:
            limit = {"session_settings": self.sdk.SessionSettings(limit=self.setup.window)}
            if str(self.setup.memory.get("persistent_store")).startswith("sqlite"):
                self.sessions[user] = self.sdk.SQLiteSession(user, "agents-sdk.db", **limit)
            else:
                from agents.extensions.memory import RedisSession

                self.sessions[user] = RedisSession(user, redis_client=self.redis, **limit)
        return self.sessions[user]

    def load(self, user, turns):
        turn = [
            {"role": "user", "content": self.question},
            {"role": "assistant", "content": ANSWER},
        ]
        self.setup.loop.run_until_complete(self.session(user).add_items(turn * turns))

    def chat(self, user):
        return self.sdk.Runner.run_sync(self.agent, self.question, session=self.session(user))

    async def achat(self, user):
        return await self.sdk.Runner.run(self.agent, self.question, session=self.session(user))

    async def astream(self, user):
        run = self.sdk.Runner.run_streamed(self.agent, self.question, session=self.session(user))
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("text.delta"):
                yield event.data.delta


class PydanticAi(Contender):
    """Pydantic AI, with each user's history in a list: it has no store to pay for."""

    name = "Pydantic AI"

    def connect(self):
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=self.setup.url, api_key="none")
        self.closers.append(provider.client.close)
        self.model, self.histories, self.toolsets = (
            OpenAIChatModel(MODEL, provider=provider),
            {},
            [],
        )
        if self.setup.tools == "mcp":
            from fastmcp.client.transports import StdioTransport
            from pydantic_ai.mcp import MCPToolset

            self.toolsets = [
                hold_open(
                    self,
                    MCPToolset(StdioTransport(**MCP_COMMAND, keep_alive=False), init_timeout=60),
                )
            ]

    def build(self):
        from pydantic_ai import Agent

        tools = [add] if self.setup.tools == "python" else []
        self.agent = Agent(self.model, instructions=PERSONA, tools=tools, toolsets=self.toolsets)
        self.agent.instrument = self.setup.is_traced

    def load(self, user, turns):
        from pydantic_ai import ModelRequest, ModelResponse, TextPart, UserPromptPart

        turn = [ModelRequest([UserPromptPart(self.question)]), ModelResponse([TextPart(ANSWER)])]
        self.histories[user] = (turn * turns)[-self.setup.window :]

    def keep(self, user, result):
        self.histories[user] = result.all_messages()[-self.setup.window :]

    def chat(self, user):
        self.keep(
            user, self.agent.run_sync(self.question, message_history=self.histories.get(user))
        )

    async def achat(self, user):
        self.keep(user, await self.agent.run(self.question, message_history=self.histories[user]))

    async def astream(self, user):
        async with self.agent.run_stream(
            self.question, message_history=self.histories[user]
        ) as run:
            async for text in run.stream_text(delta=True, debounce_by=None):
                yield text
        self.keep(user, run)


def hold_open(contender, resource):
    """Enter an async context manager in a task of its own, until the contender closes."""
    opened, done, loop = asyncio.Event(), asyncio.Event(), contender.setup.loop

    async def hold():
        async with resource:
            opened.set()
            await done.wait()

    task = loop.create_task(hold())
    loop.run_until_complete(asyncio.wait_for(opened.wait(), 60))
    contender.closers.append(lambda: done.set() or task)
    return resource


PEERS = [AgentsSdk, CreateAgent, PydanticAi, Stock]
CONTENDERS = [Bare, ColdAgent, *PEERS]


if __name__ == "__main__":  # a cold start: one reply from a new process
    name, url, redis_url = sys.argv[1:]
    warnings.simplefilter("ignore")
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    next(kind for kind in CONTENDERS if kind.name == name)(Setup(url, redis_url, loop)).chat("new")
    print(time.process_time(), flush=True)
