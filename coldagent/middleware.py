"""`MemoryMiddleware`: an agent's memory, inside LangChain's `create_agent`.

A run may pause and go on in another process, so every hook starts from the store and from a few
ids in the graph's state. History goes into the model's request only, never into that state.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NotRequired, Self, TypedDict, cast

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage
from langchain_core.runnables import ensure_config
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic_core import to_json

from coldagent import flow
from coldagent.chat_model import unwrapped
from coldagent.config.context import Context
from coldagent.config.sections import AgentKeys, MemoryKeys
from coldagent.config.settings import Settings
from coldagent.conversation.pending_write import StaleError
from coldagent.errors import RequestError
from coldagent.flow import Flow
from coldagent.memory.api import Memory
from coldagent.memory.history import History
from coldagent.memory.policy import MemoryPolicy
from coldagent.memory.preferences import Preferences
from coldagent.memory.scope import MemoryScope
from coldagent.messages.content import (
    M,
    blocks_of,
    calls_of,
    sendable,
    text_of,
    with_content,
    without_signed_reasoning,
)
from coldagent.prompt.budget import Prompt, PromptParts, WindowEdge
from coldagent.providers.dialect import Dialect, chat_models_in
from coldagent.providers.outgoing import shaped
from coldagent.providers.profiles import GENERIC
from coldagent.providers.replies import ended_in_failure
from coldagent.providers.resolve import resolve_model
from coldagent.request import parse_request
from coldagent.response import Usage
from coldagent.runtime import missing
from coldagent.turn import graph
from coldagent.turn.recorder import Recorder
from coldagent.turn.retrying import retry_with_smaller_prompt
from coldagent.turn.start import TurnStart, for_question, for_running
from coldagent.turn.state import tool_steps
from coldagent.turn.stored_form import StoredForm
from coldagent.turn.tracing import unstreamed
from coldagent.turn.with_history import ids_in

try:
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest
    from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
    from langgraph.channels import UntrackedValue
    from langgraph.types import Command
except ModuleNotFoundError as error:
    raise ImportError(missing("langchain", "langchain")) from error

__all__ = ["MemoryMiddleware"]


class _Run(TypedDict):
    """What is checkpointed of a run. It holds no text."""

    owner: str
    markers: list[str]
    """The store's erasure markers when it began."""
    first: str | None
    question: str | None
    """The ids of the first and the last message that it was given."""
    turn: NotRequired[tuple[str, int, Sequence[int]]]
    """The turn's id, and the steps and usage that it took over from an interrupted run."""
    sent: NotRequired[tuple[int, str, int]]
    """The last prompt's length and digest, and how many steps have lost their reasoning."""


class _FirstCall:
    """What storing needs of the model's request. It is never checkpointed.

    Not a dataclass, whose fields (and so the store's URL) tracers and servers would serialise.
    """

    def __init__(self, policy: MemoryPolicy, edge: WindowEdge) -> None:
        self.policy, self.edge = policy, edge


class _State(AgentState[Any]):
    coldagent_run: NotRequired[Annotated[_Run, PrivateStateAttr]]
    coldagent_call: NotRequired[Annotated[Any, UntrackedValue, PrivateStateAttr]]


class MemoryMiddleware(AgentMiddleware[_State, Any, Any]):
    """Takes the keys of `chat_memory`. An `Agent` with this `name` and store shares its data.

    The user is `configurable["session_id"]`, and `"conversation_id"` is optional. One instance
    serves every user.
    """

    state_schema = _State

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        settings: Settings | None = None,
        **keys: Any,
    ) -> None:
        memory, context = (
            MemoryKeys.parse({} if config is None else config, keys),
            Context(settings),
        )
        self._summary_model = None
        if memory.summarize and (given := memory.summarize.chat_model) is not None:
            self._summary_model = resolve_model(
                unwrapped(given), {}, context, "summarize.chat_model"
            )
        name = AgentKeys.parse({"name": name}).name
        self._scope = MemoryScope(memory, name, "", self._summary_model, context)
        self.memory = Memory(self._scope, {})
        self.preferences = Preferences(self._scope)

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        return flow.run(self._begin(state))

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        return await flow.arun(self._begin(state))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return flow.run(self._ask(request, handler))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Any]
    ) -> Any:
        return await flow.arun(self._ask(request, handler))

    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        return flow.run(self._end(state))

    async def aafter_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        return await flow.arun(self._end(state))

    def close(self) -> None:
        """Close the store's connections, unless an agent or another middleware uses them."""
        self._scope.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        facts = self._scope.description()
        return f"<MemoryMiddleware {', '.join(f'{k}={v}' for k, v in facts.items())}>"

    def _history(self, policy: MemoryPolicy | None = None) -> History:
        ids = ids_in(ensure_config(), self._scope.keys.per_user is not False)
        return self._scope.history(*ids, policy)

    def _begin(self, state: _State) -> Flow[dict[str, Any]]:
        """Mark this run's messages, and drop the last run's, which the store has taken over."""
        log, messages, last = self._history().log, state["messages"], state.get("coldagent_run")
        ids, first = [message.id for message in messages], 0
        if graph.task_in(ensure_config()):  # a thread's earlier messages are not this run's
            ends = (
                at + 1
                for at, m in enumerate(messages[:-1])
                if m.type in ("ai", "tool") or (last and m.id == last["question"])
            )
            first = max(ends, default=0)
        parse_request(messages[first:])  # a bad request must not reach other middleware's models
        markers = (yield from log.store.read(log.address, 0)).cursor.markers
        run = _Run(
            owner=_digest(log.address),
            markers=[marker.hex() for marker in markers],
            first=ids[first],
            question=next(m.id for m in reversed(messages) if m.type == "human"),
        )
        old = ids[ids.index(last["first"]) : first] if last and last["first"] in ids else []
        return {"coldagent_run": run, "messages": [RemoveMessage(id_) for id_ in old if id_]}

    def _open(
        self, history: History, run: _Run, messages: Sequence[BaseMessage]
    ) -> Flow[tuple[TurnStart, _Run]]:
        if run["owner"] != _digest(history.log.address):
            raise RequestError(
                "Resume a run with the session_id and conversation_id it began with."
            )
        end = _question_at(messages, run) + 1
        first = next((at for at in range(end) if messages[at].id == run["first"]), end - 1)
        request = parse_request([_bare(message) for message in messages[first:end]])
        if "turn" in run:
            id_, carried, usage = run["turn"]
            start = yield from for_running(history, request, id_, carried)
            start.turn.usage = Usage(*usage)
            return start, run
        start = yield from for_question(history, request, history.redactor, {}, writes=True)
        turn, used = start.turn, start.turn.usage
        usage = used.input_tokens, used.cached_tokens, used.output_tokens
        return start, {**run, "turn": (turn.id, len(start.state.steps), usage)}

    def _ask(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Flow[Any]:
        state, model = cast("_State", request.state), unwrapped(request.model)
        dialect = Dialect(model) if any(chat_models_in(model)) else None
        profile, model_name = (dialect.profile, dialect.model_name) if dialect else (GENERIC, "")
        history = self._history(self._scope.policy_for(model_name, self._summary_model or model))
        run = state.get("coldagent_run") or (yield from self._begin(state))["coldagent_run"]
        start, run = yield from self._open(history, run, state["messages"])
        policy, (length, digest, unsigned) = history.policy, run.get("sent", (0, _digest([]), 0))
        parts = _material(request, start, run)
        steps = cast("list[BaseMessage]", parts.steps)
        steps[:unsigned] = map(without_signed_reasoning, steps[:unsigned])
        parts, prompt = yield from policy.prompt(history.log, start.past, parts)
        if _digest([m.content for m in prompt.messages[:length]]) != digest:
            steps[:], unsigned = map(without_signed_reasoning, steps), len(steps)
            prompt = policy.budget.prompt(parts)
        call = state.get("coldagent_call") or _FirstCall(policy, prompt.edge)
        # No hook hears of a failed run, so what its tools did is stored before it can fail.
        if (done := _steps(state["messages"], run)) and done[-1].type == "tool":
            yield from _store(history, start, run, call, done, None)

        def ask(prompt: Prompt) -> Flow[Any]:
            messages = shaped(prompt.messages, profile, model_name)
            return flow.either(handler, handler, _with_messages(request, messages))

        response, prompt = yield from retry_with_smaller_prompt(ask, policy.budget, parts, prompt)
        sent = len(prompt.messages), _digest([m.content for m in prompt.messages]), unsigned
        update = {"coldagent_run": {**run, "sent": sent}, "coldagent_call": call}
        return ExtendedModelResponse(response, Command(update=update))

    def _end(self, state: _State) -> Flow[dict[str, Any] | None]:
        run, call, messages = (
            state.get("coldagent_run"),
            state.get("coldagent_call"),
            state["messages"],
        )
        history = self._history(call and call.policy)
        if not (run and (steps := _steps(messages, run))):
            return None
        if not call and any(step.type == "human" for step in steps):
            return None  # other middleware ended this run before `_begin`, so `run` is the last one
        start, run = yield from self._open(history, run, messages)
        answer = _answer(steps, state.get("structured_response"))
        yield from _store(history, start, run, call, steps, answer)
        return {"coldagent_run": run}


def _store(
    history: History,
    start: TurnStart,
    run: _Run,
    call: _FirstCall | None,
    steps: list[BaseMessage],
    answer: tuple[AIMessage, int] | None,
) -> Flow[None]:
    """Store the run so far, in place of what was stored of it."""
    now, past = start.past.cursor, start.past.turns
    if now.was_erased_since(now._replace(markers=tuple(map(bytes.fromhex, run["markers"])))):
        return
    said, taken = (sendable(_bare(answer[0])), answer[1]) if answer else (None, 0)
    kept = tool_steps(steps[: len(steps) - taken])
    if not (said or any(step.type == "tool" for step in kept)):
        return
    state = replace(start.state, steps=[*start.state.steps, *(sendable(_bare(s)) for s in kept)])
    start = replace(start, state=state)
    edge = call.edge if call else history.policy.budget.prompt(PromptParts(turns=past)).edge
    replies = [step for step in steps if isinstance(step, AIMessage)]
    recorder = Recorder(history, start, StoredForm(start, history.redactor), edge, replies)
    finish = partial(recorder.finish, said, "complete" if said else "interrupted")
    with suppress(StaleError):  # another run has continued the turn
        yield from unstreamed(ensure_config(), finish)


def _answer(steps: list[BaseMessage], structured: object) -> tuple[AIMessage, int] | None:
    """The run's answer as a reply in words, and how many of the last steps it stands for."""
    last = steps[-1]
    if isinstance(last, AIMessage):
        is_answer = text_of(last).strip() and not (calls_of(last) or ended_in_failure(last))
        return (last, 1) if is_answer else None
    if last.type != "tool":
        return None
    if structured is None:  # a tool with `return_direct`
        return (AIMessage(text), 0) if (text := text_of(last)).strip() else None
    is_alone = len(steps) > 1 and len(calls_of(steps[-2])) == 1
    return AIMessage(to_json(structured, fallback=str).decode()), 2 * is_alone


def _material(request: ModelRequest[Any], start: TurnStart, run: _Run) -> PromptParts:
    """The request as outer middleware left it, without the messages that memory replaces."""
    messages, known = request.messages, {message.id for message in request.state["messages"]}
    at = _question_at(messages, run)
    added = [message for message in messages[:at] if message.id not in known]
    system = [text_of(m) for m in (request.system_message, *added) if m and m.type == "system"]
    reply_format: Any = request.response_format
    specs = getattr(reply_format, "schema_specs", ())  # a ToolStrategy's, which are sent as tools
    tools = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in request.tools]
    return PromptParts(
        [sendable(m) for m in (*added, messages[at]) if m.type != "system"],
        persona="\n\n".join(filter(None, (*system, start.request.instructions))),
        schemas=[each for each in (tools, *(spec.json_schema for spec in specs)) if each],
        steps=[*start.state.steps, *map(sendable, messages[at + 1 :])],
    )


def _with_messages(request: ModelRequest[Any], messages: list[Any]) -> ModelRequest[Any]:
    """The app's system message keeps its blocks, which may hold cache markers."""
    own, system = request.system_message, messages[0] if messages[0].type == "system" else None
    if own and system and not isinstance(own.content, str):
        rest = text_of(system).removeprefix(text_of(own))
        system = with_content(own, blocks_of(own) + [{"type": "text", "text": rest}] * bool(rest))
    return request.override(system_message=system, messages=messages[bool(system) :])


def _question_at(messages: Sequence[BaseMessage], run: _Run) -> int:
    """If other middleware has replaced the question, the last user message stands for it."""
    asked = [at for at, message in enumerate(messages) if message.type == "human"]
    if not asked:
        raise RequestError(
            "Other middleware removed the user's message. Let memory do the trimming."
        )
    return next((at for at in asked if messages[at].id == run["question"]), asked[-1])


def _steps(messages: Sequence[BaseMessage], run: _Run) -> list[BaseMessage]:
    return list(messages[_question_at(messages, run) + 1 :])


def _bare(message: M) -> M:
    """Without the graph's id, or a tool's artifact, which may be any object."""
    artifact = {"artifact": None} if message.type == "tool" else {}
    return message.model_copy(update={"id": None, **artifact})


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
