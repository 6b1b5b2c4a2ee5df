"""How much of a conversation stays stored, and for how long, whatever a prompt includes."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from coldagent.config.sections import MemoryKeys
from coldagent.conversation.turn import StoredTurn
from coldagent.stores.contract import EVERYTHING

_MAX_BULKY = 16


class Retention(NamedTuple):
    """A retention keeps the newest turns while they fit in `messages`, or in `tokens`."""

    messages: int = 0
    tokens: int = 0
    ttl: float | None = None
    bulky: tuple[tuple[int, int], ...] = ()
    """Where each turn over half a window starts, and by how many messages it is over."""
    awaits_summary: bool = False
    """The log may be longer than its limits, since turns stay until they are summarised."""

    def stated_by(self, keys: MemoryKeys, length: int) -> "Retention":
        """The retention after a write with these keys. Only `keep_messages` can lower limits."""
        messages, tokens = (0, keys.limit) if keys.by_tokens else (keys.limit, 0)
        if keys.keep_messages:
            messages = int(min(keys.keep_messages, EVERYTHING))
        else:
            messages = max(messages, self.messages, EVERYTHING if keys.recall else 0)
            tokens = max(tokens, self.tokens)
            if self.awaits_summary and not keys.summarize:
                messages = max(messages, length)
        ttl = None if keys.ttl == inf else keys.ttl or self.ttl
        return Retention(messages, tokens, ttl, self.bulky, bool(keys.summarize))

    def counting(self, new: Sequence[StoredTurn], window: int | None, first: int) -> "Retention":
        """A copy whose `bulky` covers the `new` turns and omits those before `first`."""
        half = max(2, (window or self.messages) // 2)
        bulky = [each for each in self.bulky if first <= each[0] < new[0].start]
        if 0 < self.messages < EVERYTHING:
            bulky += [(t.start, len(t.messages) - half) for t in new if len(t.messages) > half]
        return self._replace(bulky=tuple(bulky[-_MAX_BULKY:]))

    def keep_from(self, turns: Sequence[StoredTurn], tokens_of: Callable[[StoredTurn], int]) -> int:
        """The position before which records may go."""
        position = turns[-1].end - self.messages
        for start, excess in reversed(self.bulky):
            if start >= position - excess:
                position -= excess
        oldest = min(self.oldest_in_tokens(turns, tokens_of), len(turns) - 1)
        return max(0, min(position, turns[oldest].start))

    def oldest_in_tokens(
        self, turns: Sequence[StoredTurn], tokens_of: Callable[[StoredTurn], int]
    ) -> int:
        """The index of the oldest turn within `tokens`. No turn counts as over half of it."""
        left, half = self.tokens, self.tokens // 2
        for at in reversed(range(len(turns))):
            if not left:
                return at + 1
            left -= min(tokens_of(turns[at]), half)
            if left < 0:
                return at + 1
        return 0
