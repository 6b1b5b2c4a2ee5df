"""Asking again with a smaller prompt when a provider refuses a prompt."""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from coldagent.flow import Emitting
from coldagent.messages.content import without_media
from coldagent.prompt.budget import Budget
from coldagent.prompt.parts import Prompt, PromptParts
from coldagent.providers.refusals import refusal_of

E = TypeVar("E")
T = TypeVar("T")

logger = logging.getLogger("coldagent")


def retry_with_smaller_prompt(
    ask: Callable[[Prompt], Emitting[E, T]],
    budget: Budget,
    parts: PromptParts,
    prompt: Prompt,
    can_repeat: Callable[[], bool] = lambda: True,
) -> Emitting[E, tuple[T, Prompt]]:
    """The answer, and the prompt that got it. If every prompt is refused, the first error."""
    first_error = None
    smaller: Iterator[Prompt] | None = None
    while True:
        try:
            return (yield from ask(prompt)), prompt
        except Exception as error:
            if not (can_repeat() and (refusal := refusal_of(error))):
                raise
            first_error = first_error or error
        has_media = any(without_media(m) is not m for m in (*prompt.window.messages, *parts.steps))
        if has_media and refusal != "too long":
            parts, smaller = parts.without_media(), None
            next_prompt: Prompt | None = budget.prompt(parts)
        elif refusal == "perhaps for its media":
            next_prompt = None
        else:
            smaller = smaller or budget.smaller(parts, prompt)
            next_prompt = next((each for each in smaller if each.messages != prompt.messages), None)
        if not next_prompt:
            raise first_error
        logger.warning("The provider refused a prompt (%s). Less of it is sent.", refusal)
        prompt = next_prompt
