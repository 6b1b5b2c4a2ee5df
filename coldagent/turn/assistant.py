"""Who answers: a model with a persona, sources to draw on, tools, and checks on its words."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable

from coldagent.config import dotted
from coldagent.errors import ConfigError
from coldagent.flow import Flow, either
from coldagent.messages import text_of, with_text
from coldagent.request import persona_text
from coldagent.turn.guardrails import Guardrails, Rejection
from coldagent.turn.handler import parse_handler
from coldagent.turn.model_call import Model

if TYPE_CHECKING:
    from langchain_core.documents import Document
    from langchain_core.runnables import RunnableConfig

    from coldagent.config.context import Context
    from coldagent.config.sections import AgentKeys
    from coldagent.memory.recall import Recall
    from coldagent.tools.toolbox import Toolbox


class Assistant:
    def __init__(self, keys: AgentKeys, model: Runnable[Any, AIMessage], context: Context) -> None:
        self.name = keys.name or "Agent"
        self.model = Model(model)
        self.remembers = keys.chat_memory is not None
        self.persona = persona_text(keys.system_message or "")
        self.max_tool_rounds = keys.max_tool_rounds
        self._input_guardrails = Guardrails(keys.input_guardrails, "input_guardrails")
        self.output_guardrails = Guardrails(keys.output_guardrails, "output_guardrails")
        self.handler = parse_handler(keys.streaming_handler)
        self._retriever = dotted.instance(keys.retriever, "retriever")
        if self._retriever is not None and not hasattr(self._retriever, "ainvoke"):
            raise ConfigError(
                "retriever: expected a LangChain retriever, such as vector_store.as_retriever()."
            )
        approve = dotted.function(keys.approve_tool, "approve_tool")
        self.approvers = (approve,) if approve else ()
        self.recall: Recall | None = None
        if keys.chat_memory and keys.chat_memory.recall:
            from coldagent.memory import recall

            self.recall = recall.Recall(keys.chat_memory.recall)
        self.toolbox: Toolbox | None = None
        if keys.tools:
            from coldagent.tools import collect, toolbox

            if keys.name and any(
                isinstance(t, Runnable) and t.name == keys.name for t in keys.tools
            ):
                raise ConfigError(f"tools: '{keys.name}' is this agent's own name. Rename one.")
            self.toolbox = toolbox.Toolbox(collect.Collection(keys.tools, context))
            self.model.offer(self.toolbox.schemas)

    def open_tools(self) -> Flow[list[dict[str, Any]]]:
        """Every tool's schema, offered to the model. The first call reaches MCP servers."""
        if not self.toolbox:
            return []
        yield from self.toolbox.open()
        self.model.offer(self.toolbox.schemas)
        return self.toolbox.schemas

    def screened(self, messages: list[BaseMessage]) -> Flow[list[BaseMessage]]:
        passed = list(messages)
        for at, message in enumerate(messages if self._input_guardrails else ()):
            if isinstance(message, HumanMessage):
                outcome = yield from self._input_guardrails.screen(text := text_of(message))
                if isinstance(outcome, Rejection):
                    raise outcome.error
                passed[at] = message if outcome == text else with_text(message, outcome)
        return passed

    def passages(self, query: str, config: RunnableConfig) -> Flow[list[Document]]:
        if self._retriever is None or not query:
            return []
        found = yield from either(self._retriever.invoke, self._retriever.ainvoke, query, config)
        if not isinstance(found, list) or not all(hasattr(d, "page_content") for d in found):
            raise ConfigError("retriever: it must return a list of LangChain Documents.")
        return found

    def description(self) -> dict[str, object]:
        """What is safe to show: no persona text, key or URL."""
        facts = {
            "name": self.name != "Agent" and self.name,
            "model": self.model.dialect.model_name,
            "system_message": self.persona and f"{len(self.persona)} characters",
            "tools": self.toolbox and self.toolbox.description(),
            "input_guardrails": len(self._input_guardrails),
            "output_guardrails": len(self.output_guardrails),
            "retriever": self._retriever is not None and type(self._retriever).__name__,
        }
        return {key: value for key, value in facts.items() if value}
