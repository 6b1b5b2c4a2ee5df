"""The turn: screen the request, read memory, ask the model, run its tools, store, respond."""

import logging
from dataclasses import replace
from functools import partial, reduce

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import RunnableConfig

from coldagent.errors import StoreError, ToolError
from coldagent.events import Event, Output, TextEvent
from coldagent.flow import Emitting, Flow, run, shielded
from coldagent.memory.budget import Material, Prompt
from coldagent.memory.history import History
from coldagent.memory.keeper import Addition
from coldagent.memory.turns import Status, Turn, as_sent
from coldagent.memory.words import query_in
from coldagent.messages import (
    calls_of,
    finish_reason,
    for_storage,
    sendable,
    text_of,
    with_text,
    without_signed_reasoning,
)
from coldagent.providers.refusals import refusal_of
from coldagent.providers.replies import Reply, empty_reply
from coldagent.request import Request
from coldagent.response import ChatResponse, Preview, ToolExecution, Usage
from coldagent.turn import graph
from coldagent.turn.assistant import Assistant
from coldagent.turn.handler import notify
from coldagent.turn.oversight import Oversight, oversight_in
from coldagent.turn.resent import not_yet_stored
from coldagent.turn.review import Answer, review
from coldagent.turn.schema import parse_schema
from coldagent.turn.state import TurnState
from coldagent.turn.tool_rounds import ToolRounds
from coldagent.turn.tracing import traced, unstreamed

MAX_RETRIES = 2
"""How often the model is asked again after a guardrail or the schema rejects its reply."""
SUMMARY_CALLS = 4
"""Bounds how long one user waits while a backlog of turns is summarised."""
logger = logging.getLogger("coldagent")


class Engine:
    """Steps one turn's state until it has an answer, and stores it."""

    def __init__(self, assistant: Assistant, history: History, request: Request) -> None:
        self._assistant, self._history, self._request = assistant, history, request
        self._budget, self._redactor = history.keeper.budget, history.redactor
        self._schema = None if request.schema is None else parse_schema(request.schema)
        self._is_checked = bool(assistant.output_guardrails or self._schema)
        self._state = TurnState(request.messages)
        self._replies: list[AIMessage] = []
        self._executions: list[ToolExecution] = []

    def run(
        self, config: RunnableConfig | None, *, streaming: bool
    ) -> Emitting[Output, ChatResponse]:
        self._streaming = streaming or self._assistant.handler is not None
        return traced(self._assistant.name, self._request.messages, config, self._reported)

    def preview(self) -> Flow[Preview]:
        yield from self._prepare({})
        messages = [message.model_copy(deep=True) for message in self._prompt.messages]
        tokens = self._budget.tokens(self._material, self._prompt)
        return Preview(messages, tokens, self._budget.max_tokens)

    def _reported(self, config: RunnableConfig) -> Emitting[Output, ChatResponse]:
        handler, self._parent = self._assistant.handler, oversight_in(config)
        if self._parent:
            self._redactor += self._parent.redactor
        try:
            response = yield from self._answered(config)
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

    def _answered(self, config: RunnableConfig) -> Emitting[Event, ChatResponse]:
        yield from self._prepare(config)
        answer = None
        try:
            answer = yield from self._converse(config)
            yield from unstreamed(config, partial(self._store, answer.message))
        except BaseException as error:
            if graph.is_pause(error):
                graph.hold(self._pause_key(config), self._state.steps)
            if answer and isinstance(error, StoreError):
                error.response = self._response(answer)
            elif self._state.has_acted and isinstance(error, GeneratorExit):
                run(self._store_interrupted())  # a flow that is being collected has no driver
            elif self._state.has_acted:
                yield from shielded(self._store_interrupted())
            raise
        return self._response(answer)

    def _prepare(self, config: RunnableConfig) -> Flow[None]:
        assistant, history, request = self._assistant, self._history, self._request
        question = yield from assistant.screened(request.messages)
        tail = yield from history.load()
        turns, earlier = tail.turns, list[Turn]()
        if assistant.remembers and len(question) > 1:
            *sent, last = history.turns_from(question)
            earlier, question = not_yet_stored(sent, turns, self._redactor), last.messages
        else:
            question = as_sent(question)
        latest = None if earlier else self._interrupted(turns, question, config)
        self._addition = Addition(tail, earlier, latest)
        held = graph.take(self._pause_key(config)) if graph.task_in(config) else None
        self._state = TurnState(question, held or (latest.messages[1:] if latest else []))
        persona = assistant.persona if request.persona is None else request.persona
        schemas = (yield from assistant.open_tools()), self._schema and self._schema.json_schema
        summary = tail.note.summary if history.keeper.summarizer else None
        material = Material(
            question,
            [t for t in turns if t is not latest] if latest else turns + earlier,
            "\n\n".join(filter(None, (persona, request.instructions))),
            tail.profile.system_text,
            summary.text if summary else "",
            [each for each in schemas if each],
            self._schema.instruction if self._schema else "",
            (yield from assistant.passages(query := text_of(question[-1]), config)),
            steps=self._state.steps,
        )
        prompt = self._budget.prompt(material)
        if assistant.recall and (prompt.window.start or prompt.window.abridged):
            ranking = yield from assistant.recall.rank(tail.search, material.turns, query_in(query))
            prompt = self._budget.prompt(material := material._replace(ranking=ranking))
        self._material, self._first_prompt, self._prompt = material, prompt, prompt

    def _interrupted(
        self, turns: list[Turn], question: list[BaseMessage], config: RunnableConfig
    ) -> Turn | None:
        """The turn that this question continues: the user's latest, or one that a graph paused."""
        theirs = (
            turn for turn in reversed(turns) if turn.member == self._history.log.address.member
        )
        turn = next(theirs, None)
        if task := graph.task_in(config):
            turn = next((t for t in reversed(turns) if graph.was_paused(t.messages, task)), turn)
        if turn and turn.status == "interrupted":
            is_same = self._redactor.message(question[-1]).content == turn.messages[0].content
            return turn if is_same else None
        return None

    def _pause_key(self, config: RunnableConfig) -> object:
        log, markers = self._history.log, self._addition.basis.cursor.markers
        return graph.task_in(config), log.address, markers, text_of(self._request.messages[-1])

    def _converse(self, config: RunnableConfig) -> Emitting[Event, Answer]:
        """Answer the model's tool calls until it replies in words that pass every check."""
        assistant, rounds, retries, tools = self._assistant, 0, 0, self._tool_rounds()
        if tools and graph.was_paused(self._state.steps, graph.task_in(config)):
            yield from tools.resume_graph(config)
            self._refit()
        while True:
            # Text that may yet be rejected must not be seen, so it is sent once it has passed.
            asking = unstreamed(config, self._ask) if self._is_checked else self._ask(config)
            reply, broken = yield from asking
            if calls_of(reply) and tools:
                if (rounds := rounds + 1) > assistant.max_tool_rounds:
                    raise ToolError(
                        f"The model still wanted tools after {assistant.max_tool_rounds} rounds. "
                        "Raise max_tool_rounds if the task needs more."
                    )
                self._state.begin_round(reply)
                yield from tools.answer(config, broken)
            elif not text_of(reply).strip():
                raise empty_reply(reply)
            elif not self._is_checked:
                return Answer(reply)
            else:
                outcome = yield from review(reply, assistant.output_guardrails, self._schema)
                if isinstance(outcome, Answer):
                    if self._streaming:
                        yield from self._emit(TextEvent(text_of(outcome.message)))
                    return outcome
                if outcome.reprompt is None or (retries := retries + 1) > MAX_RETRIES:
                    raise outcome.error
                self._state.reject(reply, sendable(HumanMessage(outcome.reprompt)))
            self._refit()

    def _refit(self) -> None:
        before, steps = self._prompt.messages, self._state.steps
        self._prompt = self._budget.prompt(self._material)
        if self._prompt.messages[: len(before)] != before:
            steps[:] = map(without_signed_reasoning, steps)
            self._prompt = self._budget.prompt(self._material)

    def _ask(self, config: RunnableConfig) -> Emitting[Event, Reply]:
        """If the provider refuses the prompt, ask again with less of it."""
        ask = partial(
            self._assistant.model.ask,
            config=config,
            schema=self._schema,
            caches=bool(self._budget.evict_to),
            emit=self._emit if self._streaming and not self._is_checked else None,
        )
        refusal, smaller, self._has_spoken = None, iter(list[Prompt]()), False
        while True:
            try:
                reply = yield from ask(self._prompt)
                self._replies.append(reply.message)
                return reply
            except Exception as error:
                if self._has_spoken or not (cause := refusal_of(error)):
                    raise
                if refusal is None:
                    refusal = error
                    smaller = self._budget.smaller(
                        self._material, self._prompt, cause == "too long"
                    )
            if not (
                less := next((p for p in smaller if p.messages != self._prompt.messages), None)
            ):
                raise refusal
            logger.warning("The provider refused a prompt as %s. Less of it is sent.", cause)
            self._prompt = less

    def _tool_rounds(self) -> ToolRounds | None:
        if not (toolbox := self._assistant.toolbox):
            return None
        history, parent, old = self._history, self._parent, self._addition.continues
        approvers = self._assistant.approvers + (parent.approvers if parent else ())
        oversight = Oversight(
            history.is_anonymous, approvers, self._redactor, self._replies, self._was_erased
        )
        inherited = old.messages if old else ()
        return ToolRounds(
            toolbox, self._state, history.caller, oversight, inherited, self._executions
        )

    def _emit(self, event: Event) -> Emitting[Event, None]:
        self._has_spoken = True
        if self._assistant.handler and isinstance(event, TextEvent):
            yield from notify(self._assistant.handler.on_partial_response, event.text)
        yield event

    def _store(self, answer: AIMessage | None, config: RunnableConfig) -> Flow[None]:
        if not self._assistant.remembers or (
            self._parent and (yield from self._parent.was_erased())
        ):
            return
        state, history, steps = self._state, self._history, self._state.tool_steps
        if self._assistant.output_guardrails:  # they have not seen what was said around tool calls
            steps = [with_text(step, "") if calls_of(step) else step for step in steps]
        messages = [*state.question, *steps, *([answer] if answer else [])]
        status: Status = "complete" if answer else "interrupted"
        turns = [
            *self._addition.turns,
            Turn(state.id, messages, status, history.log.address.member),
        ]
        turns = [
            replace(
                turn,
                messages=[
                    self._redactor.message(for_storage(m, bool(answer))) for m in turn.messages
                ],
            )
            for turn in turns
        ]
        addition, replies = yield from history.keeper.with_cut(
            replace(self._addition, turns=turns),
            self._first_prompt,
            config,
            SUMMARY_CALLS if answer else 0,
        )
        self._replies += replies
        yield from history.save(addition)

    def _store_interrupted(self) -> Flow[None]:
        try:
            yield from self._store(None, {})
        except Exception as error:  # the caller must get the error that ended the turn
            logger.error(
                "An interrupted turn's tool calls were not stored: %s.", type(error).__name__
            )

    def _was_erased(self) -> Flow[bool]:
        erased = yield from self._history.log.was_erased_since(self._addition.basis.cursor)
        return erased or bool(self._parent and (yield from self._parent.was_erased()))

    def _response(self, answer: Answer) -> ChatResponse:
        raw = answer.message
        if len(self._replies) > 1:
            usage = reduce(add_usage, (reply.usage_metadata for reply in self._replies), None)
            raw = raw.model_copy(update={"usage_metadata": usage})
        model = raw.response_metadata.get("model_name") or self._assistant.model.dialect.model_name
        return ChatResponse(
            message=text_of(raw),
            metadata={"model": model, "finish_reason": finish_reason(raw)},
            usage=Usage.of(raw),
            raw=raw,
            tool_execution_requests=self._executions,
            data=answer.data,
            sources=self._prompt.sources,
        )
