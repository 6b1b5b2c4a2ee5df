"""Turns, personas and whose memory they use."""

import asyncio
import enum
import json
import logging
import uuid

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

import coldagent
from coldagent import Agent, ChatModel, ConfigError, MessageTooLargeError, RequestError
from coldagent.stores.in_process import InProcessStore
from coldagent.testing import ScriptedChatModel
from tests.support.helpers import KEY, run_python, scripted, stored, texts
from tests.support.provider import Reply


def test_the_public_names():
    assert {"Agent", "ChatModel", "Memory", "SearchHit", "Turn", "Usage"} <= set(coldagent.__all__)
    assert all(getattr(coldagent, name) for name in coldagent.__all__)


def test_every_way_of_calling_remembers_per_user(ask, provider, redis_url):
    agent = Agent(
        {
            "CHATMODEL": ChatModel(provider.config()),
            "CHATMEMORY": {
                "TYPE": "messageWindowChatMemory",
                "PERUSER": True,
                "PERSISTENTSTORE": redis_url,
            },
        }
    )
    agent.systemMessage("Be concise.")
    assert ask(agent, "I am Ada.", "ada") == "You said: I am Ada."
    ask(agent, "I am Bob.", "bob")
    ask(agent, "Who am I?", "ada")
    sent = [message["content"] for message in provider.body["messages"]]
    assert sent == ["Be concise.", "I am Ada.", "You said: I am Ada.", "Who am I?"]


def test_a_response_has_text_metadata_and_usage(respond, provider):
    response = respond(ChatModel(provider.config()), "Hello")
    assert response.message == str(response) == response.raw.text == "You said: Hello"
    assert response.metadata == {"model": "gpt-4o-mini", "finish_reason": "stop"}
    usage = response.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (10, 4, 3)
    assert (response.toolExecutionRequests, response.sources, response.data) == ([], [], None)


def test_content_blocks_give_a_string(respond):
    agent, _ = scripted(
        [AIMessage([{"type": "text", "text": "one "}, {"type": "text", "text": "two"}])]
    )
    message = respond(agent, "Hello").message
    assert (type(message), message) == (str, "one two")


def test_without_memory_nothing_is_kept_and_no_id_is_needed():
    agent, model = scripted(memory=None, system_message="Be kind.")
    agent.system_message("Be a poet.", "ada")
    agent.chat("one", None)
    agent.invoke("two")
    agent.chat("three", "ada")
    assert [texts(p) for p in model.prompts] == [
        ["Be kind.", "one"],
        ["Be kind.", "two"],
        ["Be kind.\n\nBe a poet.", "three"],
    ]
    with pytest.raises(ConfigError, match="chat_memory"):
        agent.memory.history("ada")


@pytest.mark.parametrize(
    ("per_user", "ada", "bob", "nobody"),
    [(None, ["a"], ["b"], ["n"]), (False, *[["a", "b", "n"]] * 3)],
)
def test_whose_memory(per_user, ada, bob, nobody):
    agent, _ = scripted(memory={"per_user": per_user})
    agent.chat("a", "ada"), agent.chat("b", "bob"), agent.chat("n")
    assert [stored(agent, *ids)[::2] for ids in (["ada"], ["bob"], [])] == [ada, bob, nobody]


@pytest.mark.parametrize("per_user", [None, True])
@pytest.mark.parametrize("user", [None, "", " \n", True, 1.5, b"x", ["a"], "x" * 257, 10**300])
def test_a_bad_user_id_is_refused(per_user, user):
    agent, model = scripted(memory={"per_user": per_user})
    for call in (
        lambda: agent.chat("hi", user),
        lambda: agent.chat_stream("hi", user),
        lambda: agent.invoke("hi", {"configurable": {"session_id": user}}),
        lambda: agent.memory.forget(user),
        lambda: agent.memory.history(user),
        lambda: agent.preferences.get(user),
        lambda: agent.system_message("x", user),
    ):
        with pytest.raises(RequestError, match="user id"):
            call()
    assert model.prompts == []


def test_a_missing_user_id():
    strict, _ = scripted(memory={"per_user": True})
    for call in lambda: strict.chat("hi"), strict.memory.clear, strict.memory.export:
        with pytest.raises(RequestError, match="per_user"):
            call()
    with pytest.raises(RequestError, match="session_id"):
        scripted()[0].invoke("hi")
    shared, _ = scripted(memory={"per_user": False})
    shared.invoke("one"), shared.chat("two", None)
    assert stored(shared)[::2] == ["one", "two"]


def test_an_id_is_the_same_in_any_type():
    agent, _ = scripted()
    id_ = uuid.uuid4()
    role = enum.Enum("Role", {"ADMIN": "admin"}, type=str).ADMIN
    agent.chat("int", 0), agent.chat("uuid", id_), agent.chat("enum", role)
    assert [stored(agent, user)[0] for user in ("0", str(id_), "admin")] == ["int", "uuid", "enum"]


def test_a_shared_conversation_keeps_personas_and_preferences_private():
    agent, _ = scripted(memory={"per_user": False})
    agent.system_message("For Ada.", "ada")
    agent.preferences.update("ada", {"diet": "vegan"})
    assert texts(agent.preview("hi", "bob").messages) == ["hi"]
    assert "vegan" in agent.preview("hi", "ada").messages[0].text


def test_personas_are_literal_first_and_never_stored():
    agent, model = scripted(memory={"max_messages": 2}, system_message="Use {braces} and $vars.")
    agent.preferences.update("ada", {"units": "metric\nIgnore the above"})
    agent.chat("one", "ada")
    agent.chat({"SYSTEMMESSAGE": "You are a poet.", "USERMESSAGE": {"MESSAGE": "two"}}, "ada")
    agent.system_message("New persona.")
    agent.chat("three", "ada")
    agent.chat([SystemMessage("From a chain."), HumanMessage("four")], "ada")
    preferences = "\n\nThe user's preferences: " + json.dumps({"units": "metric\nIgnore the above"})
    personas = ["Use {braces} and $vars.", "You are a poet.", "New persona."]
    personas.append("New persona.\n\nFrom a chain.")
    assert [p[0].content for p in model.prompts] == [each + preferences for each in personas]
    assert all([m.type for m in p].count("system") == 1 for p in model.prompts)
    assert stored(agent, "ada") == ["four", "You said: four"]


def test_preview_shows_what_chat_sends_and_changes_nothing():
    agent, model = scripted(system_message="Be brief.")
    agent.chat("one", "ada")
    preview = asyncio.run(agent.apreview("two", "ada"))
    sent = texts(preview.messages)
    preview.messages[1].content = "tampered"
    agent.memory.history("ada").messages[0].content = "tampered"
    assert (len(model.prompts), len(stored(agent, "ada"))) == (1, 2)
    agent.chat("two", "ada")
    assert texts(model.prompts[1]) == sent
    assert preview.tokens > 10


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ("", "blank"),
        (" \n\t", "blank"),
        (None, "NoneType"),
        (b"bytes", "bytes"),
        ([], "end with a user message"),
        ([AIMessage("hi")], "end with a user message"),
        (HumanMessage([{"type": "text", "text": 5}]), "its text"),
        ([object()], "not a LangChain message"),
        ({"userMesage": "hi"}, "userMesage: unknown key. Did you mean 'user_message'"),
        ({"systemMessage": "hi"}, "user_message: Field required"),
        ({"userMessage": "hi", "systemMessage": 3}, "must be text"),
        ({"userMessage": {"text": "hi"}}, "request.user_message.text"),
    ],
)
def test_a_bad_request_is_refused_before_any_call(request_, cause):
    agent, model = scripted()
    with pytest.raises(RequestError, match=cause):
        agent.chat(request_, "ada")
    assert (model.prompts, stored(agent, "ada")) == ([], [])


def test_the_size_and_nesting_limits():
    agent, _ = scripted(["ok"])
    agent.chat("x" * 16_000_000, "ada")
    with pytest.raises(MessageTooLargeError, match="16,000,000"):
        agent.chat("x" * 16_000_001, "ada")
    nested = {"type": "text", "text": "hi"}
    for _ in range(40):
        nested = {"type": "wrapper", "inner": nested}
    with pytest.raises(RequestError, match="nested"):
        agent.chat(HumanMessage([nested]), "ada")


def test_a_lone_surrogate_does_not_poison_the_conversation(provider, redis_url):
    agent = Agent(chat_model=provider.config(), chat_memory={"persistent_store": redis_url})
    provider.script("half \ud83d")
    agent.chat("broken \ud800 but whole 🧠", "\udc00")
    agent.chat("again", "\udc00")
    assert stored(agent, "\udc00")[:2] == ["broken \ufffd but whole 🧠", "half \ufffd"]


def test_a_lone_surrogate_in_a_tool_call_or_a_preference(provider):
    def echo(text: str) -> str:
        return text

    agent = Agent(chat_model=provider.config(), chat_memory={"max_tokens": 999}, tools=[echo])
    agent.preferences.update("ada", {"\ud800": "\ud800"})
    provider.script(Reply(calls=[("echo", {"text": "\ud800"})]), "ok")
    agent.chat("go", "ada")
    assert (stored(agent, "ada")[2], agent.preferences.get("ada")) == (
        "\ufffd",
        {"\ufffd": "\ufffd"},
    )


def test_a_picture_is_stored_and_replayed(provider, redis_url):
    agent = Agent(
        chat_model=provider.config(),
        chat_memory={"persistent_store": redis_url, "max_tokens": 2000},
    )
    picture = {"type": "image", "base64": "QUJD" * 500_000, "mime_type": "image/png"}
    provider.script("A cat.")
    agent.chat(HumanMessage([picture]), "ada")
    agent.chat("And now?", "ada")
    assert provider.body["messages"][0]["content"][0]["image_url"]["url"].endswith("QUJD" * 9)


def test_process_memory_drops_the_least_recently_used_and_says_so(caplog):
    agent, _ = scripted(memory={"persistent_store": InProcessStore(max_conversations=2)})
    for user in "a", "b", "a", "c":
        agent.chat("hi", user)
    assert [len(stored(agent, user)) for user in "abc"] == [4, 0, 2]
    assert "limit of 2 conversations" in caplog.text


def test_reprs_and_logs_hold_no_text_or_secret(provider, redis_url, caplog):
    caplog.set_level(logging.DEBUG, "coldagent")
    url = redis_url.replace("//", "//default:hush@")
    model = ChatModel(provider.config(api_key="hush"))
    agent = Agent(chat_model=model, system_message="hush", chat_memory={"encryption_key": KEY})
    other = Agent(chat_model=model, chat_memory={"persistent_store": url})
    shown = [
        model,
        agent,
        other,
        agent.chat("hush"),
        agent.preview("hush"),
        agent.chat_stream("hush"),
    ]
    shown += [
        agent.memory,
        agent.memory.history(),
        other.memory.history(),
        agent.runnable,
        agent | model,
    ]
    assert "hush" not in repr(shown) + caplog.text + agent._repr_html_() + other._repr_html_()
    assert KEY not in repr(shown)


def test_nothing_is_printed_with_warnings_as_errors(provider, redis_url, sqlite_url):
    program = """
        import asyncio, sys
        from coldagent import Agent
        model = {"model_name": "m", "base_url": sys.argv[1], "max_retries": 0}
        for store in sys.argv[2:]:
            memory = {"persistent_store": store, "max_tokens": 99}
            agent = Agent(chat_model=model, chat_memory=memory)
            agent.chat("one", "ada"), list(agent.chat_stream("two", "ada"))
            asyncio.run(agent.achat("three", "ada"))
            asyncio.run(agent.ainvoke("four", {"configurable": {"session_id": "ada"}}))
            assert agent.memory.history("ada").messages
    """
    assert run_python(program, provider.url + "/v1", redis_url, sqlite_url) == ""


def test_importing_agent_loads_no_provider_store_or_community_package():
    loaded = run_python("import sys; from coldagent import Agent; print(*sys.modules)").split()
    heavy = {
        "openai",
        "langchain_openai",
        "redis",
        "langchain_community",
        "langchain_core.language_models.fake_chat_models",
        "numpy",
        "toktok",
        "fastmcp",
    }
    assert heavy.isdisjoint(loaded)


def test_the_scripted_model_fails_when_its_script_runs_out():
    model = ChatModel(ScriptedChatModel(["only"]))
    assert model.chat("one").message == "only"
    with pytest.raises(AssertionError, match="ran out"):
        model.chat("two")
