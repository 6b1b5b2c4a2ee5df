"""What happens when a library drops a private name that coldagent uses."""

import inspect
from types import CodeType

import pytest
from langchain_core.tools import BaseTool
from langchain_core.tracers import LogStreamCallbackHandler
from langchain_openai.chat_models import azure, base

from coldagent import Agent, ConfigError
from coldagent.private_names import NEEDED_FOR, OPENAI_MODEL, OPENAI_MODULE, needed_for
from tests.support.provider import Reply
from tests.support.tools import add


def rename(monkeypatch, old):
    """As a new version of langchain-openai would: where it is defined and where it is used."""

    def renamed(code):
        names = tuple(f"{old}_2" if name == old else name for name in code.co_names)
        inner = tuple(renamed(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_names=names, co_consts=inner)

    for owner in base, base.BaseChatOpenAI, base.ChatOpenAI, azure.AzureChatOpenAI:
        for name, value in list(vars(owner).items()):
            if inspect.isfunction(function := getattr(value, "fget", value)):
                monkeypatch.setattr(function, "__code__", renamed(function.__code__))
            if name == old:
                monkeypatch.setattr(owner, f"{old}_2", value, raising=False)
                monkeypatch.delattr(owner, old)


@pytest.mark.parametrize("name", [*OPENAI_MODEL, *OPENAI_MODULE])
def test_the_stock_class_answers_without_one_of_openais(provider, monkeypatch, name):
    assert hasattr(base, name) or hasattr(base.BaseChatOpenAI, name)
    rename(monkeypatch, name)
    agent = Agent(chat_model=provider.config(), tools=[add])
    provider.script(Reply("", [("add", {"a": 2})]), "Three.")
    assert agent.chat("a").message == "Three."
    assert "".join(agent.chat_stream("b")) == "You said: b"


@pytest.mark.parametrize("feature", NEEDED_FOR)
def test_the_installed_libraries_have_each_name(feature):
    assert needed_for(feature) is not None


@pytest.mark.parametrize(
    ("owner", "name", "keys"),
    [
        (LogStreamCallbackHandler, "tap_output_aiter", {"output_guardrails": [lambda text: True]}),
        (BaseTool, "_injected_args_keys", {"tools": [add]}),
    ],
)
def test_an_agent_that_would_be_unsafe_is_not_built(provider, monkeypatch, owner, name, keys):
    monkeypatch.setattr(owner, name, None)
    with pytest.raises(ConfigError, match=name):
        Agent(chat_model=provider.config(), **keys)
    assert Agent(chat_model=provider.config()).chat("a").message == "You said: a"
