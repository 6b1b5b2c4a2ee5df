"""Keys, their errors, and settings."""

import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coldagent import Agent, ChatModel, ConfigError, Settings
from coldagent.config.sections import AgentArguments, AgentKeys
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import scripted, stored


@st.composite
def spellings(draw, name):
    cased = (draw(st.sampled_from([c.lower(), c.upper()])) for c in name)
    return "".join(c + draw(st.sampled_from(["", "", "_", "-"])) for c in cased)


@given(
    spellings("chatmemory"),
    spellings("maxtokens"),
    spellings("type"),
    spellings("tokenwindowchatmemory"),
)
def test_keys_and_values_ignore_case_and_separators(memory, limit, kind, window):
    agent = Agent({"chatModel": ScriptedChatModel(), memory: {limit: "77", kind: window}})
    assert agent.preview("hi").max_tokens == 77


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({"MAXMESAGES": 5}, "chat_memory.MAXMESAGES: unknown key. Did you mean 'max_messages'"),
        ({"maxMessages": 5, "max_messages": 6}, "chat_memory.max_messages: .*given twice"),
        ({"persistenceStore": "a", "persistentStore": "b"}, "given twice"),
        ({"max_messages": 1}, "chat_memory.max_messages: .*greater than or equal to 2"),
        ({"max_messages": "many"}, "chat_memory.max_messages: .*integer"),
        ({"max_tokens": 3}, "chat_memory.max_tokens"),
        ({"max_tokens": 100, "max_messages": 4}, "one limit"),
        ({"type": "tokenWindowChatMemory", "max_messages": 4}, "one limit"),
        ({"type": "tokenWindow"}, "Did you mean 'tokenWindowChatMemory'"),
        ({"ttl": 0}, "chat_memory.ttl"),
        ({"evict_to": 20}, "below the window's limit of 20"),
        ({"keep_messages": 4}, "at least max_messages"),
        ({"recall": {"embedings": 1}}, "chat_memory.recall.embedings.*'embeddings'"),
        ({"recall": {"embeddings": 1}}, "LangChain Embeddings"),
        ({"encryption_key": None}, "encryption_key is empty"),
        ({"encryption_key": "hush"}, "32 bytes"),
        ({"redact": ["emial"]}, "Did you mean 'emails'"),
        ({"redact": ["(unclosed"]}, "invalid pattern"),
        ({"persistent_store": "myCache"}, "COLDAGENT_STORES__MYCACHE=redis://"),
        ({"persistent_store": "ehcache"}, "COLDAGENT_STORES__EHCACHE=sqlite:///"),
        ({"persistent_store": "Memcached"}, "COLDAGENT_STORES__MEMCACHED=memcached://"),
        ({"persistent_store": "redis"}, "COLDAGENT_STORES__REDIS=redis://"),
        ({"persistent_store": ""}, "a name, or a URL"),
        ({"persistent_store": "redis:/:hush@host"}, "a name, or a URL"),
        ({"persistent_store": "mysql://u:hush@host"}, "must start with"),
        ({"persistent_store": "redis://:hush@host:port"}, "invalid port"),
        ({"persistent_store": "redis://:hu/sh#hush@host"}, "percent-encode"),
        ({"persistent_store": "redis://app:4711#hush@host"}, "percent-encode"),
        ({"ttl": True}, "number of seconds"),
        ({"persistent_store": "redis://host?pasword=hush"}, "Did you mean 'password'"),
        ({"persistent_store": "redis+sentinel://host"}, "master's name"),
        ({"persistent_store": "sqlite://chats.db"}, "name a file"),
        ({"persistent_store": "memcached://u:hush@host"}, "host:port"),
        ({"persistent_store": 3}, "not int"),
        (7, "chat_memory: expected true, false or a dict"),
    ],
)
def test_a_bad_memory_key_is_named(memory, message):
    with pytest.raises(ConfigError, match=message) as raised:
        scripted(memory=memory)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"modelName": "gpt-5-nano"}, "api_key: .*OPENAI_API_KEY"),
        ({"modelName": "m", "apiKey": " "}, "api_key: it is blank"),
        ({"modelName": "m", "apiKey": "hush\nhush"}, "api_key"),
        ({"modelName": "m", "apiKey": ["hush"]}, "api_key"),
        ({"apiKey": "hush"}, "model_name"),
        ({"model": "m"}, "Did you mean 'model_name'"),
        ({"provider": "opnai", "modelName": "m"}, "Did you mean 'openai'"),
        ({"provider": "cohere", "modelName": "m"}, "langchain-cohere"),
        ({"provider": "azureOpenAI", "modelName": "m", "apiKey": "hush"}, "base_url"),
        ({"modelName": "m", "baseUrl": "localhost:8000"}, "base_url"),
        ({"modelName": "m", "apiKey": "hush", "temperature": 9}, "temperature"),
        ({"modelName": "m", "apiKey": "hush", "responseFormat": "xml"}, "response_format"),
        ("unheardOf", "no model named 'unheardOf'"),
        (None, "COLDAGENT_MODEL__PROVIDER"),
        (3, "not int"),
    ],
)
def test_a_bad_model_key_is_named(config, message):
    with pytest.raises(ConfigError, match=message) as raised:
        ChatModel(config)
    assert "hush" not in str(raised.value)


def test_a_key_in_both_the_dict_and_the_arguments_is_given_twice():
    with pytest.raises(ConfigError, match="given twice"):
        Agent({"CHATMODEL": ScriptedChatModel()}, chat_model=ScriptedChatModel())


def test_the_typed_arguments_are_the_agents_keys():
    keys = {key.rstrip("_") for key in AgentKeys.model_fields}
    assert AgentArguments.__annotations__.keys() == keys | {"extends"}


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_mistralai", None)
    with pytest.raises(ConfigError, match=r"\[mistral\]"):
        ChatModel(provider="mistral", model_name="m", api_key="k")


def test_settings_come_from_arguments_then_environment_then_dotenv_then_toml(monkeypatch):
    def store(**keys):
        return scripted(memory={"persistent_store": "myRedisCache"}, **keys)[0].check()["store"]

    Path("coldagent.toml").write_text('[Stores]\nmyRedisCache = "sqlite:///toml.db"')
    assert store().endswith("toml.db")
    Path(".env").write_bytes(
        "\ufeffCOLDAGENT_STORES__MY_REDIS_CACHE=sqlite:///é.db\r\nOTHER=1\r\n".encode()
    )
    assert store().endswith("é.db")
    monkeypatch.setenv("COLDAGENT_STORES__MYREDISCACHE", "sqlite:///env.db")
    assert store().endswith("env.db")
    assert store(settings=Settings(stores={"MYREDISCACHE": "sqlite:///arg.db"})).endswith("arg.db")


def test_models_by_name_and_by_default(provider, monkeypatch):
    Path("coldagent.toml").write_text(
        f'[model]\nmodelName = "usual"\nbaseUrl = "{provider.url}/v1"\n'
        f'[models.fastOne]\nmodelName = "quick"\nbaseUrl = "{provider.url}/v1"\n'
    )
    monkeypatch.setenv("COLDAGENT_MODEL__MODEL_NAME", "overridden")
    agent = Agent(chat_model="FAST_ONE", chat_memory=True)
    agent.chat("hi"), Agent().chat("hi"), ChatModel("fastOne", temperature=0.5).chat("hi")
    assert [each.body["model"] for each in provider.requests] == ["quick", "overridden", "quick"]
    assert (provider.body["temperature"], len(stored(agent))) == (0.5, 2)


def test_a_bad_settings_file_is_named():
    Path("coldagent.toml").write_text("[stors]\na = 1")
    with pytest.raises(ConfigError, match="coldagent.toml.stors.*'stores'"):
        ChatModel()
