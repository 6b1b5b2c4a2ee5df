"""A running turn's messages as they are stored: redacted, and without what is not needed again."""

from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import AIMessage, BaseMessage

from coldagent.conversation.calls import (
    Call,
    are_plainly_finished,
    calls_in,
    has_approved_effect,
    with_calls,
)
from coldagent.messages.content import calls_of, for_storage, with_text
from coldagent.response import Status
from coldagent.text.fingerprints import fingerprint
from coldagent.text.redaction import Redactor
from coldagent.turn.start import TurnStart
from coldagent.turn.state import tool_steps


class StoredForm:
    """The stored form converts one turn's messages for each of its writes."""

    def __init__(self, start: TurnStart, redactor: Redactor, hides_remarks: bool = False) -> None:
        """Remarks are what the model says beside its calls, unseen by output guardrails."""
        self.redactor, self.hides_remarks = redactor, hides_remarks
        self._question, self._fingerprint = start.state.question[-1], start.turn.fingerprint
        self._converted: dict[tuple[int, bool], tuple[BaseMessage, BaseMessage]] = {}

    def steps(self, steps: Sequence[BaseMessage], is_finished: bool = False) -> list[BaseMessage]:
        return [self._step(step, is_finished) for step in tool_steps(steps)]

    def turn(
        self,
        steps: Sequence[BaseMessage],
        answer: AIMessage | None,
        status: Status,
        can_wait: bool,
        can_rewrite: bool,
    ) -> tuple[list[BaseMessage], str]:
        """The turn's messages, and its question's fingerprint if a later request may need it."""
        question = self._step(self._question, is_finished=True)
        kept = self.steps(steps, is_finished=status != "interrupted")
        answers = [self._message(answer, is_finished=True)] if answer else []
        is_plain = are_plainly_finished(kept)
        if status == "complete":
            may_continue = not is_plain and any(map(has_approved_effect, calls_in(kept)))
        else:
            may_continue = bool(kept) or status == "interrupted"

        def settled(call: Call) -> Call:
            # Real arguments are stored only where a later write will remove them.
            if call.is_open and not (can_rewrite and (can_wait or call.task)):
                return call.skipped()
            return call if may_continue else replace(call, fingerprint="")

        if may_continue and not self._fingerprint:
            self._fingerprint = fingerprint(self._question.content, question.content)
        return [
            question,
            *(kept if is_plain else with_calls(kept, settled)),
            *answers,
        ], self._fingerprint if may_continue else ""

    def _step(self, step: BaseMessage, is_finished: bool) -> BaseMessage:
        """Convert a step and cache the result, because every write repeats the earlier steps."""
        key = id(step), is_finished and step.type == "ai"
        if key not in self._converted:
            shown = with_text(step, "") if self.hides_remarks and calls_of(step) else step
            # Holding `step` stops Python from giving its id() to another object.
            self._converted[key] = step, self._message(shown, is_finished)
        return self._converted[key][1]

    def _message(self, message: BaseMessage, is_finished: bool) -> BaseMessage:
        return self.redactor.message(for_storage(message, is_finished))
