"""Which turns fit: whole ones, newest first."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from langchain_core.messages import trim_messages

from coldagent.memory.tokens import TokenCounter
from coldagent.memory.turns import Turn


class Selection(NamedTuple):
    start: int
    """The index of the oldest turn in the window."""
    turns: list[Turn]
    size: int


@dataclass(frozen=True)
class Window:
    limit: int
    by_tokens: bool
    evict_to: int | None
    counter: TokenCounter

    def size(self, turn: Turn) -> int:
        return self.sizes([turn])[0]

    def shrunk(self, turn: Turn, room: int) -> Turn:
        return turn if self.size(turn) <= room else turn.brief()

    def resume_at(self, turns: list[Turn]) -> int:
        """Where the window began when the last turn was stored, on whichever node."""
        if self.evict_to and turns and (oldest := turns[-1].window_from):
            return max(0, index_of(oldest, turns))
        return 0

    def cut_size(self, room: int) -> int | None:
        """`evict_to`, or less if the rest of the prompt leaves history little `room` above it."""
        if not self.evict_to:
            return None
        half_gap_below = room - (self.limit - self.evict_to) // 2
        return min(self.evict_to, max(half_gap_below, room * self.evict_to // self.limit))

    def select(
        self, turns: list[Turn], room: int, start: int = 0, cut_to: int | None = None
    ) -> Selection:
        """The newest of `turns[start:]` that fit in `room`; if not all do, in `cut_to`."""
        candidates = turns[start:]
        sizes = self.sizes(candidates)
        if (total := sum(sizes)) <= room:
            return Selection(start, candidates, total)
        if max(sizes, default=0) > room:
            pairs = zip(candidates, sizes, strict=True)
            candidates = [turn if size <= room else turn.brief() for turn, size in pairs]
            sizes = self.sizes(candidates)
        totals = [0, *accumulate(reversed(sizes))]
        if cut_to is not None and sizes and totals[-1] > room:
            room = min(room, max(cut_to, sizes[-1]))
        # One message stands for each turn, so that the cut can fall only between turns.
        kept = len(
            trim_messages(
                [turn.messages[0] for turn in candidates],
                max_tokens=room,
                token_counter=lambda newest: totals[len(newest)],
            )
        )
        return Selection(len(turns) - kept, candidates[len(candidates) - kept :], totals[kept])

    def sizes(self, turns: list[Turn]) -> list[int]:
        if self.by_tokens:
            return [turn.tokens(self.counter) for turn in turns]
        return [len(turn.sent) for turn in turns]


def index_of(id_: str, turns: list[Turn]) -> int:
    """The position of a turn, or -1."""
    return next((at for at in reversed(range(len(turns))) if turns[at].id == id_), -1)
