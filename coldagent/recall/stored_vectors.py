"""Keeps the vectors of an app's own embedding model in the store, so each is paid for once.

A vector is a field of its message's record, so it is sealed and erased with the message.
"""

import logging
from collections.abc import Sequence

from coldagent.conversation.log import Log
from coldagent.errors import StoreError
from coldagent.flow import Flow, threaded
from coldagent.recall.synced_index import SyncedIndex
from coldagent.stores.contract import Write, escape

_RECORDS_AT_ONCE = 200
_ATTEMPTS = 3
logger = logging.getLogger("coldagent")


def store_vectors(log: Log, synced: SyncedIndex) -> Flow[None]:
    """Write the vectors that the store lacks. A later search writes any that this one cannot."""
    try:
        for name, positions in (yield from threaded(synced.locked, synced.unstored)):
            while positions:
                batch = [
                    at
                    for at in positions[:_RECORDS_AT_ONCE]
                    if at < positions[0] + _RECORDS_AT_ONCE
                ]
                if not (yield from _store(log.at(escape(name)), synced, batch)):
                    break
                yield from threaded(synced.locked, synced.mark_stored, name, batch)
                del positions[: len(batch)]
    except StoreError as error:
        logger.warning("Recall could not store its vectors. %s", error)


def _store(log: Log, synced: SyncedIndex, positions: Sequence[int]) -> Flow[bool]:
    """Add vectors to the records at these positions. False if the conversation is too busy."""
    for _ in range(_ATTEMPTS):
        # The header is read first. Any later edit changes it, so the store rejects this write.
        now = yield from log.head()
        if now.header.reserved_by:
            return False
        end = min(positions[-1] + 1, now.cursor.end)
        page = yield from log.store.read(log.address, _RECORDS_AT_ONCE, positions[0], end)
        records = {at: each for at, each in enumerate(page.records, page.start) if at in positions}
        edits = yield from threaded(synced.locked, log.with_vectors, records, synced.to_store)
        if not edits:
            return True
        header = log.encoded_header(now.header._replace(retention=now.retention))
        if (yield from log.store.write(log.address, Write(now.cursor, [], header, edits=edits))):
            return True
    return False
