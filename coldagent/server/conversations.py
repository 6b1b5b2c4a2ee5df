"""Which conversation a request belongs to.

If the client names none, each turn is stored with a digest of the transcript that asked for it.
A request then continues a conversation only if that ends exactly where its transcript does. Any
other request starts a new one, because an edit looks the same as another chat that began alike.

Two chats that are identical so far may go on at the same moment. So a request claims the
conversation by removing that digest from its last turn, which only one request can do.
"""

from base64 import b16encode
from collections.abc import AsyncIterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple
from uuid import uuid4

from coldagent.conversation.log import Log, Snapshot
from coldagent.conversation.turn import StoredTurn
from coldagent.errors import StoreError
from coldagent.flow import Flow, arun
from coldagent.memory.transcript import swap_last_metadata, with_last_turn
from coldagent.request import UserId
from coldagent.response import Turn
from coldagent.server.parsing import CompletionRequest
from coldagent.server.served import ServedAgent
from coldagent.server.waiting import Message, text_in

MAX_CANDIDATES = 50
_PREFIX = "chat-"
_DIGEST_KEY = "transcript_digest"
_AS_LETTERS = bytes.maketrans(b"0123456789", b"GHIJKLMNOP")


class Placement(NamedTuple):
    """A placement says where a turn is stored, and with what."""

    conversation: str | None
    replace: str | None = None
    metadata: dict[str, Any] | None = None
    claimed: StoredTurn | None = None
    """The turn whose digest this request removed."""


async def place(served: ServedAgent, request: CompletionRequest, user: UserId) -> Placement:
    name = request.conversation
    if not served.remembers:
        return Placement(name)
    said = [each for each in request.messages if each["role"] not in ("system", "developer")]
    if name is not None:
        if request.is_whole_chat and served.can_replace and not request.answers:
            return Placement(name, await _first_abandoned(served, said, user, name))
        return Placement(name)
    if request.answers:
        async for name, _, seen in _latest_turns(served, user):
            if any(call.id in request.answers for call in seen.turns[-1].pending):
                return Placement(name)
        return Placement(_new_name())  # where the agent reports that no such call waits
    placement = await _by_transcript(served, said, user)
    if placement.conversation and placement.metadata:
        served.hints.add(user, placement.metadata[_DIGEST_KEY], placement.conversation)
    return placement


async def _first_abandoned(
    served: ServedAgent, said: list[Message], user: UserId, name: str
) -> str | None:
    """The id of the stored turn at which a client's whole chat takes another path, if it does.

    An agent sees that by itself only if the chat holds an answer that it generated. The chat has
    none after a change to its first turn, or a return to another version of that turn.
    """
    memory, answers = served.agent.memory, list[str]()
    for message in said[:-1]:
        if message["role"] == "user":
            answers.append("")
        elif answers and message["role"] == "assistant":
            answers[-1] += served.redacted(text_in(message))
    latest = await memory.aturns(user, name, limit=1)
    if not latest or (answers and _gave(latest[0], answers[-1])):
        return None
    turns = await memory.aturns(user, name)
    unmatched, has_matched = iter(answers), False
    for turn in turns:
        if turn.status == "interrupted":  # clients leave out turns that failed
            continue
        if not has_matched:  # the chat may start later than the store does
            unmatched = iter(answers)
        if any(_gave(turn, answer) for answer in unmatched):
            has_matched = True
        elif has_matched:
            return turn.id
    return turns[0].id if turns and not has_matched else None


async def _by_transcript(served: ServedAgent, said: list[Message], user: UserId) -> Placement:
    texts = [served.redacted(text_in(message)) for message in said]
    digests = _digests(said, texts)
    metadata = {_DIGEST_KEY: digests[-1]} if digests else None
    questions = [at for at, message in enumerate(said) if message["role"] == "user"]
    if len(questions) < 2 or not served.can_replace:
        return Placement(_new_name(), metadata=metadata)
    previous, current = questions[-2:]
    answer = "".join(texts[previous + 1 : current])
    regenerated, likely = [], served.hints.get(user, digests[previous])
    async for name, log, seen in _latest_turns(served, user, likely):
        last = seen.turns[-1]
        digest = last.metadata.get(_DIGEST_KEY)
        if digest == digests[previous] and _gave(last, answer):
            if await arun(_set_digest(log, seen, None)):
                return Placement(name, metadata=metadata, claimed=last)
        elif digest == digests[-1] and last.status == "interrupted":  # a retry
            return Placement(name, metadata=metadata)
        elif digest == digests[-1]:
            regenerated.append((name, log, seen))
    if len(regenerated) == 1:
        ((name, log, seen),) = regenerated
        if await arun(_set_digest(log, seen, None)):
            return Placement(name, seen.turns[-1].id, metadata, claimed=seen.turns[-1])
    return Placement(_new_name(), metadata=metadata)


async def release(served: ServedAgent, user: UserId, placement: Placement) -> None:
    """Put the digest back if the request stored no turn, so that the chat can be continued."""
    if not (claimed := placement.claimed):
        return
    log = served.agent.memory.history(user, placement.conversation).log
    with suppress(StoreError):  # the chat then goes on in a new conversation
        seen = await arun(with_last_turn(log))
        if seen.turns and seen.turns[-1].id == claimed.id:
            await arun(_set_digest(log, seen, claimed.metadata[_DIGEST_KEY]))


def _set_digest(log: Log, seen: Snapshot, digest: str | None) -> Flow[bool]:
    metadata = {**seen.turns[-1].metadata, _DIGEST_KEY: digest}
    if digest is None:
        del metadata[_DIGEST_KEY]
    return swap_last_metadata(log, seen, metadata)


async def _latest_turns(
    served: ServedAgent, user: UserId, likely: str | None = None
) -> AsyncIterator[tuple[str, Log, Snapshot]]:
    """The end of each conversation that the server named: `likely`, then newest first."""
    memory = served.agent.memory

    async def names() -> AsyncIterator[str]:
        if likely:
            yield likely
        listed = await memory.aconversations(user)
        for name in [name for name in listed if name and name.startswith(_PREFIX)][:MAX_CANDIDATES]:
            if name != likely:
                yield name

    async for name in names():
        log = memory.history(user, name).log
        if (seen := await arun(with_last_turn(log))).turns:
            yield name, log, seen


def _digests(said: list[Message], texts: list[str]) -> list[str]:
    """For each message, a digest of the transcript up to and with it."""
    running, digests = sha256(), []
    for message, text in zip(said, texts, strict=True):
        parts = message["content"] if isinstance(message["content"], list) else []
        media = [part for part in parts if part["type"] != "text"]
        running.update(ascii((message["role"], text.strip(), media)).encode())
        # In letters, since redaction could take a run of digits for a phone number.
        digests.append(b16encode(running.digest()[:12]).translate(_AS_LETTERS).decode())
    return digests


def _gave(turn: Turn | StoredTurn, answer: str) -> bool:
    """Whether a client that asked for this turn could hold that answer."""
    answer = "".join(answer.split())
    replies = ["".join(each.text.split()) for each in turn.messages if each.type == "ai"]
    streamed = "".join(replies)  # with what the model said between its tool calls
    if turn.status != "complete":
        return streamed.startswith(answer)
    return answer == streamed or [answer] == replies[-1:]


def _new_name() -> str:
    return _PREFIX + uuid4().hex
