"""`MemoryMiddleware`: the hooks that `create_agent` calls.

A run may pause and go on in another process, so every hook starts from the store and from a few
ids in the graph's state. History goes into the model's request only, never into that state.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NotRequired, Self, cast

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest
from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.utils.utils import LC_ID_PREFIX
from langgraph.channels import UntrackedValue
from langgraph.types import Command
from pydantic_core import to_json

from coldagent import flow
from coldagent.chat_model import unwrapped
from coldagent.config.context import Context
from coldagent.config.sections import AgentKeys, MemoryKeys
from coldagent.config.settings import Settings
from coldagent.conversation.cache import Cache
from coldagent.errors import RequestError, StoreError
from coldagent.flow import Flow
from coldagent.memory.api import Memory
from coldagent.memory.history import History
from coldagent.memory.policy import MemoryPolicy
from coldagent.memory.preferences import Preferences
from coldagent.memory.scope import MemoryScope
from coldagent.memory.tools import RunningTurn, running_turn, tools_for
from coldagent.messages.content import calls_of, text_of, withheld_reason, without_signed_reasoning
from coldagent.middleware.prompts import parts_of, with_messages
from coldagent.middleware.run import Run, RunIds, bare, digest
from coldagent.middleware.threads import MemoryWithThreads, record_thread
from coldagent.prompt.parts import Prompt, WindowEdge
from coldagent.providers.dialect import Dialect, chat_models_in
from coldagent.providers.outgoing import shaped
from coldagent.providers.profiles import GENERIC
from coldagent.providers.replies import ended_in_failure
from coldagent.providers.resolve import resolve_model
from coldagent.turn.graph import thread_in
from coldagent.turn.recorder import SUMMARY_CALLS
from coldagent.turn.retrying import retry_with_smaller_prompt
from coldagent.turn.tracing import unstreamed

_calling_tools: ContextVar[tuple[str, ...]] = ContextVar("coldagent_calling_tools", default=())
"""The agent names whose runs are inside a tool. A sub-agent's task is not the user's turn."""
_BYTES_PER_FAILED_TURN = 500
_failed_turns = Cache[bool](megabytes=5)
"""Turns whose last model call failed. Other middleware may give its error's text as a reply."""


class _FirstCall:
    """What storing needs of the model's first request. It is never checkpointed.

    Not a dataclass, whose fields (and so the store's URL) tracers and servers would serialise.
    """

    def __init__(self, policy: MemoryPolicy, edge: WindowEdge) -> None:
        self.policy, self.edge = policy, edge


class _State(AgentState[Any]):
    """The keys that the middleware adds to the graph's state, and keeps out of its output."""

    coldagent_run: NotRequired[Annotated[RunIds | None, PrivateStateAttr]]
    coldagent_call: NotRequired[Annotated[Any, UntrackedValue, PrivateStateAttr]]


class MemoryMiddleware(AgentMiddleware[_State, Any, Any]):
    """Takes the keys of `chat_memory`. An `Agent` with this `name` and store shares its data.

    The user is `session_id`, else `user_id`, in `configurable` or the runtime context. The
    conversation is `conversation_id`, else `thread_id`. One instance serves every user. With
    `checkpointer`, `clear` and `forget` also delete that saver's threads.
    """

    state_schema = _State

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        checkpointer: Any = None,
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
        if checkpointer is not None:
            self.memory = MemoryWithThreads(self._scope, checkpointer)
        self.preferences = Preferences(self._scope)
        self.tools = tools_for(memory)

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        return flow.run(self._begin(state, runtime))

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        return await flow.arun(self._begin(state, runtime))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return flow.run(self._ask(request, handler))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Any]
    ) -> Any:
        return await flow.arun(self._ask(request, handler))

    def wrap_tool_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        return flow.run(self._call_tool(request, handler))

    async def awrap_tool_call(self, request: Any, handler: Callable[..., Any]) -> Any:
        return await flow.arun(self._call_tool(request, handler))

    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        return flow.run(self._end(state, runtime))

    async def aafter_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        return await flow.arun(self._end(state, runtime))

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

    @property
    def _is_sub_agent(self) -> bool:
        return self._scope.agent in _calling_tools.get()

    def _history(self, runtime: Any, policy: MemoryPolicy | None = None) -> History:
        given = ensure_config()["configurable"]
        context = getattr(runtime, "context", None)
        users = _found(("session_id", "user_id"), given, context)
        if not users and self._scope.keys.per_user is not False:
            raise RequestError(
                "This call needs a user: pass config={'configurable': {'session_id': user_id}}."
            )
        user = next((each for each in users if each is not None), None)
        conversations = _found(("conversation_id", "thread_id"), given, context)
        return self._scope.history(user, conversations[0] if conversations else None, policy)

    def _run(self, state: _State, runtime: Any, policy: MemoryPolicy | None = None) -> Flow[Run]:
        ids = state.get("coldagent_run")
        if not ids:  # other middleware has jumped past `_begin`
            ids = (yield from self._begin(state, runtime))["coldagent_run"]
        history = self._history(runtime, policy)
        return Run.of(history, ids, state["messages"], thread_in(ensure_config()))

    def _begin(self, state: _State, runtime: Any) -> Flow[dict[str, Any]]:
        if self._is_sub_agent:
            return {}
        history, thread = self._history(runtime), thread_in(ensure_config())
        if thread and isinstance(self.memory, MemoryWithThreads):
            yield from record_thread(history, thread)
        return {"coldagent_run": (yield from Run.begin(history, state["messages"], thread))}

    def _ask(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Flow[Any]:
        if self._is_sub_agent:
            return (yield from flow.either(handler, handler, request))
        state, model = cast("_State", request.state), unwrapped(request.model)
        dialect = Dialect(model) if any(chat_models_in(model)) else None
        profile, model_name = (dialect.profile, dialect.model_name) if dialect else (GENERIC, "")
        policy = self._scope.policy_for(model_name, self._summary_model or model)
        run = yield from self._run(state, request.runtime, policy)
        stand = yield from run.stand()
        parts, past = parts_of(request, run, stand, is_strict=profile is not GENERIC)
        if past.header.fell_back:
            close_gap = partial(policy.without_gap, past, SUMMARY_CALLS)
            past = yield from unstreamed(ensure_config(), close_gap)

        # Providers accept signed reasoning only after the very prompt that produced it.
        length, sent, unsigned = run.ids.get("sent", (0, digest([]), 0))
        steps = cast("list[BaseMessage]", parts.steps)
        steps[:unsigned] = map(without_signed_reasoning, steps[:unsigned])
        parts, prompt = yield from policy.prompt(run.history.log, past, parts, has_turns=True)
        if digest([m.content for m in prompt.messages[:length]]) != sent:
            steps[:], unsigned = map(without_signed_reasoning, steps), len(steps)
            prompt = policy.budget.prompt(parts)
        first = state.get("coldagent_call") or _FirstCall(policy, prompt.edge)

        def ask(prompt: Prompt) -> Flow[Any]:
            messages = shaped(prompt.messages, profile, model_name)
            return flow.either(handler, handler, with_messages(request, messages))

        so_far, can_rewrite = run.transcript.current.messages, run.history.log.store.can_trim
        _failed_turns.put(run.ids["turn"], "", True, _BYTES_PER_FAILED_TURN)
        try:
            response, prompt = yield from retry_with_smaller_prompt(
                ask, policy.budget, parts, prompt
            )
        except Exception:
            if so_far[-1].type == "tool":  # no later hook hears of a run that fails
                with suppress(StoreError):
                    yield from run.store(so_far, has_ended=True, edge=first.edge)
            raise
        ids = run.ids.copy()
        ids["sent"] = len(prompt.messages), digest([m.content for m in prompt.messages]), unsigned
        reply, *rest = response.result
        if _is_from_a_model(reply):
            _failed_turns.drop(run.ids["turn"])
            response = replace(response, result=[run.marked(reply), *rest])
            # A thread has the answer from here on. Otherwise later hooks may still block it.
            if can_rewrite and (calls_of(reply) or run.transcript.thread):
                is_answered = _is_answer(reply)
                steps = [*so_far, *response.result]
                yield from run.store(steps, is_answered=is_answered, edge=first.edge, stand=stand)
                ids["was_stored"] = True
        update = {"coldagent_run": ids, "coldagent_call": first}
        return ExtendedModelResponse(response, Command(update=update))

    def _call_tool(self, request: Any, handler: Callable[..., Any]) -> Flow[Any]:
        """Store that the call has started, and then its result, so that no retry runs it again."""
        names = *_calling_tools.get(), self._scope.agent
        run_tool: Flow[Any] = flow.with_variable(
            _calling_tools, names, flow.either(handler, handler, request)
        )
        if self._is_sub_agent:  # its task is not the user's words, so it has no memory tools
            return (yield from flow.with_variable(running_turn, None, run_tool))
        if not self._scope.store.can_trim:
            return (yield from run_tool)
        run = yield from self._run(request.state, request.runtime)
        if not (call := run.call_for(request.tool_call["id"])):
            return (yield from run_tool)
        steps, stand = run.transcript.current.messages, (yield from run.stand())
        question = None if run.ids["is_private"] else run.transcript.current.question
        running = RunningTurn(
            run.history, run.history.redactor, stand.snapshot, run.ids["turn"], question
        )
        run_tool = flow.with_variable(running_turn, running, run_tool)
        if earlier := run.earlier_outcome(call, stand):
            return replace(earlier, provider_id=call.provider_id).message()
        yield from run.store(steps, call=call.moved_to("started"), stand=stand)
        outcome = call  # unless it gives a result, the graph decides whether it runs again
        try:
            result = yield from run_tool
        except Exception:
            with suppress(StoreError):
                yield from run.store(steps, call=outcome)
            raise
        if isinstance(result, ToolMessage):
            outcome = call.finished(bare(result))
        with suppress(StoreError):  # the next write reports it, and the graph keeps the result
            yield from flow.shielded(run.store(steps, call=outcome))
        return result

    def _end(self, state: _State, runtime: Any) -> Flow[dict[str, Any] | None]:
        first, ids = state.get("coldagent_call"), state.get("coldagent_run")
        if self._is_sub_agent or not ids:  # other middleware may end a run before `_begin`
            return None
        run = yield from self._run(state, runtime, first.policy if first else None)
        steps, edge = run.transcript.current.messages, first.edge if first else None
        has_failed = _failed_turns.get(ids["turn"], "") and steps[-1].type == "ai"
        _failed_turns.drop(ids["turn"])
        if not has_failed and (answered := _answered(steps, state.get("structured_response"))):
            yield from run.store(answered, is_answered=True, edge=edge)
            return {"coldagent_run": None}
        if steps[-1].type == "ai" and not calls_of(steps[-1]):
            steps = steps[:-1]
        if run.transcript.thread or any(step.type == "tool" for step in steps):
            yield from run.store(steps, has_ended=True, edge=edge)
        return {"coldagent_run": None}


def _found(names: Sequence[str], configurable: Mapping[str, Any], context: object) -> list[Any]:
    """The values that these names have, in `configurable` and then in the runtime context."""
    values = []
    for name in names:
        for holder in configurable, context:
            if isinstance(holder, Mapping) and name in holder:
                values.append(holder[name])
            elif hasattr(holder, name):
                values.append(getattr(holder, name))
    return values


def _is_from_a_model(reply: BaseMessage) -> bool:
    """False for a reply that was withheld, or that middleware made in place of an error."""
    # LangChain gives a model's reply its run's id, unless the provider has given it one.
    has_run = reply.response_metadata or str(reply.id).startswith(LC_ID_PREFIX)
    if not (isinstance(reply, AIMessage) and has_run):
        return False
    return not (withheld_reason(reply) or ended_in_failure(reply))


def _is_answer(message: BaseMessage) -> bool:
    return message.type == "ai" and bool(text_of(message).strip()) and not calls_of(message)


def _answered(steps: list[BaseMessage], structured: object) -> list[BaseMessage] | None:
    """The steps, ending with the run's answer in words. None if it has no answer."""
    steps = [step for step in steps if step.type in ("ai", "tool")]
    if not steps or steps[-1].type == "ai":
        return steps if steps and _is_answer(steps[-1]) else None
    if structured is None:  # a tool with `return_direct`
        text = text_of(steps[-1])
        return [*steps, AIMessage(text)] if text.strip() else None
    answer = AIMessage(to_json(structured, fallback=str).decode())
    if len(steps) > 1 and isinstance(asked := steps[-2], AIMessage) and len(calls_of(asked)) == 1:
        answer.usage_metadata, steps = asked.usage_metadata, steps[:-2]
    return [*steps, answer]
