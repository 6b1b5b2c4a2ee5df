"""The turn: read memory, ask the model, run its tools, store, respond."""

import logging
from asyncio import CancelledError
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce

from langchain_core.messages import AIMessage
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation import paused
from coldagent.conversation.calls import pending
from coldagent.conversation.pending_write import StaleError
from coldagent.conversation.turn import Turn
from coldagent.errors import StoreError
from coldagent.events import Event, Output
from coldagent.flow import Emitting, Flow, run, shielded
from coldagent.memory.history import History
from coldagent.messages.content import finish_reason, text_of
from coldagent.request import Request
from coldagent.response import ChatResponse, Preview, ToolExecution, Usage
from coldagent.turn import graph
from coldagent.turn import start as opening
from coldagent.turn.blueprint import Assistant
from coldagent.turn.handler import notify
from coldagent.turn.loop import Dialogue, Ending, waiting
from coldagent.turn.parent import Oversight, oversight_in
from coldagent.turn.recorder import SUMMARY_CALLS, Recorder
from coldagent.turn.schema import parse_schema
from coldagent.turn.stop import Stop
from coldagent.turn.stored_form import StoredForm
from coldagent.turn.tool_rounds import ToolRounds
from coldagent.turn.tracing import traced, unstreamed

logger = logging.getLogger("coldagent")


class Engine:
    """Takes one turn from its request to its response."""

    _opening: opening.Opening
    _dialogue: Dialogue
    _recorder: Recorder | None = None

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
        try:
            return (
                yield from traced(self._assistant.name, self._request.messages, self._config, start)
            )
        except (CancelledError, KeyboardInterrupt):
            if self._recorder:
                yield from shielded(self._recorder.after_cancellation())
            raise

    def preview(self) -> Flow[Preview]:
        dialogue, _ = yield from self._prepare(self._config or {}, writes=False)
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
        attempts = self._history.log.attempts()
        while True:
            next(attempts)
            dialogue, recorder = yield from self._prepare(config, writes=True)
            self._dialogue, self._recorder = dialogue, recorder
            if not (self._request.answers and pending(dialogue.state.steps)):
                break
            with suppress(StaleError):  # another request has answered another call meanwhile
                stored = yield from recorder.finish(None, "interrupted", config)
                return self._response(waiting(""), stored)
        ending, tools = None, self._tool_rounds(recorder, stop)
        try:
            ending = yield from dialogue.run(config, tools, streaming, stop)
            has_text = ending.status != "interrupted" and text_of(ending.message)
            finish = partial(recorder.finish, ending.message if has_text else None, ending.status)
            stored = yield from unstreamed(config, finish)
        except BaseException as error:
            if graph.is_pause(error):
                paused.keep(self._history.log.address, self._pause_key(config), dialogue.state)
            if ending and isinstance(error, StoreError):
                error.response = self._response(ending, None)
            elif isinstance(error, GeneratorExit):
                run(recorder.after_failure())  # a flow that is being collected has no driver
            else:
                yield from shielded(recorder.after_failure())
            raise
        return self._response(ending, stored)

    def _prepare(self, config: RunnableConfig, writes: bool) -> Flow[tuple[Dialogue, Recorder]]:
        assistant, history = self._assistant, self._history
        start = self._opening = yield from self._open(config, writes)
        if graph.task_in(config):
            start.state = paused.take(history.log.address, self._pause_key(config)) or start.state
        summary_calls = (yield from self._summarize_gap(config)) if writes else 0
        material = yield from assistant.material_for(
            start.request, start.state, self._schema, self._caller, config
        )
        material, prompt = yield from history.keeper.prompt(history.log, start.past, material)
        dialogue = Dialogue(
            assistant,
            self._caller,
            history.keeper.budget,
            self._schema,
            start.state,
            material,
            prompt,
            self._replies,
        )
        recorder = Recorder(
            history if assistant.remembers else None,
            start,
            StoredForm(start, self._redactor, hides_remarks=bool(assistant.output_guardrails)),
            prompt.edge,
            self._replies,
            self._parent,
            summary_calls,
        )
        return dialogue, recorder

    def _open(self, config: RunnableConfig, writes: bool) -> Flow[opening.Opening]:
        assistant, history, request = self._assistant, self._history, self._request
        delegation = self._parent.delegation if self._parent else None
        given = config.get("configurable", {})
        if context := given.get("context") if request.context is None else request.context:
            self._caller = self._caller.with_context(context)
        assistant.check_can_pause(is_delegate=bool(delegation))
        if assistant.input_guardrails:
            screened = yield from assistant.screened(request.messages, self._caller)
            request = replace(request, messages=screened)
        if request.answers:
            start = yield from opening.for_answers(history, request)
            self._schema = parse_schema(start.request.schema)
            return start
        steps = delegation.steps if delegation else ()
        if not assistant.remembers:
            return (yield from opening.without_history(history, request, steps))
        return (
            yield from opening.for_question(history, request, self._redactor, config, writes, steps)
        )

    def _summarize_gap(self, config: RunnableConfig) -> Flow[int]:
        """Close any gap between the summary and the window. Gives how many summary calls remain."""
        start, keeper = self._opening, self._history.keeper
        if not keeper.summarizer:
            return 0
        fold = partial(keeper.missing_summaries, start.past, SUMMARY_CALLS)
        if (made := (yield from unstreamed(config, fold))) is None:
            return SUMMARY_CALLS
        summaries, replies = made
        self._replies += replies
        note = start.past.note._replace(summaries=(*start.past.note.summaries, *summaries))
        start.past = start.past._replace(note=note)
        start.addition = replace(start.addition, summaries=summaries)
        return max(0, SUMMARY_CALLS - len(replies)) if summaries else 0

    def _pause_key(self, config: RunnableConfig) -> object:
        start = self._opening
        return graph.task_in(config), start.past.cursor.markers, text_of(start.state.question[-1])

    def _tool_rounds(self, recorder: Recorder, stop: Stop | None) -> ToolRounds | None:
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
        return ToolRounds(toolbox, state, recorder, self._caller, oversight, self._executions, stop)

    def _was_erased(self) -> Flow[bool]:
        erased = yield from self._history.log.was_erased_since(self._opening.past.cursor)
        return erased or bool(self._parent and (yield from self._parent.was_erased()))

    def _response(self, ending: Ending, stored: Turn | None) -> ChatResponse:
        raw, calls = ending.message, deepcopy(stored.pending) if stored else []
        metadata = raw.response_metadata
        if len(self._replies) > 1 or ending.status != "complete":
            usage = reduce(add_usage, (reply.usage_metadata for reply in self._replies), None)
            raw = raw.model_copy(update={"usage_metadata": usage})
        if stored:
            listed = {"pending": [vars(call) for call in calls]} if calls else {}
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
            pending=calls,
        )
