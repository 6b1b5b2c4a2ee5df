"""The turn: read memory, ask the model, run its tools, store, respond."""

import logging
from asyncio import CancelledError
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC
from functools import partial, reduce

from langchain_core.messages import AIMessage
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import RunnableConfig

from coldagent.conversation import paused
from coldagent.conversation.calls import pending
from coldagent.conversation.pending_write import StaleError
from coldagent.conversation.turn import StoredTurn
from coldagent.errors import StoreError
from coldagent.events import Event, Output
from coldagent.flow import Emitting, Flow, run, shielded
from coldagent.memory.alignment import reply_marks
from coldagent.memory.history import History
from coldagent.memory.tools import RunningTurn
from coldagent.messages.content import finish_reason, text_of
from coldagent.prompt.explaining import preview_of
from coldagent.request import Request
from coldagent.response import ChatResponse, Preview, ToolExecution, Usage
from coldagent.turn import graph
from coldagent.turn.blueprint import AgentBlueprint
from coldagent.turn.handler import notify
from coldagent.turn.handoff import agents_of, under_the_others
from coldagent.turn.loop import AgentLoop, Ending, waiting
from coldagent.turn.parent import ParentTurn, parent_in
from coldagent.turn.recorder import SUMMARY_CALLS, Recorder
from coldagent.turn.schema import parse_schema
from coldagent.turn.start import TurnStart, for_answers, for_question, without_history
from coldagent.turn.stop import Stop
from coldagent.turn.stopwatch import Stopwatch
from coldagent.turn.stored_form import StoredForm
from coldagent.turn.tool_rounds import ToolRounds
from coldagent.turn.tracing import labelled, traced, unstreamed

logger = logging.getLogger("coldagent")


class Engine:
    """The engine takes one turn from its request to its response."""

    _start: TurnStart
    _loop: AgentLoop
    _recorder: Recorder | None = None
    _agents: list[AgentBlueprint]
    """Those that have had the turn. There are several after a hand-off."""

    def __init__(
        self,
        blueprint: AgentBlueprint,
        history: History,
        request: Request,
        config: RunnableConfig | None = None,
    ) -> None:
        self._config = blueprint.with_callbacks(config)
        self._blueprint = blueprint
        self._history = history
        self._request = request
        self._schema = parse_schema(request.schema) or blueprint.schema
        self._redactor, self._caller = history.redactor, history.caller
        self._parent: ParentTurn | None = None
        self._replies: list[AIMessage] = []
        self._executions: list[ToolExecution] = []
        self._stopwatch = Stopwatch()

    def run(self, *, streaming: bool, stop: Stop | None = None) -> Emitting[Output, ChatResponse]:
        start = partial(self._run_and_notify, streaming=streaming, stop=stop)
        name = self._blueprint.name
        config = labelled(self._config, name, self._history, self._blueprint.remembers)
        try:
            return (yield from traced(name, self._request.messages, config, start))
        except (CancelledError, KeyboardInterrupt):
            if self._recorder:
                yield from shielded(self._recorder.after_cancellation())
            raise

    def preview(self) -> Flow[Preview]:
        loop, _ = yield from self._prepare(self._config or {}, writes=False)
        past = self._start.past
        # `past` has no turns left when its first one is being replaced.
        oldest = (past if past.turns else self._start.pending_write.basis).start
        has_older = oldest > past.first or (past.first > 0 and past.length > 0)
        return preview_of(self._history.policy.budget, loop.parts, loop.prompt, has_older)

    def _run_and_notify(
        self, config: RunnableConfig, streaming: bool, stop: Stop | None
    ) -> Emitting[Output, ChatResponse]:
        handler = self._blueprint.handler
        self._parent = parent_in(config)
        if self._parent:
            self._redactor += self._parent.redactor
        outcome = "abandoned"
        self._stopwatch.begin("prepare")
        try:
            response = yield from self._answer_and_store(
                config, streaming or handler is not None, stop
            )
            outcome = "waiting" if response.pending else "answered"
        except Exception as error:
            outcome = type(error).__name__
            # Another library's error may have a `usage` of its own.
            if isinstance(getattr(error, "usage", None), Usage | None):
                error.__dict__["usage"] = self._usage
            if self._executions:
                error.__dict__["tool_execution_requests"] = self._executions
                names = ", ".join(execution.name for execution in self._executions)
                error.add_note(f"Before this, the turn handled calls to: {names}.")
            if handler:
                yield from notify(handler.on_error, error)
            raise
        finally:
            if logger.isEnabledFor(logging.DEBUG):
                self._log(outcome)
            if self._parent:
                self._parent.replies.extend(self._replies)
        try:
            if handler:
                yield from notify(handler.on_complete_response, response)
        except Exception as error:  # the turn is stored, so a caller that retried would double it
            logger.error("on_complete_response raised %s.", type(error).__name__)
        yield response
        return response

    @property
    def _usage(self) -> Usage:
        return sum(map(Usage.of, self._replies), Usage())

    def _log(self, outcome: str) -> None:
        """Write the turn's one debug line, which has no text and does not name the user."""
        facts: dict[str, object] = {"agent": self._blueprint.name, "outcome": outcome}
        if self._recorder and self._blueprint.remembers:
            past, prompt = self._start.past, self._loop.prompt
            facts |= {
                "turn_id": self._start.turn.id,
                "stored": past.length,
                "window": len(prompt.window.messages),
                "recalled": len(prompt.recalled),
                "facts": len(past.profile.facts),
                "has_summary": bool(self._loop.parts.summary),
            }
        facts |= {"model_replies": len(self._replies), "tool_calls": len(self._executions)}
        facts |= vars(self._usage) | self._stopwatch.milliseconds()
        logger.debug("Turn: %s", " ".join(f"{name}={value}" for name, value in facts.items()))

    def _answer_and_store(
        self, config: RunnableConfig, streaming: bool, stop: Stop | None
    ) -> Emitting[Event, ChatResponse]:
        attempts = self._history.log.attempts()
        while True:
            next(attempts)
            loop, recorder = yield from self._prepare(config, writes=True)
            self._loop, self._recorder = loop, recorder
            if not (self._request.answers and pending(loop.state.steps)):
                break
            with suppress(StaleError):  # another request has answered another call meanwhile
                stored = yield from recorder.finish(None, "interrupted", config)
                return self._response(waiting(""), stored)
        self._stopwatch.begin("answer")
        ending = None
        resumes = len(loop.state.steps) > loop.state.inherited
        try:
            while True:
                tools = self._tool_rounds(recorder, stop)
                if ending := (yield from self._loop.run(config, tools, streaming, stop, resumes)):
                    break
                self._loop, resumes = (yield from self._new_loop(config)), False
                recorder.hand_to(self._loop.blueprint)
            self._stopwatch.begin("store")
            has_text = ending.status != "interrupted" and text_of(ending.message)
            finish = partial(recorder.finish, ending.message if has_text else None, ending.status)
            stored = yield from unstreamed(config, finish)
        except BaseException as error:
            if graph.is_pause(error):
                paused.keep(self._history.log.address, self._pause_key(config), loop.state)
            if ending and isinstance(error, StoreError):
                error.response = self._response(ending, None)
            elif isinstance(error, GeneratorExit):
                run(recorder.after_failure())  # a closing generator cannot yield, so run it here
            else:
                yield from shielded(recorder.after_failure())
            raise
        return self._response(ending, stored)

    def _prepare(self, config: RunnableConfig, writes: bool) -> Flow[tuple[AgentLoop, Recorder]]:
        blueprint, history = self._blueprint, self._history
        start = self._start = yield from self._find_start(config, writes)
        if writes and blueprint.remembers:
            config["metadata"]["turn_id"] = start.turn.id
        if graph.task_in(config):
            start.state = paused.take(history.log.address, self._pause_key(config)) or start.state
        summary_calls = (yield from self._summarize_gap(config)) if writes else 0
        loop = yield from self._new_loop(config)
        recorder = Recorder(
            history=history if blueprint.remembers else None,
            start=start,
            form=StoredForm(start, self._redactor, hides_remarks=bool(blueprint.output_guardrails)),
            edge=loop.prompt.edge,
            replies=self._replies,
            parent=self._parent,
            summary_calls=summary_calls,
        )
        if len(self._agents) > 1:
            recorder.hand_to(loop.blueprint)
        return loop, recorder

    def _new_loop(self, config: RunnableConfig) -> Flow[AgentLoop]:
        """A loop for the agent that has the turn now."""
        start, history, request = self._start, self._history, self._start.request
        first, state = self._blueprint, self._start.state
        agents = self._agents = agents_of(first, state.steps)
        blueprint = under_the_others(agents)
        if len(agents) > 1:
            request = replace(request, persona=None)
            self._schema = self._schema or blueprint.schema
            state.question[-1:] = yield from blueprint.screened(state.question[-1:], self._caller)
        parts = yield from blueprint.prompt_parts(
            request, state, self._schema, self._caller, config
        )
        parts, prompt = yield from history.policy.prompt(history.log, start.past, parts)
        return AgentLoop(
            blueprint=blueprint,
            caller=self._caller,
            budget=history.policy.budget,
            schema=self._schema,
            state=state,
            parts=parts,
            prompt=prompt,
            replies=self._replies,
            has_handed_off=lambda: blueprint.hands_off and agents_of(first, state.steps) != agents,
        )

    def _find_start(self, config: RunnableConfig, writes: bool) -> Flow[TurnStart]:
        blueprint, history, request = self._blueprint, self._history, self._request
        delegation = self._parent.delegation if self._parent else None
        if self._parent and request.timezone is UTC:
            request = replace(request, timezone=self._parent.timezone)
        if self._parent and self._parent.is_private:
            request = replace(request, is_private=True)
        context = request.context
        if context is None:
            context = config.get("configurable", {}).get("context")
        if context:
            self._caller = self._caller.with_context(context)
        blueprint.check_can_pause(is_delegate=bool(delegation))
        if blueprint.input_guardrails:
            screened = yield from blueprint.screened(request.messages, self._caller)
            request = replace(request, messages=screened)
        if request.answers:
            start = yield from for_answers(history, request)
            self._schema = parse_schema(start.request.schema) or blueprint.schema
            return start
        steps = delegation.steps if delegation else ()
        if not blueprint.remembers:
            return (yield from without_history(history, request, steps))
        return (yield from for_question(history, request, self._redactor, config, writes, steps))

    def _summarize_gap(self, config: RunnableConfig) -> Flow[int]:
        """Close any gap between the summary and the window. Gives how many summary calls remain."""
        start, policy = self._start, self._history.policy
        if not policy.summarizer:
            return 0
        summarize = partial(policy.missing_summaries, start.past, SUMMARY_CALLS)
        made = yield from unstreamed(config, summarize)
        if made is None:
            return SUMMARY_CALLS
        summaries, replies = made
        self._replies += replies
        header = start.past.header._replace(summaries=(*start.past.header.summaries, *summaries))
        start.past = start.past._replace(header=header)
        start.pending_write = replace(start.pending_write, summaries=summaries)
        return max(0, SUMMARY_CALLS - len(replies)) if summaries else 0

    def _pause_key(self, config: RunnableConfig) -> object:
        start = self._start
        return graph.task_in(config), start.past.cursor.markers, text_of(start.state.question[-1])

    def _tool_rounds(self, recorder: Recorder, stop: Stop | None) -> ToolRounds | None:
        blueprint, parent, state = self._loop.blueprint, self._parent, self._loop.state
        if not (toolbox := blueprint.toolbox):
            return None
        start = self._start
        can_pause = self._blueprint.remembers and self._history.log.store.can_trim
        if parent:  # an agent that a tool's own code calls cannot wait for the user's answer
            can_pause = parent.delegation is not None and parent.can_pause
        as_parent = ParentTurn(
            is_anonymous=self._history.is_anonymous,
            approvers=blueprint.approvers + (parent.approvers if parent else ()),
            needs_approval=blueprint.needs_approval + (parent.needs_approval if parent else ()),
            can_pause=can_pause,
            redactor=self._redactor,
            replies=self._replies,
            was_erased=self._was_erased,
            timezone=self._start.request.timezone,
            is_private=start.turn.is_private,
        )
        may_learn = not (start.turn.is_private or parent)
        running = RunningTurn(
            history=self._history,
            redactor=self._redactor,
            past=start.past,
            id=start.turn.id,
            question=state.question[-1] if may_learn else None,
            today=start.request.today,
        )
        return ToolRounds(
            toolbox=toolbox,
            state=state,
            recorder=recorder,
            caller=self._caller,
            as_parent=as_parent,
            running=running,
            executions=self._executions,
            stop=stop,
        )

    def _was_erased(self) -> Flow[bool]:
        erased = yield from self._history.log.was_erased_since(self._start.past.cursor)
        return erased or bool(self._parent and (yield from self._parent.was_erased()))

    def _response(self, ending: Ending, stored: StoredTurn | None) -> ChatResponse:
        raw = ending.message
        calls = deepcopy(stored.pending) if stored else []
        metadata = raw.response_metadata
        if len(self._replies) > 1 or ending.status != "complete":
            usage = reduce(add_usage, (reply.usage_metadata for reply in self._replies), None)
            raw = raw.model_copy(update={"usage_metadata": usage})
        if stored:
            listed = {"pending": [vars(call) for call in calls]} if calls else {}
            # On a copy, since a LangChain cache gives the same message to the next user.
            ours = {**metadata, **reply_marks(self._history, stored.id), **listed}
            raw = raw.model_copy(update={"response_metadata": ours})
        model = metadata.get("model_name") or self._loop.blueprint.model.dialect.model_name
        return ChatResponse(
            message=text_of(raw),
            metadata={"model": model, "finish_reason": finish_reason(raw)},
            usage=Usage.of(raw),
            raw=raw,
            tool_execution_requests=self._executions,
            data=ending.data,
            sources=self._loop.prompt.sources,
            recalled=[message.as_hit() for message in self._loop.prompt.recalled],
            turn_id=stored.id if stored else None,
            pending=calls,
            handed_to=self._agents[-1].name if len(self._agents) > 1 else None,
        )
