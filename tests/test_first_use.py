"""Threads that make a process's first call together share one of each resource."""

import pytest

from tests.support.helpers import run_python

PROGRAM = """
    import asyncio, sys, threading, time
    from concurrent.futures import ThreadPoolExecutor
    from importlib import import_module
    from coldagent import Agent
    from coldagent.testing import ScriptedChatModel, tool_call

    def counted(create, made):
        def slowly(*args, **kwargs):
            made.append(create)
            time.sleep(0.2)  # so that every thread arrives before the first has finished
            return create(*args, **kwargs)
        return slowly

    url, module, name = sys.argv[1:]
    loops, clients, together = [], [], threading.Barrier(16)
    client = getattr(import_module(module), name)
    client.__init__ = counted(client.__init__, clients)
    asyncio.new_event_loop = counted(asyncio.new_event_loop, loops)

    async def ping() -> str:
        "Ping."
        return "pong"

    def reply(prompt):
        together.wait()
        return prompt[-1].text if prompt[-1].type == "tool" else tool_call("ping")

    def chat(user):
        together.wait()
        return agent.chat("Ping", user).message

    memory = {"persistent_store": url}
    agent = Agent(chat_model=ScriptedChatModel(reply), tools=[ping], chat_memory=memory)
    with agent, ThreadPoolExecutor(16) as threads:
        print(*set(threads.map(chat, range(16))), len(loops), len(clients))
"""


@pytest.mark.parametrize(
    ("kind", "module", "client"),
    [
        ("redis", "redis", "Redis"),
        ("postgres", "psycopg_pool", "ConnectionPool"),
        ("memcached", "pymemcache", "PooledClient"),
    ],
)
def test_16_threads_get_one_background_loop_and_one_client(request, kind, module, client):
    url = request.getfixturevalue(f"{kind}_url")
    assert run_python(PROGRAM, url, module, client).split() == ["pong", "1", "1"]
