"""What an agent's turns are made from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.runnables import Runnable

from coldagent.config import dotted
from coldagent.errors import ConfigError
from coldagent.providers.dialect import Dialect
from coldagent.request import persona_text
from coldagent.turn.guardrails import Guardrails
from coldagent.turn.handler import parse_handler

if TYPE_CHECKING:
    from coldagent.config.context import Context
    from coldagent.config.sections import AgentKeys
    from coldagent.flow import Flow
    from coldagent.tools.toolbox import Toolbox
    from coldagent.turn.model_call import Model


class Parts:
    def __init__(self, keys: AgentKeys, model: Model, context: Context) -> None:
        self.name = keys.name or "Agent"
        self.model = self._plain_model = model
        self.dialect = Dialect(model)
        self.persona = keys.system_message and persona_text(keys.system_message)
        self.max_tool_rounds = keys.max_tool_rounds
        self.input_guardrails = Guardrails(keys.input_guardrails, "input_guardrails")
        self.output_guardrails = Guardrails(keys.output_guardrails, "output_guardrails")
        self.handler = parse_handler(keys.streaming_handler)
        self.retriever = dotted.instance(keys.retriever, "retriever")
        if self.retriever is not None and not hasattr(self.retriever, "ainvoke"):
            raise ConfigError(
                "retriever: expected a LangChain retriever, such as vector_store.as_retriever()."
            )
        approve = dotted.function(keys.approve_tool, "approve_tool")
        self.toolbox: Toolbox | None = None
        self._bound: list[dict[str, Any]] = []
        if keys.tools:
            from coldagent.tools import collect, toolbox

            if keys.name and any(
                isinstance(t, Runnable) and t.name == keys.name for t in keys.tools
            ):
                raise ConfigError(f"tools: '{keys.name}' is this agent's own name. Rename one.")
            self.toolbox = toolbox.Toolbox(collect.Collection(keys.tools, context), approve)
            self._bind(self.toolbox.schemas)

    def open_tools(self) -> Flow[list[dict[str, Any]]]:
        """Every tool's schema, with the model bound to them. The first call reaches MCP servers."""
        if self.toolbox:
            yield from self.toolbox.open()
            if self.toolbox.schemas is not self._bound:
                self._bind(self.toolbox.schemas)
        return self._bound

    def description(self) -> dict[str, object]:
        """What is safe to show: no persona text, key or URL."""
        facts = {
            "name": self.name != "Agent" and self.name,
            "model": self.dialect.model_name,
            "system_message": self.persona and f"{len(self.persona)} characters",
            "tools": self.toolbox and self.toolbox.description(),
            "input_guardrails": len(self.input_guardrails),
            "output_guardrails": len(self.output_guardrails),
            "retriever": self.retriever is not None and type(self.retriever).__name__,
        }
        return {key: value for key, value in facts.items() if value}

    def _bind(self, schemas: list[dict[str, Any]]) -> None:
        plain: Any = self._plain_model
        try:
            self.model = plain.bind_tools(schemas) if schemas else plain
        except (AttributeError, NotImplementedError):
            raise ConfigError(f"tools: {self.dialect.model_name} cannot call tools.") from None
        self._bound = schemas
