"""RunnableWithMemory beside LangChain's RunnableWithMessageHistory. See docs/langchain.md.

python -m benchmarks.runnable
"""

import gc
import random
import statistics
import sys
import time
import warnings
from functools import partial
from urllib.request import urlopen

from langchain_community.chat_message_histories import RedisChatMessageHistory
from langchain_core.messages import AIMessage, HumanMessage, trim_messages
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_openai import ChatOpenAI

from benchmarks import instant_provider
from benchmarks.contenders import MODEL, PERSONA, QUESTION
from benchmarks.report import table
from coldagent import RunnableWithMemory
from harness import servers

WINDOW, ROUNDS, WARM_UP = 20, 60, 5
PASTS = {"20 messages": WINDOW // 2, "Turn 2,000": 1999}
KEYS = {"input_messages_key": "question", "history_messages_key": "history"}
PROMPT = ChatPromptTemplate(
    [("system", PERSONA), MessagesPlaceholder("history"), ("human", "{question}")]
)


def past(turns):
    return [HumanMessage(QUESTION), AIMessage(instant_provider.ANSWER)] * turns


def stock(chain, redis_url, turns, reuses=False):
    """Gives the runnable, and a function that takes the conversation back one turn.

    As in LangChain's docs, each call makes a history, and so a connection, unless it `reuses` one.
    """
    new_history = partial(RedisChatMessageHistory, f"stock{turns}{reuses}", redis_url)
    history = new_history()
    history.add_messages(past(turns))
    trim = trim_messages(max_tokens=WINDOW + 2, token_counter=len, include_system=True)
    chat = RunnableWithMessageHistory(
        chain.first | trim | chain.last,
        lambda session_id: history if reuses else new_history(),
        **KEYS,
    )
    return chat, lambda: history.redis_client.lpop(history.key, 2)


def ours(chain, redis_url, turns):
    """It keeps every message, as the stock class does. Its conversation grows on."""
    memory = {"persistent_store": redis_url, "max_messages": WINDOW, "keep_messages": "all"}
    chat = RunnableWithMemory(chain, memory, name=f"ours{turns}", **KEYS)
    chat.memory.history("ada").add_messages(past(turns))
    return chat, lambda: None


def alone(chain, redis_url, turns):
    return chain, lambda: None


def measure(url, redis_url, turns):
    """The median CPU time of a turn, in ms, for each contender."""
    chain = PROMPT | ChatOpenAI(model=MODEL, base_url=url, api_key="none")
    builds = alone, stock, partial(stock, reuses=True), ours
    contenders = {build: build(chain, redis_url, turns) for build in builds}
    times = {build: [] for build in contenders}
    gc.collect()
    gc.freeze()
    # In a new order each time, as the machine's speed drifts.
    for number in range(WARM_UP + ROUNDS):
        for build in random.Random(number).sample(list(contenders), len(contenders)):
            chat, take_back = contenders[build]
            given = {"question": QUESTION}
            if build is alone:
                given["history"] = past(WINDOW // 2)
            started = time.process_time()
            chat.invoke(given, {"configurable": {"session_id": "ada"}})
            times[build].append(time.process_time() - started)
            take_back()
            with urlopen(url) as sent:
                assert int(sent.read()) == WINDOW + 1  # everyone sends the same window
    return [1000 * statistics.median(spent[WARM_UP:]) for spent in times.values()]


def main():
    warnings.simplefilter("ignore")  # the stock classes are deprecated
    rows = []
    provider = servers.Server()
    provider.command = [sys.executable, instant_provider.__file__, provider.port]
    with servers.Redis() as redis, provider:
        url = f"http://127.0.0.1:{provider.port}/v1"
        for label, turns in PASTS.items():
            times = measure(url, redis.url, turns)
            rows.append([label, *(f"{each:.1f}" for each in times)])
    header = ["CPU, ms", "Chain alone", "Stock", "Stock, one connection", "`RunnableWithMemory`"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
