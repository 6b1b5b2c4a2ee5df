"""The header of a conversation: its summaries, title, retention and holds."""

from typing import Any, NamedTuple, Self

from coldagent.conversation.retention import Retention


class Summary(NamedTuple):
    """A summary covers a conversation from its start up to one turn."""

    text: str
    through: str
    """The id of the newest turn that it covers."""
    end: int = 0
    """The position after that turn."""
    members: tuple[str, ...] = ()
    """Whose turns it covers, when users share the conversation."""


class Hold(NamedTuple):
    """A hold keeps an unfinished turn from being trimmed, so it can be resumed or retried."""

    turn_id: str
    member: str
    keep_from: int
    """The log is not trimmed past this position."""
    until: float | None
    """A Unix time, or None for as long as the turn waits for approval."""


class ConversationHeader(NamedTuple):
    """The header holds what is stored about a conversation apart from its turns."""

    retention: Retention | None = None
    summaries: tuple[Summary, ...] = ()
    """Oldest first. `undo` falls back to an earlier summary, which lacks the undone turn."""
    revision: int = 0
    """Goes up when turns in the middle of the log change, which a cursor cannot detect."""
    title: str = ""
    default_title: str = ""
    """The start of the first question, which is the title until one is set or that turn goes."""
    holds: tuple[Hold, ...] = ()
    origin: str = ""
    """The id of its first turn ever, which tells it from another one of the same name."""
    first_exchange: str = ""
    """The `exchange_key` of the first turn that was answered in it."""
    fell_back: bool = False
    """An edit or an undo has dropped the latest summary, and none has been made since."""
    abandoned: tuple[str, ...] = ()
    """The `question_key` of turns that a thread left by forking. It may return to them."""
    threads: tuple[tuple[str, str], ...] = ()
    """Each member and LangGraph thread whose checkpoints are to be erased with it."""
    reserved_by: str = ""
    """The random token of a writer that others wait for. See `writing.py`."""
    has_old_key: bool = False
    """Whether an old key encrypted it. If so, the next write uses the current key."""

    @property
    def summary(self) -> Summary | None:
        return self.summaries[-1] if self.summaries else None

    def before(self, position: int) -> Self:
        """A copy without the summaries that cover anything from that position on."""
        summaries = tuple(each for each in self.summaries if each.end <= position)
        fell_back = self.fell_back or len(summaries) < len(self.summaries)
        return self._replace(summaries=summaries, fell_back=fell_back)

    def to_json(self) -> dict[str, Any]:
        current = self.summary or Summary("", "")
        optional = {
            "earlier": self.summaries[:-1],
            "retention": self.retention,
            "revision": self.revision,
            "title": self.title,
            "opening": self.default_title,
            "holds": self.holds,
            "origin": self.origin,
            "first_exchange": self.first_exchange,
            "fell_back": self.fell_back,
            "abandoned": self.abandoned,
            "threads": self.threads,
            "reserved_by": self.reserved_by,
        }
        return current._asdict() | {key: value for key, value in optional.items() if value}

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
            retention=retention,
            summaries=summaries,
            revision=fields.get("revision", 0),
            title=fields.get("title", ""),
            default_title=fields.get("opening", ""),
            holds=tuple(Hold(*each) for each in fields.get("holds", ())),
            origin=fields.get("origin", ""),
            first_exchange=fields.get("first_exchange", ""),
            fell_back=fields.get("fell_back", False),
            abandoned=tuple(fields.get("abandoned", ())),
            threads=tuple(map(tuple, fields.get("threads", ()))),
            reserved_by=fields.get("reserved_by", ""),
            has_old_key=fields.get("old_key", False),
        )
