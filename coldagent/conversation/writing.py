"""Getting a write into a conversation that other writers are changing too.

A store rejects a write that was planned on an outdated read, and it is then planned again. In a
busy conversation, a write that moves later turns could be rejected for ever. So a writer that keeps
being rejected reserves the conversation in its header, and the others wait for its write.
"""

import asyncio
import random
import time
from collections.abc import Callable

from coldagent.conversation.log import Log, Snapshot
from coldagent.errors import RequestError
from coldagent.flow import Flow, either
from coldagent.stores.codec import new_id
from coldagent.stores.contract import Write

Plan = Callable[[Snapshot], Write | None]
Read = Callable[[], Flow[Snapshot]]

_REJECTIONS_BEFORE_RESERVING = 2
_POLL_SECONDS = 0.1
_RESERVATION_SECONDS = 2
"""After this long, the writer that reserved a conversation is taken to have died."""


def change(log: Log, snapshot: Snapshot, plan: Plan, reread: Read) -> Flow[bool]:
    """Send the write that `plan` makes, and read and plan again while the store rejects it.

    Returns False if `plan` finds nothing to write.
    """
    for rejections, _ in enumerate(log.attempts()):
        is_busy = rejections >= _REJECTIONS_BEFORE_RESERVING and log.store.can_trim
        if rejections and not is_busy:
            snapshot = yield from reread()
        if is_busy or snapshot.header.reserved_by:
            applied = yield from _write_reserved(log, plan, reread)
        elif write := plan(snapshot):
            applied = yield from log.store.write(log.address, write)
        else:
            applied = None
        if applied is not False:
            break
    return bool(applied)


def _write_reserved(log: Log, plan: Plan, reread: Read) -> Flow[bool | None]:
    """Whether the store took the write, or None if there is nothing to write."""
    token, applied = new_id(), None
    yield from _reserve(log, token)
    snapshot = yield from reread()
    snapshot = snapshot._replace(header=snapshot.header._replace(reserved_by=""))
    try:
        write = plan(snapshot)
    except RequestError:
        yield from _release(log, token)
        raise
    if write:
        header = log.encoded_header(snapshot.header) if write.note is None else write.note
        applied = yield from log.store.write(log.address, write._replace(note=header))
    if not applied:
        yield from _release(log, token)
    return applied


def _reserve(log: Log, token: str) -> Flow[None]:
    holder, since = "", 0.0
    for _ in log.attempts():
        now = yield from log.head()
        if not now.length:  # a reservation must not bring back an erased conversation
            return
        if now.header.reserved_by != holder:
            holder, since = now.header.reserved_by, time.monotonic()
        is_free = not holder or time.monotonic() - since > _RESERVATION_SECONDS
        if is_free and (yield from _set_reservation(log, now, token)):
            return
        yield from either(time.sleep, asyncio.sleep, random.uniform(0, _POLL_SECONDS))


def _release(log: Log, token: str) -> Flow[None]:
    now = yield from log.head()
    if now.header.reserved_by == token:
        yield from _set_reservation(log, now, "")


def _set_reservation(log: Log, now: Snapshot, token: str) -> Flow[bool]:
    header = now.header._replace(reserved_by=token, retention=now.retention)
    return log.store.write(log.address, Write(now.cursor, [], log.encoded_header(header)))
