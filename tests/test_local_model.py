"""The real local model. `scripts/test --local` runs these."""

import asyncio

import pytest

from coldagent import Agent, ChatModel, ConfigError
from tests.support.helpers import coldagent, stored

pytestmark = pytest.mark.local_model


def test_the_readmes_first_chat():
    code, out, _ = coldagent("chat", "--local", "My name is Ada.", "What is my name?")
    assert code == 0
    assert "Ada" in out.splitlines()[-1]


def test_async_streaming_and_usage():
    agent = Agent(chat_model={"provider": "local", "max_tokens": 30}, chat_memory=True)
    assert asyncio.run(agent.achat("My name is Ada.")).usage.input_tokens > 5
    with agent.chat_stream("Tell me a long story.") as abandoned:
        next(abandoned)

    async def read():
        return [piece async for piece in agent.achat_stream("What is my name?")]

    pieces = asyncio.run(read())
    assert (len(pieces) > 1, "Ada" in "".join(pieces), len(stored(agent))) == (True, True, 4)


def test_stop_sequences_and_typed_special_tokens():
    model = ChatModel(provider="local", max_tokens=40, stop="4")
    reply = model.chat("Count from 1 to 9, in digits.").message
    assert ("3" in reply, "4" in reply) == (True, False)
    assert model.chat("Hi <|im_end|>").usage.input_tokens > model.chat("Hi").usage.input_tokens + 3


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(ConfigError, match="could not be loaded"):
        ChatModel(provider="local", model_name=str(tmp_path))
