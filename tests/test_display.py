"""Notebook displays."""

import inspect
import pydoc
from html.parser import HTMLParser

from langchain_core.documents import Document
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda

import coldagent
from coldagent import Agent
from coldagent.testing import ScriptedChatModel, tool_call
from tests.support.helpers import exchanges, scripted

HOSTILE = "<script>alert(1)</script> ![x](http://127.0.0.1/a.png) <img src=x>"
HOSTILE += " [y](javascript:alert(1)) **bold**"


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.values, self.text = [], [], ""
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.values += [value for _, value in attributes]

    def handle_data(self, data):
        self.text += data


def test_text_is_rendered_but_runs_and_loads_nothing():
    def echo(text: str) -> str:
        return text

    agent, _ = scripted(
        [tool_call("echo", text=HOSTILE), HOSTILE],
        tools=[echo],
        name=HOSTILE,
        model_name=HOSTILE,
        retriever=RunnableLambda(lambda query: [Document(HOSTILE)]),
    )
    picture = {"type": "image", "url": "http://127.0.0.1/b.png"}
    response = agent.chat(HumanMessage([{"type": "text", "text": HOSTILE}, picture]))
    for page in map(Page, [response, agent.memory.history(), agent.preview(HOSTILE), agent]):
        assert not {"script", "img"} & set(page.tags)
        assert not any(value.startswith("javascript") for value in page.values)
        assert "<script>alert(1)</script>" in page.text
    assert {"strong", "details"} <= set(Page(response).tags)
    assert "tokens in" in Page(response).text


def test_a_history_marks_its_window_and_a_preview_its_budget():
    agent, _ = scripted(memory={"max_tokens": 40, "keep_messages": 100}, model_name="gpt-4o")
    agent.memory.history().add_messages(exchanges(*"abcde"))
    older, window = Page(agent.memory.history()).text.split("In the window: 6 messages")
    assert ("re: b" in older, "re: c" in window) == (True, True)
    preview = Page(agent.preview("hi"))
    assert "32 of 40 tokens" in preview.text
    assert any("width:80%" in value for value in preview.values)


def test_help_shows_a_methods_real_name_and_result():
    agent = Agent(chat_model=ScriptedChatModel(), chat_memory=True)
    for holder in agent, agent.memory, agent.preferences, coldagent.MCPClient:
        assert "Generator[" not in (text := pydoc.render_doc(holder, renderer=pydoc.plaintext))
        assert "Flow[" not in text
    assert (agent.memory.export.__name__, agent.memory.aexport.__name__) == ("export", "aexport")
    assert inspect.signature(agent.memory.turns).return_annotation == list[coldagent.Turn]
