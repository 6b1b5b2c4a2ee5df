"""The parts of an agent that are the same in every turn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import Runnable, ensure_config
from langchain_core.runnables.config import merge_configs

from coldagent.config import dotted
from coldagent.config.keys import suggest
from coldagent.errors import ConfigError, RequestError
from coldagent.flow import Flow
from coldagent.memory.tools import tools_for
from coldagent.messages.content import text_of, with_text
from coldagent.private_names import needed_for
from coldagent.prompt.framing import framed_work
from coldagent.prompt.parts import PromptParts
from coldagent.request import Caller, Request, persona_text
from coldagent.turn.delegate import DelegationTool, HandoffTool
from coldagent.turn.guardrails import Guardrails, Rejection
from coldagent.turn.handler import parse_handler
from coldagent.turn.model_call import Model
from coldagent.turn.retrieval import Retriever
from coldagent.turn.schema import Schema, parse_schema
from coldagent.turn.template import Template

if TYPE_CHECKING:
    from collections.abc import Callable

    from langchain_core.runnables import RunnableConfig

    from coldagent.config.context import Context
    from coldagent.config.sections import AgentKeys
    from coldagent.tools.toolbox import Toolbox
    from coldagent.turn.state import TurnState


class AgentBlueprint:
    """A blueprint holds an agent's model, persona, tools, retriever and guardrails."""

    def __init__(self, keys: AgentKeys, model: Runnable[Any, AIMessage], context: Context) -> None:
        self.name = keys.name or "Agent"
        self.model = Model(model)
        self.remembers = keys.chat_memory is not None
        self.persona: str | Template = persona_text(keys.system_message or "")
        if keys.system_template is not None:
            self.persona = Template(keys.system_template)
        self.schema = _parse_default_schema(keys.schema_)
        self._callbacks = [_callback(each, at) for at, each in enumerate(keys.callbacks)]
        self.max_tool_rounds = keys.max_tool_rounds
        self.input_guardrails = Guardrails(keys.input_guardrails, "input_guardrails")
        self.output_guardrails = Guardrails(keys.output_guardrails, "output_guardrails")
        if keys.output_guardrails:
            needed_for("output_guardrails")
        self.handler = parse_handler(keys.streaming_handler)
        self._retriever = None if keys.retriever is None else Retriever(keys.retriever)
        approve = dotted.function(keys.approve_tool, "approve_tool")
        self.approvers = (approve,) if approve else ()
        self._unchecked_names, self.needs_approval = _parse_needs_approval(keys.needs_approval)
        self.toolbox: Toolbox | None = None
        given_tools = [*keys.tools, *tools_for(keys.chat_memory)]
        if given_tools:
            from coldagent.tools import collect, toolbox

            needed_for("tools")
            if keys.name and any(
                isinstance(t, Runnable) and t.name == keys.name for t in keys.tools
            ):
                raise ConfigError(f"tools: '{keys.name}' is this agent's own name. Rename one.")
            self.toolbox = toolbox.Toolbox(collect.Collection(given_tools, context))
            self.model.offer(self.toolbox.schemas)
        tools = self.toolbox.tools if self.toolbox else []
        self.hands_off = any(isinstance(tool, HandoffTool) for tool in tools)
        self._check_approval_names()

    def with_callbacks(self, config: RunnableConfig | None) -> RunnableConfig | None:
        """The config with the agent's callbacks, of which a parent may already have passed some."""
        if not self._callbacks:
            return config
        config = ensure_config(config)
        given = config.get("callbacks") or []
        present = given if isinstance(given, list) else given.handlers
        added = [each for each in self._callbacks if each not in present]
        return merge_configs(config, {"callbacks": added})

    def tool_names(self) -> set[str] | None:
        """The tool names of this agent and its delegates. None until MCP servers have answered."""
        names = self.toolbox.names() if self.toolbox else set()
        for tool in self.toolbox.tools if self.toolbox else ():
            if isinstance(tool, DelegationTool):
                theirs = tool.agent.runnable.bound.blueprint.tool_names()
                names = None if names is None or theirs is None else names | theirs
        return names

    def check_can_pause(self, is_delegate: bool) -> None:
        if self.needs_approval and not (self.remembers or is_delegate):
            raise ConfigError("needs_approval: the turn waits in chat_memory. Give the agent one.")

    def open_tools(self) -> Flow[list[dict[str, Any]]]:
        """Every tool's schema, offered to the model. The first call reaches MCP servers."""
        if not self.toolbox:
            return []
        yield from self.toolbox.open()
        self._check_approval_names()
        self.model.offer(self.toolbox.schemas)
        return self.toolbox.schemas

    def screened(self, messages: list[BaseMessage], caller: Caller) -> Flow[list[BaseMessage]]:
        """The messages after the input guardrails. A blocked earlier turn is left out."""
        passed, is_blocked = list[BaseMessage](), False
        for at, message in enumerate(messages):
            if isinstance(message, HumanMessage):
                text = text_of(message)
                outcome = yield from self.input_guardrails.screen(text, caller)
                is_blocked = isinstance(outcome, Rejection)
                if isinstance(outcome, Rejection) and at == len(messages) - 1:
                    raise outcome.error
                if isinstance(outcome, str) and outcome != text:
                    message = with_text(message, outcome)
            if not is_blocked:
                passed.append(message)
        return passed

    def prompt_parts(
        self,
        request: Request,
        state: TurnState,
        schema: Schema | None,
        caller: Caller,
        config: RunnableConfig,
    ) -> Flow[PromptParts]:
        """Collect the parts of the prompt that do not come from memory."""
        persona = self.persona if request.persona is None else request.persona
        if isinstance(persona, Template):
            persona = persona.filled(caller, request.today)
        tool_schemas = yield from self.open_tools()
        reply_schema = schema.json_schema if schema else None
        retriever, query = self._retriever, text_of(state.question[-1])
        return PromptParts(
            state.question,
            persona="\n\n".join(filter(None, (persona, request.instructions))),
            schemas=[each for each in (tool_schemas, reply_schema) if each],
            instruction=(schema.instruction if schema else "") + framed_work(request.others_work),
            passages=(yield from retriever.passages(query, caller, config)) if retriever else (),
            steps=state.steps,
            today=request.today,
        )

    def description(self) -> dict[str, object]:
        """What is safe to show: no persona text, key or URL."""
        facts = {
            "name": None if self.name == "Agent" else self.name,
            "model": self.model.dialect.model_name,
            "system_message": f"{len(self.persona)} characters" if self.persona else None,
            "tools": self.toolbox.description() if self.toolbox else None,
            "input_guardrails": len(self.input_guardrails),
            "output_guardrails": len(self.output_guardrails),
            "retriever": self._retriever.name if self._retriever else None,
        }
        return {key: value for key, value in facts.items() if value}

    def _check_approval_names(self) -> None:
        """Check the names in `needs_approval`: a misspelt one would let its tool run unasked."""
        if self._unchecked_names and (names := self.tool_names()) is not None:
            if unknown := min(self._unchecked_names - names, default=None):
                raise ConfigError(
                    f"needs_approval: no tool is named '{unknown}'. {suggest(unknown, names)}"
                )
            self._unchecked_names = set()


def _parse_default_schema(given: object) -> Schema | None:
    try:
        return parse_schema(dotted.load(given, "schema"))
    except RequestError as error:
        raise ConfigError(f"schema: {error}") from None


def _callback(given: object, index: int) -> BaseCallbackHandler:
    path = f"callbacks.{index}"
    if not isinstance(handler := dotted.instance(given, path), BaseCallbackHandler):
        raise ConfigError(
            f"{path}: expected a LangChain callback handler, not {type(handler).__name__}."
        )
    return handler


def _parse_needs_approval(given: list[Any]) -> tuple[set[str], tuple[Callable[..., Any], ...]]:
    """The tool names in `needs_approval`, and all of it as functions. A name holds no dot."""
    names = {item for item in given if isinstance(item, str) and not {".", ":"} & set(item)}
    functions = [
        dotted.function(f, "needs_approval")
        for f in given
        if not (isinstance(f, str) and f in names)
    ]
    if None in functions:
        raise ConfigError("needs_approval: expected tool names, or a function.")
    if names:
        functions.insert(0, lambda name, arguments, caller: name in names)
    return names, tuple(functions)
