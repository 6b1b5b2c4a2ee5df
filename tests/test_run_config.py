"""LangChain's config, given to `chat` or bound with `with_config`."""

import pytest
from langchain_core.callbacks import BaseCallbackHandler

from coldagent import RequestError
from coldagent.testing import tool_call
from tests.support.helpers import scripted, stored, texts
from tests.support.tools import add


def bound(agent, user, **config):
    return agent.with_config(configurable={"session_id": user, "conversation_id": "c"}, **config)


def test_a_bound_user_has_their_own_memory_and_callbacks_run(respond):
    class Starts(BaseCallbackHandler):
        count = 0

        def on_chat_model_start(self, *args, **kwargs):
            self.count += 1

    (agent, model), starts = scripted(), Starts()
    respond(bound(agent, "ada", callbacks=[starts]), "secret")
    bound(agent, "ada").system_message("Call me Ada.")
    respond(bound(agent, "bob"), "hello")
    assert (texts(model.prompts[-1]), starts.count) == (["hello"], 1)
    assert stored(agent, "ada", "c")[0] == "secret"
    assert texts(bound(agent, "ada").preview("x").messages)[:2] == ["Call me Ada.", "secret"]
    assert stored(agent) == []


def test_an_argument_comes_before_the_config_and_a_lost_user_is_refused():
    agent, _ = scripted()
    bound(agent, "ada").chat("hi", "bob")
    assert (stored(agent, "bob", "c")[0], stored(agent, "ada", "c")) == ("hi", [])
    with pytest.raises(RequestError, match="not None"):
        bound(agent, None).chat("hi")


def test_memory_is_not_taken_for_the_bound_users():
    with pytest.raises(AttributeError, match="pass the user"):
        bound(scripted()[0], "ada").with_config(tags=["x"]).memory.forget()


def test_a_bound_agent_resumes():
    agent, _ = scripted([tool_call("add", a=1), "Done."], tools=[add], needs_approval="add")
    (call,) = bound(agent, "ada").chat("Add").pending
    assert bound(agent, "ada").resume({call.id: True}).message == "Done."


def test_an_agent_inside_a_tool_answers_that_turns_user_and_obeys_its_approver():
    inner, _ = scripted([tool_call("add", a=1), lambda prompt: prompt[-1].text], tools=[add])

    def consult() -> str:
        return inner.chat("secret", config={"configurable": {"conversation_id": "side"}}).message

    outer, _ = scripted(
        [tool_call("consult"), lambda prompt: prompt[-1].text],
        tools=[consult],
        approve_tool=lambda name, *_: name == "consult",
    )
    assert "refused" in outer.chat("Ask", "ada").message
    assert (stored(inner, "ada", "side")[0], inner.memory.conversations()) == ("secret", [])


def test_fallbacks_say_to_use_invoke():
    sturdy = scripted([OSError()])[0].with_fallbacks([scripted()[0]])
    with pytest.raises(AttributeError, match="Use invoke"):
        sturdy.chat("hi", "ada")
    assert sturdy.invoke("hi", {"configurable": {"session_id": "ada"}}).text == "You said: hi"
