"""Which failures count as a refused prompt, as each real LangChain client raises them."""

import asyncio

import pytest
from langchain_core.messages import HumanMessage

from coldagent import Agent, ChatModel
from coldagent.providers.refusals import refusal_of
from tests.support.helpers import exchanges
from tests.support.provider import PROVIDERS, Reply

every_provider = pytest.mark.parametrize("name", PROVIDERS)


async def read(chunks):
    return [chunk async for chunk in chunks]


WAYS = [
    lambda model, prompt: model.invoke(prompt),
    lambda model, prompt: list(model.stream(prompt)),
    lambda model, prompt: asyncio.run(model.ainvoke(prompt)),
    lambda model, prompt: asyncio.run(read(model.astream(prompt))),
]


def verdicts(config, prompt="hi", ways=WAYS):
    model, found = ChatModel(config).runnable, set()
    for way in ways:
        with pytest.raises(Exception) as raised:  # noqa: PT011
            way(model, prompt)
        found.add(refusal_of(raised.value))
    return found


@every_provider
def test_a_prompt_beyond_the_context(provider, name):
    provider.context_characters = 200
    assert ChatModel(provider.config(name)).chat("hi").message
    assert verdicts(provider.config(name), "word " * 50) == {"too long"}


@pytest.mark.parametrize("name", [name for name in PROVIDERS if name != "ollama"])  # takes no URL
def test_an_expired_picture(provider, name):
    url = provider.picture_url()
    prompt = [HumanMessage([{"type": "text", "text": "See"}, {"type": "image", "url": url}])]
    assert ChatModel(provider.config(name)).runnable.invoke(prompt).text
    provider.expired_urls.add(url)
    assert verdicts(provider.config(name), prompt) <= {"invalid", "perhaps for its media"}


@every_provider
def test_by_status(provider, name):
    expected = {400: "invalid", 422: "invalid", 413: "too long"}
    expected |= dict.fromkeys([403, 404, 500], "perhaps for its media")
    for status in 400, 401, 403, 404, 413, 422, 429, 500:
        provider.script(*[Reply(status=status)] * len(WAYS))
        assert verdicts(provider.config(name)) == {expected.get(status)}, status


@pytest.mark.parametrize(
    ("name", "status", "message", "verdict"),
    [
        ("openai", 400, "the request exceeds the available context size", "too long"),
        ("openai", 400, "This model's maximum context length is 4096 tokens.", "too long"),
        ("openai", 400, "The prompt is longer than the maximum model length of 8.", "too long"),
        ("openai", 429, "Request too large for gpt-4o on tokens per min (TPM)", "too long"),
        ("openai", 429, "Too many tokens, please wait before trying again.", None),
        ("anthropic", 400, "input length and `max_tokens` exceed context limit", "too long"),
        ("anthropic", 400, "Your credit balance is too low to access the API.", None),
        ("gemini", 400, "Request payload size exceeds the limit: 20971520 bytes.", "too long"),
        ("gemini", 400, "API key not valid. Please pass a valid API key.", None),
        ("mistral", 400, "Invalid model: mistral-tiniest", None),
    ],
)
def test_by_wording(provider, name, status, message, verdict):
    error = {"error": {"code": status, "message": message}}
    provider.script(*[Reply(status=status, error=error)] * len(WAYS))
    assert verdicts(provider.config(name)) == {verdict}


@pytest.mark.parametrize("name", ["openai", "responses", "anthropic", "ollama"])
@pytest.mark.parametrize(
    ("message", "verdict"),
    [("exceeds the available context size", "too long"), ("busy", "perhaps for its media")],
)
def test_an_error_inside_a_stream(provider, name, message, verdict):
    error = message if name == "ollama" else {"message": message}
    provider.script(*[Reply(error={"type": "error", "error": error})] * 2)
    assert verdicts(provider.config(name), ways=WAYS[1::2]) == {verdict}


@every_provider
def test_a_timeout_is_not_tried_with_less(provider, name):
    agent = Agent(chat_model=provider.config(name, timeout=0.2), chat_memory=True)
    agent.memory.history().add_messages(exchanges("hi"))
    provider.script(Reply(delay=3))
    with pytest.raises(Exception, match="(?i)time"):
        agent.chat("hello")
    assert len(provider.requests) == 1


def test_a_refused_picture_is_said_to_be_left_out(provider):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    picture = HumanMessage([{"type": "image", "url": provider.picture_url()}])
    agent.memory.history("u").add_messages([picture, ("ai", "A cat.")])
    provider.expired_urls.add(provider.picture_url())
    agent.chat("And?", "u")
    sent = str(provider.body["messages"])
    assert "A picture or file was left out" in sent
    assert "truncated" not in sent


@pytest.mark.parametrize("refused", [3, 6])
def test_short_turns_after_a_refused_one_are_still_sent(provider, refused):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    provider.expired_urls.add("Refused")  # the server refuses any prompt with this text
    for at in range(8):
        question = "Refused" if at == refused else f"q{at}"
        agent.memory.history("u").add_messages([("human", question), ("ai", "a")])
    agent.chat("next", "u")
    assert [m["content"] for m in provider.body["messages"][-3:]] == ["q7", "a", "next"]
