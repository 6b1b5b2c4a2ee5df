"""The turn: screen the request, read memory, ask the model, run its tools, store, respond."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import RunnableConfig

from coldagent.errors import StoreError, ToolError
from coldagent.events import Event, Output, TextEvent, ToolResultEvent
from coldagent.flow import Emitting, Flow, parallel, run, shielded
from coldagent.memory.budget import Material, Prompt
from coldagent.memory.history import History
from coldagent.memory.keeper import Addition
from coldagent.memory.turns import Status, Turn
from coldagent.memory.words import query_in
from coldagent.messages import (
    calls_of,
    capped,
    finish_reason,
    for_storage,
    ran_out_of_tokens,
    sendable,
    text_of,
    with_text,
    without_reasoning,
)
from coldagent.providers.refusals import refusal_of
from coldagent.request import Request
from coldagent.response import ChatResponse, Preview, ToolExecution, Usage
from coldagent.turn.assistant import Assistant
from coldagent.turn.handler import notify
from coldagent.turn.model_call import empty_reply
from coldagent.turn.oversight import Oversight, oversight_in
from coldagent.turn.resent import not_yet_stored
from coldagent.turn.review import Answer, review
from coldagent.turn.schema import parse_schema
from coldagent.turn.state import TurnState, earlier_result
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
        theirs = (turn for turn in reversed(turns) if turn.member == history.log.address.member)
        latest = None if earlier else next(theirs, None)
        self._state = TurnState.after(latest, question, self._redactor)
        self._addition = Addition(tail, earlier, latest if self._state.steps else None)
        persona = assistant.persona if request.persona is None else request.persona
        schemas = (yield from assistant.open_tools()), self._schema and self._schema.json_schema
        summary = tail.note.summary if history.keeper.summarizer else None
        material = Material(
            question,
            [t for t in turns if t is not latest] if self._state.steps else turns + earlier,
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

    def _converse(self, config: RunnableConfig) -> Emitting[Event, Answer]:
        """Answer the model's tool calls until it replies in words that pass every check."""
        assistant, rounds, retries = self._assistant, 0, 0
        while True:
            # Text that may yet be rejected must not be seen, so it is sent once it has passed.
            reply = (
                yield from unstreamed(config, self._ask) if self._is_checked else self._ask(config)
            )
            if calls_of(reply) and assistant.toolbox:
                if ran_out_of_tokens(reply):  # the last call's arguments may be cut short
                    raise empty_reply(reply)
                if (rounds := rounds + 1) > assistant.max_tool_rounds:
                    raise ToolError(
                        f"The model still wanted tools after {assistant.max_tool_rounds} rounds. "
                        "Raise max_tool_rounds if the task needs more."
                    )
                yield from self._use_tools(reply, config)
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
            steps[:] = map(without_reasoning, steps)
            self._prompt = self._budget.prompt(self._material)

    def _ask(self, config: RunnableConfig) -> Emitting[Event, AIMessage]:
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
                self._replies.append(reply := (yield from ask(self._prompt)))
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

    def _use_tools(self, reply: AIMessage, config: RunnableConfig) -> Emitting[Event, None]:
        toolbox, state, caller = self._assistant.toolbox, self._state, self._history.caller
        assert toolbox
        approvers = self._assistant.approvers + (self._parent.approvers if self._parent else ())
        oversight = Oversight(
            self._history.is_anonymous, approvers, self._redactor, self._replies, self._was_erased
        )
        config = oversight.added_to(config, caller)
        calls, known = dict(zip(state.begin_round(reply), calls_of(reply), strict=True)), {}
        for index, call in calls.items():  # one at a time, as an approval may be asked of a person
            known[index] = self._repeated(call) or (
                yield from toolbox.refusal(call, caller, approvers)
            )
        finished: dict[int, ToolExecution] = {}

        def answer(index: int, call: Mapping[str, Any]) -> Flow[ToolResultEvent]:
            result, exception = known[index], None
            if not result:
                result, exception = yield from toolbox.run(call, caller, config)
            state.steps[index] = result
            name, text = call["name"] or "", text_of(capped(result))
            failed = getattr(result, "status", None) == "error"
            arguments = call["args"] if isinstance(call["args"], dict) else {}
            finished[index] = ToolExecution(name, arguments, text, failed, exception)
            return ToolResultEvent(call["id"], name, text, failed)

        for index, call in calls.items():
            if not known[index]:
                state.start(index, call)
        try:
            yield from parallel([answer(*each) for each in calls.items()])
        finally:
            self._executions += [finished[index] for index in sorted(finished)]

    def _repeated(self, call: Mapping[str, Any]) -> BaseMessage | None:
        """A call that ran before the turn was interrupted is not run again."""
        if not (old := self._addition.continues):
            return None
        result = earlier_result(old, call["name"], self._redactor.value(call["args"]))
        return result and result.model_copy(update={"tool_call_id": call["id"], "id": None})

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
            replace(turn, messages=[self._redactor.message(for_storage(m)) for m in turn.messages])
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
