"""An app's own store: a callable from a session id to a LangChain chat message history.

That interface can read, add and clear. So nothing is ever trimmed from it, since clearing and
re-adding could lose a conversation, and operations that need more than those three raise.
"""

import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, ChatMessage, messages_from_dict

from coldagent.errors import StoreError
from coldagent.flow import Flow, resolved, threaded
from coldagent.runtime import Guard, KeyedLocks
from coldagent.stores.contract import EVERYTHING, Address, Page, Store, Write, span
from coldagent.stores.in_process import Markers

_OPAQUE_ROLE = "coldagent"
"""A message with this role holds a whole record as its text: a sealed message, or a note."""


class _Shared:
    """This state is shared by all agents in a process that are given the same function."""

    def __init__(self) -> None:
        self.markers = Markers()
        # By default add_messages adds one at a time, which would let threads mix their turns.
        self.locks = KeyedLocks()


_by_factory = weakref.WeakValueDictionary[object, _Shared]()
_guard = Guard()


class CustomStore(Store):
    """This store uses the chat message histories that an app's function returns."""

    label = "the custom store"
    can_trim = False

    def __init__(self, factory: Callable[[str], Any], *, summarizes: bool) -> None:
        self._factory = factory
        self._summarizes = summarizes
        self._async_only = False
        self._shared = _shared_by(factory)

    def read(
        self, address: Address, limit: int, since: int = 0, before: int = EVERYTHING
    ) -> Flow[Page]:
        markers = self._shared.markers.of(address)
        messages = yield from self._read(_session_id(address))
        notes = (yield from self._read(_note_id(address))) if self._summarizes and messages else []
        part = span(0, len(messages), limit, since, before, lambda at: _to_record(messages[at]))
        return Page(*part, _to_record(notes[-1]) if notes else b"", b"", markers)

    def write(self, address: Address, write: Write) -> Flow[bool]:
        if write.since < write.seen.end:
            raise _unsupported("remove or replace a turn")
        if not write.records:
            raise _unsupported("keep a title, or change a turn's metadata")
        page = yield from self.read(address, EVERYTHING, write.since)
        # Only clearing empties this store, and another process's marker is not seen here.
        if write.is_in(page) or (write.seen.end and not page.cursor.end):
            return True
        if not write.fits(page):
            return False
        if self._summarizes and not page.cursor.end:  # the app may have cleared its history itself
            yield from self._clear(_note_id(address))
        # The note goes first, as it covers only older turns and holds even if this one fails.
        if write.note:
            yield from self._add(_note_id(address), [write.note])
        yield from self._add(_session_id(address), write.records)
        return True

    def clear(self, address: Address) -> Flow[None]:
        self._shared.markers.set(address.cleared)
        for session in _session_id(address), _note_id(address):
            yield from self._clear(session)

    def conversations(self, address: Address, limit: int = EVERYTHING) -> Flow[list[str]]:
        raise _unsupported("list a user's conversations")

    def swap_profile(self, address: Address, seen: bytes, new: bytes) -> Flow[bool]:
        raise _unsupported("keep preferences or a persona per user")

    def forget(self, address: Address) -> Flow[None]:
        raise _unsupported("find all of a user's conversations to forget them")

    def _clear(self, session: str) -> Flow[None]:
        if (yield from self._read(session)):
            yield from self._use(session, lambda h: h.clear(), lambda h: h.aclear())

    def _add(self, session: str, records: Sequence[bytes]) -> Flow[None]:
        new = [_to_message(record) for record in records]
        yield from self._use(session, lambda h: h.add_messages(new), lambda h: h.aadd_messages(new))

    def _read(self, session: str) -> Flow[list[BaseMessage]]:
        forms = (lambda h: list(h.messages)), (lambda h: h.aget_messages())
        try:
            return list((yield from self._use(session, *forms)))
        except StoreError as error:
            # This is how LangChain's SQL histories reject a sync call on an async connection.
            if self._async_only or not isinstance(error.__cause__, ValueError):
                raise
        messages = yield from self._use(session, *forms, async_only=True)
        self._async_only = True
        return list(messages)

    def _use(
        self,
        session: str,
        blocking: Callable[[Any], Any],
        awaitable: Callable[[Any], Any],
        async_only: bool = False,
    ) -> Flow[Any]:
        def locked() -> Any:
            with self._shared.locks[session]:
                return blocking(self._factory(session))

        try:
            if async_only or self._async_only:
                return (yield from resolved(awaitable(self._factory(session))))
            return (yield from threaded(locked))
        except Exception as error:
            raise StoreError(
                f"The custom store failed with {type(error).__name__}. Check that persistent_store "
                "returns a working BaseChatMessageHistory; this error's cause has the details."
            ) from error


def _shared_by(factory: Callable[[str], Any]) -> _Shared:
    # A bound method is a new object each time that it is looked up.
    identity = id(getattr(factory, "__self__", factory)), getattr(factory, "__name__", None)
    return _guard.run(_by_factory.setdefault, identity, _Shared())


def _unsupported(action: str) -> StoreError:
    return StoreError(
        f"A custom store cannot {action}: LangChain's history interface has no way to. "
        "Use a built-in store for this."
    )


def _session_id(address: Address) -> str:
    if address.agent or address.conversation:
        return f"{address.agent}:{address.user}:{address.conversation}"
    return address.user


def _note_id(address: Address) -> str:
    return f"{address.agent}:{address.user}:{address.conversation}:summary"


def _to_message(record: bytes) -> BaseMessage:
    own_fields = json.loads(record)
    if "data" not in own_fields:
        return ChatMessage(content=record.decode(), role=_OPAQUE_ROLE)
    (message,) = messages_from_dict(
        [{"type": own_fields.pop("type"), "data": own_fields.pop("data")}]
    )
    message.response_metadata["coldagent"] = own_fields
    return message


def _to_record(message: BaseMessage) -> bytes:
    if isinstance(message, ChatMessage) and message.role == _OPAQUE_ROLE:
        return str(message.content).encode()
    data = message.model_dump()
    own_fields = data["response_metadata"].pop("coldagent", {})
    return json.dumps(
        {**own_fields, "type": message.type, "data": data}, separators=(",", ":"), default=str
    ).encode()
