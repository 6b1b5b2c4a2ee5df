"""What is stored beside a conversation's log."""

from typing import Any, NamedTuple, Self

from coldagent.memory.retention import Retention


class Summary(NamedTuple):
    text: str
    through: str
    """The id of the newest turn that it covers."""
    end: int = 0
    """The position after that turn."""
    members: tuple[str, ...] = ()
    """Whose turns it covers, when users share the conversation."""


class Note(NamedTuple):
    retention: Retention | None = None
    summaries: tuple[Summary, ...] = ()
    """The current one last. `undo` falls back to an earlier one, which lacks the undone turn."""
    revision: int = 0
    """Grows when the log changes in its middle, which a cursor at its end cannot tell."""
    title: str = ""
    opening: str = ""
    """The start of the first question, which is the title until one is set."""
    has_old_key: bool = False
    """The next write then seals it again, so that it does not outlast the key's records."""

    @property
    def summary(self) -> Summary | None:
        return self.summaries[-1] if self.summaries else None

    def to_json(self) -> dict[str, Any]:
        current = self.summary or Summary("", "")
        fields: dict[str, Any] = {"retention": self.retention, "revision": self.revision}
        fields |= {"title": self.title, "opening": self.opening}
        return {**current._asdict(), "earlier": self.summaries[:-1], **fields}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        current = [
            fields["text"],
            fields["through"],
            fields.get("end", 0),
            fields.get("members", ()),
        ]
        listed = [*fields.get("earlier", ()), current] if fields["text"] else []
        summaries = tuple(Summary(text, id_, end, tuple(by)) for text, id_, end, by in listed)
        retention = None
        if recorded := fields.get("retention"):
            messages, tokens, ttl, bulky, awaits_summary = recorded
            retention = Retention(messages, tokens, ttl, tuple(map(tuple, bulky)), awaits_summary)
        return cls(
            retention,
            summaries,
            fields.get("revision", 0),
            fields.get("title", ""),
            fields.get("opening", ""),
            fields.get("old_key", False),
        )
