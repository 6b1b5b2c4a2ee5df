"""Reading no more of a long transcript than a turn needs."""

from coldagent.memory.cache import ConversationCache
from coldagent.memory.policy import Policy
from coldagent.memory.summary import Summary
from coldagent.memory.turns import Turn
from coldagent.memory.window import index_of
from coldagent.runtime import PerProcess
from coldagent.stores.contract import Address

_SPARE_RECORDS = 10
_SMALLEST_MESSAGE_TOKENS, _TYPICAL_MESSAGE_TOKENS = 4, 24
_ENTRY_BYTES = 500

needed_last_time = PerProcess(lambda: ConversationCache[int](8_000_000))


def first_read(policy: Policy, address: Address) -> int:
    """How many records to ask for, so that one read is nearly always enough."""
    window, kept = policy.window, policy.keys.keep_messages
    if policy.recall and kept:
        return 2 * kept + window.limit
    if kept and (needed := needed_last_time.get().get(address)):
        return needed + needed // 8 + _SPARE_RECORDS
    if not window.by_tokens:
        return window.limit + _SPARE_RECORDS
    tokens = _TYPICAL_MESSAGE_TOKENS if kept else _SMALLEST_MESSAGE_TOKENS
    return window.limit // tokens + _SPARE_RECORDS


def suffices(policy: Policy, address: Address, turns: list[Turn], summary: Summary | None) -> bool:
    """Whether the newest `turns` fill the window, and reach back to where the summary ends."""
    window, oldest = policy.window, len(turns)
    # Half the limit, as a long question can shrink the room, and with it a long turn.
    room, left = window.limit // 2 if window.by_tokens else window.limit, window.limit
    sizes = window.sizes(turns)
    while left > 0 and oldest:
        oldest -= 1
        left -= sizes[oldest] if sizes[oldest] <= room else window.size(turns[oldest].brief())
    if policy.summarizer:
        oldest = min(oldest, index_of(summary.through, turns) if summary else -1)
    if left > 0 or oldest < 0:
        return False
    needed = sum(len(turn.messages) for turn in turns[oldest:])
    needed_last_time.get().put(address, needed, _ENTRY_BYTES)
    return True
