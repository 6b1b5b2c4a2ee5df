"""The turn: screen the request, read memory, ask the model, run its tools, store, respond."""

from __future__ import annotations

import logging
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.messages.ai import add_usage

from coldagent.errors import RequestError, StoreError, ToolError
from coldagent.flow import Flow, either
from coldagent.memory.conversation import Conversation, Saving
from coldagent.messages import (
    calls_of,
    finish_reason,
    for_storage,
    ran_out_of_tokens,
    sendable,
    text_of,
    with_call_ids,
    with_text,
)
from coldagent.request import Request
from coldagent.response import ChatResponse, Preview, ToolExecution, Usage
from coldagent.tools.delegate import with_caller
from coldagent.turn.guardrails import Rejection
from coldagent.turn.handler import notify
from coldagent.turn.model_call import ask, ask_streaming, empty_reply
from coldagent.turn.prompt import Prompt
from coldagent.turn.review import Answer, review
from coldagent.turn.schema import parse_schema
from coldagent.turn.tracing import traced, unstreamed

if TYPE_CHECKING:
    from collections.abc import Callable

    from langchain_core.runnables import RunnableConfig

    from coldagent.turn.parts import Parts

MAX_RETRIES = 2
"""How often the model is asked again after a guardrail or the schema rejects its reply."""
logger = logging.getLogger("coldagent")


class RunningTurn:
    """One call's state. Nothing is stored until `_store`, so any failure before it leaves none."""

    def __init__(self, parts: Parts, conversation: Conversation, request: Request) -> None:
        if conversation.policy.remembers and not isinstance(request.messages[0], HumanMessage):
            raise RequestError("With memory, a request's messages must start with the user's.")
        self._parts = parts
        self._conversation = conversation
        self._request = request
        self._schema = None if request.schema is None else parse_schema(request.schema)
        self._replies: list[AIMessage] = []
        self._executions: list[ToolExecution] = []
        self._rounds = 0

    def run(self, config: RunnableConfig | None, *, streaming: bool) -> Flow[ChatResponse]:
        streaming = streaming or self._parts.handler is not None
        start = partial(self._reported, streaming=streaming)
        return traced(self._parts.name, self._request.messages, config, start)

    def preview(self) -> Flow[Preview]:
        prompt = yield from self._prepare({})
        window = self._conversation.policy.window
        messages = [message.model_copy(deep=True) for message in prompt.messages()]
        return Preview(messages, prompt.tokens(), window.limit if window.by_tokens else None)

    def _reported(self, config: RunnableConfig, streaming: bool) -> Flow[ChatResponse]:
        handler = self._parts.handler
        try:
            prompt = yield from self._prepare(config)
            answer = yield from self._converse(prompt, config, streaming)
            response = yield from self._store(prompt, answer, config)
        except Exception as error:
            if self._executions:
                error.__dict__["tool_execution_requests"] = self._executions
                names = ", ".join(execution.name for execution in self._executions)
                error.add_note(f"Before this, the turn handled calls to: {names}.")
            yield from notify(handler and handler.on_error, error)
            raise
        try:
            yield from notify(handler and handler.on_complete_response, response)
        except Exception as error:  # the turn is stored, so a caller that retried would double it
            logger.error("on_complete_response raised %s.", type(error).__name__)
        yield response  # a stream's last piece
        return response

    def _prepare(self, config: RunnableConfig) -> Flow[Prompt]:
        parts, request, schema = self._parts, self._request, self._schema
        messages = []
        for message in request.messages:
            messages.append((yield from self._screened(message)))
        view = yield from self._conversation.view()
        tools = (yield from parts.open_tools()) if parts.toolbox else None
        system_text = view.profile.system_text(request.system_message, parts.persona)
        declared = [each for each in (tools, schema and schema.json_schema) if each]
        prompt = Prompt(self._conversation, view, system_text, messages, declared)
        if schema:
            prompt.add_note(schema.instruction)
        if (retriever := parts.retriever) and (query := text_of(messages[-1])):
            prompt.add_passages(
                (yield from either(retriever.invoke, retriever.ainvoke, query, config))
            )
        yield from prompt.choose_history()
        return prompt

    def _screened(self, message: BaseMessage) -> Flow[BaseMessage]:
        if not self._parts.input_guardrails or not isinstance(message, HumanMessage):
            return message
        outcome = yield from self._parts.input_guardrails.screen(text := text_of(message))
        if isinstance(outcome, Rejection):
            raise outcome.error
        return message if outcome == text else with_text(message, outcome)

    def _converse(self, prompt: Prompt, config: RunnableConfig, streaming: bool) -> Flow[Answer]:
        """Ask until there is an answer that passes every check."""
        guardrails = self._parts.output_guardrails
        if not guardrails and not self._schema:
            ask_model = partial(self._ask, prompt, streaming=streaming)
            return Answer((yield from self._use_tools(prompt, config, ask_model)))
        # Text that may yet be rejected must not be seen, so it is sent whole once it has passed.
        ask_unseen = partial(unstreamed, start=partial(self._ask, prompt, streaming=False))
        retries = 0
        while True:
            reply = yield from self._use_tools(prompt, config, ask_unseen)
            if isinstance(outcome := (yield from review(reply, guardrails, self._schema)), Answer):
                break
            if outcome.reprompt is None or (retries := retries + 1) > MAX_RETRIES:
                raise outcome.error
            prompt.add_retry(reply, sendable(HumanMessage(outcome.reprompt)))
        if streaming:
            yield from self._emit(text_of(outcome.message))
        return outcome

    def _use_tools(
        self,
        prompt: Prompt,
        config: RunnableConfig,
        ask_model: Callable[[RunnableConfig], Flow[AIMessage]],
    ) -> Flow[AIMessage]:
        """Answer the model's tool calls until it replies in words."""
        parts, caller = self._parts, self._conversation.caller
        while calls_of(reply := (yield from ask_model(config))) and parts.toolbox:
            if ran_out_of_tokens(reply):  # the last call's arguments may be cut short
                raise empty_reply(reply)
            if self._rounds == parts.max_tool_rounds:
                raise ToolError(
                    f"The model still wanted tools after {parts.max_tool_rounds} rounds. "
                    "Raise max_tool_rounds if the task needs more."
                )
            self._rounds += 1
            for_tools = with_caller(config, caller, self._conversation.is_anonymous)
            results = yield from parts.toolbox.answer(reply, caller, for_tools, self._executions)
            prompt.add_tool_round(reply, results)
        if not text_of(reply).strip():
            raise empty_reply(reply)
        return reply

    def _ask(self, prompt: Prompt, config: RunnableConfig, streaming: bool) -> Flow[AIMessage]:
        parts, messages = self._parts, prompt.messages()
        arguments: dict[str, Any] = {}
        if self._conversation.policy.window.evict_to:
            messages, arguments = parts.dialect.cached(messages, prompt.stable_length(messages))
        if self._schema:
            wanted = self._schema.response_format
            arguments |= parts.dialect.format_arguments(wanted, parts.toolbox is not None)
        if streaming:
            reply = yield from ask_streaming(parts.model, messages, config, arguments, self._emit)
        else:
            reply = yield from ask(parts.model, messages, config, arguments)
        self._replies.append(reply)
        return with_call_ids(sendable(reply))

    def _emit(self, text: str) -> Flow[None]:
        if handler := self._parts.handler:
            yield from notify(handler.on_partial_response, text)
        yield text

    def _store(self, prompt: Prompt, answer: Answer, config: RunnableConfig) -> Flow[ChatResponse]:
        if self._conversation.policy.remembers:
            steps = prompt.turn_so_far()
            if self._parts.output_guardrails:  # they have not seen what was said around tool calls
                steps = [with_text(step, "") if calls_of(step) else step for step in steps]
            messages = [for_storage(message) for message in (*steps, answer.message)]
            saving = Saving(prompt.view, prompt.start, prompt.next_room(), self._replies)
            try:
                yield from unstreamed(
                    config, partial(self._conversation.add_turn, messages, saving)
                )
            except StoreError as error:
                error.response = self._response(prompt, answer)
                raise
        return self._response(prompt, answer)

    def _response(self, prompt: Prompt, answer: Answer) -> ChatResponse:
        raw = answer.message
        if len(self._replies) > 1:
            usage = reduce(add_usage, (reply.usage_metadata for reply in self._replies), None)
            raw = raw.model_copy(update={"usage_metadata": usage})
        model = raw.response_metadata.get("model_name") or self._parts.dialect.model_name
        return ChatResponse(
            message=text_of(raw),
            metadata={"model": model, "finish_reason": finish_reason(raw)},
            usage=Usage.of(raw),
            raw=raw,
            tool_execution_requests=self._executions,
            data=answer.data,
            sources=prompt.sources,
        )
