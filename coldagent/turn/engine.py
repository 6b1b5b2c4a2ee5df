"""The turn: read memory, ask the model, run its tools, store, respond."""

import logging
from dataclasses import replace
from functools import partial, reduce

from langchain_core.messages import AIMessage
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import RunnableConfig

from coldagent.errors import StoreError
from coldagent.events import Event, Output
from coldagent.flow import Emitting, Flow, run, shielded
from coldagent.memory.calls import pending_in, waiting
from coldagent.memory.history import History
from coldagent.memory.turns import Turn
from coldagent.messages import calls_of, finish_reason, text_of, with_text
from coldagent.request import Request
from coldagent.response import ChatResponse, Preview, ToolExecution, Usage
from coldagent.turn import closing, graph, opening
from coldagent.turn.assistant import Assistant
from coldagent.turn.dialogue import Dialogue, Ending, paused
from coldagent.turn.handler import notify
from coldagent.turn.oversight import Oversight, oversight_in
from coldagent.turn.schema import parse_schema
from coldagent.turn.state import TurnState
from coldagent.turn.stop import Stop
from coldagent.turn.tool_rounds import ToolRounds
from coldagent.turn.tracing import traced, unstreamed

logger = logging.getLogger("coldagent")


class Engine:
    """Takes one turn from its request to its response."""

    _opening: opening.Opening
    _dialogue: Dialogue

    def __init__(
        self,
        assistant: Assistant,
        history: History,
        request: Request,
        config: RunnableConfig | None = None,
    ) -> None:
        self._config = config
        self._assistant, self._history, self._request = assistant, history, request
        self._schema = parse_schema(request.schema)
        self._redactor, self._caller = history.redactor, history.caller
        self._parent: Oversight | None = None
        self._replies: list[AIMessage] = []
        self._executions: list[ToolExecution] = []

    def run(self, *, streaming: bool, stop: Stop | None = None) -> Emitting[Output, ChatResponse]:
        start = partial(self._reported, streaming=streaming, stop=stop)
        return traced(self._assistant.name, self._request.messages, self._config, start)

    def preview(self) -> Flow[Preview]:
        dialogue = yield from self._prepare(self._config or {}, writes=False)
        budget, prompt = self._history.keeper.budget, dialogue.prompt
        messages = [message.model_copy(deep=True) for message in prompt.messages]
        return Preview(messages, budget.tokens(dialogue.material, prompt), budget.max_tokens)

    def _reported(
        self, config: RunnableConfig, streaming: bool, stop: Stop | None
    ) -> Emitting[Output, ChatResponse]:
        handler, self._parent = self._assistant.handler, oversight_in(config)
        if self._parent:
            self._redactor += self._parent.redactor
        try:
            response = yield from self._answered(config, streaming or handler is not None, stop)
        except Exception as error:
            if self._executions:
                error.__dict__["tool_execution_requests"] = self._executions
                names = ", ".join(execution.name for execution in self._executions)
                error.add_note(f"Before this, the turn handled calls to: {names}.")
            yield from notify(handler and handler.on_error, error)
            raise
        finally:
            if self._parent:
                self._parent.replies.extend(self._replies)
        try:
            yield from notify(handler and handler.on_complete_response, response)
        except Exception as error:  # the turn is stored, so a caller that retried would double it
            logger.error("on_complete_response raised %s.", type(error).__name__)
        yield response
        return response

    def _answered(
        self, config: RunnableConfig, streaming: bool, stop: Stop | None
    ) -> Emitting[Event, ChatResponse]:
        dialogue = self._dialogue = yield from self._prepare(config, writes=True)
        state, ending = dialogue.state, None
        if self._request.answers:
            self._opening = yield from opening.claimed(self._history, self._opening)
            state.steps[:] = self._opening.turn.messages[1:]
            if waiting(state.steps):
                return self._response(paused(""), self._opening.turn)
            state.has_acted = True
        try:
            ending = yield from dialogue.run(config, self._tool_rounds(stop), streaming, stop)
            stored = yield from unstreamed(config, partial(self._store, ending))
        except BaseException as error:
            if graph.is_pause(error):
                graph.hold(self._pause_key(config), state.steps)
            if ending and isinstance(error, StoreError):
                error.response = self._response(ending, None)
            elif state.has_acted and isinstance(error, GeneratorExit):
                run(self._store_interrupted())  # a flow that is being collected has no driver
            elif state.has_acted:
                yield from shielded(self._store_interrupted())
            raise
        return self._response(ending, stored)

    def _prepare(self, config: RunnableConfig, writes: bool) -> Flow[Dialogue]:
        assistant, history, request = self._assistant, self._history, self._request
        slot, given = self._parent and self._parent.delegation, config.get("configurable", {})
        if context := given.get("context") if request.context is None else request.context:
            self._caller = self._caller.with_context(context)
        assistant.check_can_pause(is_delegate=bool(slot))
        if assistant.input_guardrails:
            request = replace(
                request, messages=(yield from assistant.screened(request.messages, self._caller))
            )
        if request.answers:
            start = yield from opening.for_answers(history, request)
            self._schema = parse_schema(start.request.schema)
        elif assistant.remembers:
            start = yield from opening.for_question(
                history, request, self._redactor, config, writes
            )
        else:
            start = yield from opening.without_history(history, request)
        self._opening, asked = start, 1 if assistant.remembers else len(start.turn.messages)
        held = graph.take(self._pause_key(config)) if graph.task_in(config) else None
        steps = held or (slot and slot.steps) or start.turn.messages[asked:]
        state = TurnState(start.turn.messages[:asked], steps)
        budget = history.keeper.budget
        material = yield from assistant.material_for(
            start.request, state, self._schema, self._caller, config
        )
        material, prompt = yield from history.keeper.prompt(history.log, start.past, material)
        return Dialogue(
            assistant, self._caller, budget, self._schema, state, material, prompt, self._replies
        )

    def _pause_key(self, config: RunnableConfig) -> object:
        markers, question = self._opening.past.cursor.markers, self._opening.turn.messages[-1:]
        asked = text_of((self._request.messages or question)[-1])
        return graph.task_in(config), self._history.log.address, markers, asked

    def _tool_rounds(self, stop: Stop | None) -> ToolRounds | None:
        if not (toolbox := self._assistant.toolbox):
            return None
        assistant, parent, state = self._assistant, self._parent, self._dialogue.state
        oversight = Oversight(
            self._history.is_anonymous,
            assistant.approvers + (parent.approvers if parent else ()),
            assistant.gates + (parent.gates if parent else ()),
            # A tool's own code, which may call an agent, cannot wait for an answer.
            bool(parent.delegation and parent.can_pause) if parent else True,
            self._redactor,
            self._replies,
            self._was_erased,
        )
        return ToolRounds(toolbox, state, self._caller, oversight, self._executions, stop)

    def _store(self, ending: Ending, config: RunnableConfig) -> Flow[Turn | None]:
        state, history, start, parent = (
            self._dialogue.state,
            self._history,
            self._opening,
            self._parent,
        )
        steps, has_text = (
            state.tool_steps,
            bool(text_of(ending.message)) and ending.status != "interrupted",
        )
        if self._assistant.output_guardrails:  # they have not seen what was said around tool calls
            steps = [with_text(step, "") if calls_of(step) else step for step in steps]
        is_paused = ending.status == "interrupted" and not ending.is_failure
        if is_paused and parent and parent.delegation:  # the parent's turn waits in its place
            parent.delegation.steps = closing.storable(steps, "interrupted", self._redactor)
            is_paused = False
            if not state.has_acted:
                return None
        if not self._assistant.remembers or (parent and (yield from parent.was_erased())):
            return None
        addition = start.addition
        if addition.replaces and not has_text:  # they go only once there is an answer
            if not (is_paused or state.has_acted):
                return None
            addition = replace(addition, replaces=())
        turn = replace(
            start.turn,
            messages=[*state.question, *steps, *[ending.message] * has_text],
            status=ending.status,
            request=opening.saved_request(start.request, self._redactor) if is_paused else None,
        )
        prompt = self._dialogue.first_prompt
        return (
            yield from closing.store(
                history, addition, turn, self._redactor, prompt, self._replies, config
            )
        )

    def _store_interrupted(self) -> Flow[None]:
        try:
            yield from self._store(Ending(AIMessage(""), "interrupted", is_failure=True), {})
        except Exception as error:  # the caller must get the error that ended the turn
            logger.error(
                "An interrupted turn's tool calls were not stored: %s.", type(error).__name__
            )

    def _was_erased(self) -> Flow[bool]:
        erased = yield from self._history.log.was_erased_since(self._opening.past.cursor)
        return erased or bool(self._parent and (yield from self._parent.was_erased()))

    def _response(self, ending: Ending, stored: Turn | None) -> ChatResponse:
        raw, pending = ending.message, pending_in(stored)
        metadata = raw.response_metadata
        if len(self._replies) > 1 or ending.status != "complete":
            usage = reduce(add_usage, (reply.usage_metadata for reply in self._replies), None)
            raw = raw.model_copy(update={"usage_metadata": usage})
        if stored:
            listed = {"pending": [vars(call) for call in pending]} if pending else {}
            # On a copy, since a LangChain cache gives the same message to the next user.
            ours = {**metadata, "turn_id": stored.id, **listed}
            raw = raw.model_copy(update={"response_metadata": ours})
        model = metadata.get("model_name") or self._assistant.model.dialect.model_name
        return ChatResponse(
            message=text_of(raw),
            metadata={"model": model, "finish_reason": finish_reason(raw)},
            usage=Usage.of(raw),
            raw=raw,
            tool_execution_requests=self._executions,
            data=ending.data,
            sources=self._dialogue.prompt.sources,
            turn_id=stored.id if stored else None,
            pending=pending,
        )
