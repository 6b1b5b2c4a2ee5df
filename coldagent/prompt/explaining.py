"""A prompt taken apart for a preview: where its tokens go, and what it lacks."""

from langchain_core.messages import BaseMessage, HumanMessage

from coldagent.prompt.budget import Budget
from coldagent.prompt.measures import Tokens
from coldagent.prompt.parts import Prompt, PromptParts
from coldagent.response import Preview


def preview_of(budget: Budget, parts: PromptParts, prompt: Prompt, has_older: bool) -> Preview:
    """`has_older` says whether the conversation has had turns before `parts.turns`."""
    counter, total = budget.counter, budget.tokens(parts, prompt)
    system = [message for message in prompt.messages[:1] if message.type == "system"]
    steps = prompt.messages[len(system) + len(prompt.window.messages) + len(parts.question) :]
    sections: list[tuple[str, BaseMessage]] = []
    tokens: dict[str, int] = {}

    def add(part: str, messages: list[BaseMessage], overhead: int = 0) -> None:
        sections.extend((part, message.model_copy(deep=True)) for message in messages)
        tokens[part] = tokens.get(part, 0) + counter.messages(messages) - overhead

    def add_preface(part: str, text: str) -> None:
        if text:  # it is sent inside another message, so it has no overhead of its own
            add(part, [HumanMessage(text)], counter.messages([HumanMessage("")]))

    add("persona", system)
    add_preface("facts", prompt.prefaces.facts)
    add_preface("summary", prompt.prefaces.summary)
    add("window", prompt.window.messages)
    add("question", list(parts.question[:-1]))
    add_preface("question", parts.instruction)
    add_preface("passages", prompt.prefaces.passages)
    add_preface("recalled", prompt.prefaces.recalled)
    add("question", list(parts.question[-1:]))
    add("tools", steps)
    tokens["tools"] += Tokens(counter).of_schemas(parts.schemas) - counter.per_prompt
    del tokens["question"]  # it takes the rest, since texts count differently once joined
    tokens["question"] = total - sum(tokens.values())
    return Preview(
        messages=[message.model_copy(deep=True) for message in prompt.messages],
        tokens=total,
        max_tokens=budget.max_tokens,
        recalled=[message.as_hit() for message in prompt.recalled],
        parts={part: count for part, count in tokens.items() if count > 0},
        left_out=_left_out(budget, parts, prompt, has_older),
        _sections=sections,
    )


def _left_out(budget: Budget, parts: PromptParts, prompt: Prompt, has_older: bool) -> list[str]:
    window, prefaces, notes = prompt.window, prompt.prefaces, []
    if parts.personal and not prompt.messages[0].text.endswith(parts.personal):
        notes.append("The user's own persona and preferences were cut to fit.")
    if missing := len(parts.facts) - prompt.facts_sent:
        notes.append(f"Facts that did not fit: the oldest {missing} of {len(parts.facts)}.")
    if parts.summary and not prefaces.summary:
        notes.append("The summary did not fit.")
    if window.start or has_older:
        sent = len(parts.turns) - window.start
        notes.append(f"Older turns are outside the window, which holds the newest {sent}.")
        if not budget.recall_tokens:
            notes.append("Recall is off, so none of them is quoted.")
        elif not prompt.recalled:
            notes.append("Recall found nothing that matched the question and fitted.")
    if window.abridged:
        notes.append(f"Turns in the window that were abridged: {len(window.abridged)}.")
    if missing := len(parts.passages) - len(prompt.sources):
        notes.append(f"Passages that did not fit: {missing} of {len(parts.passages)}.")
    if any(source not in parts.passages for source in prompt.sources):
        notes.append("The first passage was cut to fit.")
    return notes
