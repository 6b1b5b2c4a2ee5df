"""No refusal blocks a conversation for good, whatever its status or wording."""

import json

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelError

from coldagent import Agent, EmptyReplyError
from tests.support.helpers import exchanges, stored
from tests.support.provider import Reply

OVERFLOWS = [
    (400, "Please reduce the length of the messages or completion."),
    (400, "This model's maximum prompt length is 131072 but the request contains 150000 tokens."),
    (400, "Invalid request: Your request exceeded model token limit: 8192"),
    (400, "Range of input length should be [1, 30720]"),
    (400, "Die Eingabe ist zu groß."),
    (413, "No."),
    (422, "No."),
    (500, "Context size has been exceeded."),
]


def refuse_when(provider, is_refused, refusal):
    class Judged(type(provider.replies)):
        def popleft(self):
            return refusal if is_refused(json.dumps(provider.body)) else super().popleft()

    provider.replies = Judged()


def failure(status, message):
    return Reply(status=status, error={"error": {"message": message}})


@pytest.mark.parametrize(("status", "message"), OVERFLOWS)
@pytest.mark.parametrize("callbacks", [[], [BaseCallbackHandler()]])
def test_an_overflow_ends_with_at_least_half_of_what_fits(provider, status, message, callbacks):
    def read() -> str:
        return "word " * 20_000

    refuse_when(provider, lambda body: len(body) > 5000, failure(status, message))
    provider.script(Reply(calls=[("read", {})]), "Words.")
    agent = Agent(chat_model=provider.config(), chat_memory=True, tools=[read])
    assert agent.chat("Read it", config={"callbacks": callbacks}).message == "Words."
    assert len(provider.body["messages"][-1]["content"]) > 2200
    assert agent.chat("Thanks").message == "You said: Thanks"


@pytest.mark.parametrize(
    "refusal",
    [failure(400, "Filtered."), failure(403, "It was flagged."), Reply(finish="content_filter")],
)
def test_a_filtered_latest_turn_is_left_out(provider, respond, refusal):
    def look() -> str:
        return "A whole result. " * 50

    agent = Agent(chat_model=provider.config(), chat_memory=True, tools=[look])
    agent.memory.history().add_messages(exchanges("poison"))
    refuse_when(provider, lambda body: "poison" in body, refusal)
    provider.script(Reply(calls=[("look", {})]), "Seen.")
    assert respond(agent, "Look").message == "Seen."
    assert provider.body["messages"][-1]["content"] == look()
    assert respond(agent, "Thanks").message == "You said: Thanks"
    with pytest.raises((ModelError, EmptyReplyError)):
        respond(agent, "More poison")
    assert stored(agent)[0] == "poison"


@pytest.mark.parametrize("status", [400, 404, 500])
def test_a_tools_picture_that_is_refused_is_left_out(provider, respond, status):
    def photo() -> list:
        return [{"type": "image", "base64": "QUJD", "mime_type": "image/png"}]

    refuse_when(provider, lambda body: "QUJD" in body, failure(status, "No."))
    provider.script("Hello.", Reply(calls=[("photo", {})]), "I cannot see it.")
    agent = Agent(chat_model=provider.config(), chat_memory=True, tools=[photo])
    agent.chat("I am Ada.")
    assert respond(agent, "Take one").message == "I cannot see it."
    assert respond(agent, "Thanks").message == "You said: Thanks"
    assert "I am Ada." in str(provider.body)


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_an_outage_is_not_answered_without_the_history(provider, status):
    agent = Agent(chat_model=provider.config(), chat_memory=True)
    agent.chat("I am Ada.")
    provider.script(Reply(status=status))
    with pytest.raises(ModelError):
        agent.chat("Who am I?")
