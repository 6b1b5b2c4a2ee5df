"""A turn whose answer comes from the app's own runnable: what it is sent, and what is stored."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation.pending_write import PendingWrite
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.history import History
from coldagent.messages.content import calls_of, sendable, text_of
from coldagent.prompt.parts import Prompt, PromptParts
from coldagent.providers.replies import ended_in_failure
from coldagent.request import Request, check_size, parse_request
from coldagent.turn.recorder import SUMMARY_CALLS, Recorder
from coldagent.turn.start import TurnStart, for_question
from coldagent.turn.state import TurnState
from coldagent.turn.stored_form import StoredForm
from coldagent.turn.tracing import unstreamed


class WrappedTurn:
    """A wrapped turn reads memory before a runnable runs, and stores its reply afterwards."""

    _start: TurnStart
    _prompt: Prompt

    def __init__(self, history: History, given: list[BaseMessage], config: RunnableConfig) -> None:
        self._history, self._given, self._config = history, given, config
        self._gives_results = bool(given) and all(message.type == "tool" for message in given)

    def whole_prompt(self) -> Flow[list[BaseMessage]]:
        """The history and the new messages, as one list."""
        return self._read(is_whole=True)

    def history_and_input(self) -> Flow[tuple[list[BaseMessage], list[BaseMessage]]]:
        """The history, and those of the given messages that are not in it, unchanged."""
        messages = yield from self._read(is_whole=False)
        if self._gives_results:
            return messages[: -len(self._given)], self._given
        # A summary or recalled turns may precede the question's text. They get their own message.
        question = text_of(self._start.state.question[-1])
        if preface := text_of(messages.pop()).removesuffix(question):
            messages.append(HumanMessage(preface.rstrip()))
        last = [message for message in self._given if message.type == "human"][-1]
        return messages, [each for each in self._given if each.type == "system" or each is last]

    def store(self, reply: Sequence[BaseMessage]) -> Flow[None]:
        """Store the turn, unless the reply is blank or the provider says that it failed."""
        steps = [sendable(message) for message in reply]
        replies = [step for step in steps if isinstance(step, AIMessage)]
        if not any(step.content or calls_of(step) for step in steps):
            return
        if replies and ended_in_failure(replies[-1]):
            return
        answer = None
        if isinstance(steps[-1], AIMessage):
            answer, steps = steps[-1], steps[:-1]
        state = replace(self._start.state, steps=[*self._start.state.steps, *steps])
        start = replace(self._start, state=state)
        form = _EveryStep(start, self._history.redactor)
        recorder = Recorder(self._history, start, form, self._prompt.edge, replies)
        yield from unstreamed(self._config, partial(recorder.finish, answer, "complete"))

    def _read(self, is_whole: bool) -> Flow[list[BaseMessage]]:
        history = self._history
        if self._gives_results:
            start = yield from _for_results(history, self._given)
        else:
            request = parse_request(self._given)
            start = yield from for_question(
                history, request, history.redactor, self._config, writes=True
            )
        self._config["metadata"]["turn_id"] = start.turn.id
        parts = PromptParts(
            question=start.state.question,
            today=start.request.today,
            persona=start.request.instructions if is_whole else "",
            steps=start.state.steps if is_whole or self._gives_results else (),
        )
        past = start.past
        if past.header.fell_back:
            close_gap = partial(history.policy.without_gap, past, SUMMARY_CALLS)
            past = yield from unstreamed(self._config, close_gap)
        _, self._prompt = yield from history.policy.prompt(history.log, past, parts)
        self._start = start
        # Stored messages are cached, and a runnable may change what it is given.
        return [
            message.model_copy(deep=_has_nested_values(message))
            for message in self._prompt.messages
        ]


class _EveryStep(StoredForm):
    """This form keeps every message of a runnable's reply, and not only its tool steps."""

    def steps(self, steps: Sequence[BaseMessage], is_finished: bool = False) -> list[BaseMessage]:
        return [self._step(step, is_finished) for step in steps]


def _has_nested_values(message: BaseMessage) -> bool:
    return bool(isinstance(message.content, list) or message.additional_kwargs or calls_of(message))


def _for_results(history: History, results: list[BaseMessage]) -> Flow[TurnStart]:
    """Continue the caller's last turn, whose tool calls the app has run itself."""
    check_size([result.content for result in results])
    snapshot = yield from history.load()
    turns = history.own_turns(snapshot)
    if not (turns and calls_of(turns[-1].messages[-1])):
        raise RequestError("Tool results must follow a stored reply that calls tools.")
    last = turns[-1]
    return TurnStart(
        request=Request(last.messages[:1]),
        turn=last,
        state=TurnState(last.messages[:1], [*last.messages[1:], *map(sendable, results)]),
        pending_write=PendingWrite(snapshot, [], continues=last),
        past=snapshot._replace(turns=[turn for turn in snapshot.turns if turn is not last]),
    )
