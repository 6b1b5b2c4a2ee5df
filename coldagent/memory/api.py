"""`agent.memory`: reading, exporting and erasing what is kept about a user."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any

from langchain_core.messages import BaseMessage

from coldagent.conversation.header import ConversationHeader
from coldagent.conversation.profile import fact_to_json
from coldagent.errors import ConfigError, RequestError, StoreError
from coldagent.flow import Flow, async_form, sync_form
from coldagent.memory import facts, forking, transcript
from coldagent.memory.admin import Administration
from coldagent.memory.exports import exported_form
from coldagent.memory.history import History
from coldagent.memory.listing import Listing
from coldagent.request import OMITTED, Id, UserId, id_text
from coldagent.response import Conversation, Fact, PendingCall, SearchHit, Turn
from coldagent.stores.codec import FORMAT
from coldagent.stores.contract import EVERYTHING, SHARED, escape, unescape


class Memory(Administration):
    """`agent.memory`: reading, editing, exporting and erasing what is kept about users.

    User ids follow the same `per_user` rules as in `chat`.
    """

    def history(self, user_id: UserId = OMITTED, conversation: Id | None = None) -> History:
        """The conversation as a LangChain `BaseChatMessageHistory`."""
        if not self._scope.remembers:
            raise ConfigError("This agent keeps no history. Give it chat_memory.")
        return self._scope.history(user_id, conversation)

    def _undo(
        self, user_id: UserId = OMITTED, conversation: Id | None = None
    ) -> Flow[list[BaseMessage]]:
        """Remove the latest turn and return its messages, or [] if there is none."""
        history = self._scope.history(user_id, conversation)
        turn = yield from history.policy.undo(history.log)
        return turn.messages if turn else []

    def _delete(
        self, turn_id: str, user_id: UserId = OMITTED, conversation: Id | None = None
    ) -> Flow[None]:
        """Erase one turn, with its facts and any summary or default title that was made from it."""
        history, id_ = self.history(user_id, conversation), id_text(turn_id, "turn id")
        log = history.log
        noted = [fact for fact in (yield from log.profile()).facts if fact.turn_id == id_]
        if noted:
            log = log.at(escape(noted[0].conversation))
        elif (yield from log.find(id_)) is None:
            for name in (yield from log.store.conversations(log.address)):
                if (
                    name != log.address.conversation
                    and (yield from log.at(name).find(id_)) is not None
                ):
                    log = log.at(name)
                    break
        if not ((yield from history.policy.delete(log, id_)) or noted):
            raise transcript.unknown_turn()

    def _fork(
        self, turn_id: str, user_id: UserId = OMITTED, conversation: Id | None = None, *, to: Id
    ) -> Flow[None]:
        """Copy a conversation, up to and with that turn, into the new conversation `to`."""
        target = self.history(user_id, id_text(to, "conversation"))
        source = self.history(user_id, conversation)
        return forking.fork(source, id_text(turn_id, "turn id"), target)

    def _facts(self, user_id: UserId = OMITTED) -> Flow[list[Fact]]:
        """What is known about the user, oldest first."""
        return Listing(Fact, (yield from self._scope.history(user_id).log.profile()).facts)

    def _set_fact(self, topic: str, text: str | None, user_id: UserId = OMITTED) -> Flow[None]:
        """Set the user's fact on a topic, or remove it with None."""
        return facts.set_fact(self._user(user_id), topic, text)

    def _clear(self, user_id: UserId = OMITTED, conversation: Id | None = None) -> Flow[None]:
        """Remove one conversation and its summary, here and in delegates. Preferences stay."""
        return self._clear_for(user_id, conversation, everyone=self._scope.keys.per_user is False)

    def _clear_for(self, user_id: UserId, conversation: Id | None, everyone: bool) -> Flow[None]:
        """In a delegate's shared conversation, other users' turns go only with `everyone`."""
        history = self._scope.history(user_id, conversation)
        log = history.log
        if log.address.member and not everyone:
            own = _remove_member_and_facts(history)
        else:
            own = log.clear()
        return self._erase(
            user_id, own, lambda other: other._clear_for(user_id, conversation, everyone)
        )

    def _conversations(self, user_id: UserId = OMITTED) -> Flow[list[str | None]]:
        """The user's conversations, most recent first. None is the one without a name."""
        log = self._scope.history(user_id).log
        return [unescape(name) for name in (yield from log.store.conversations(log.address))]

    def _recent(
        self, user_id: UserId = OMITTED, limit: int | None = None
    ) -> Flow[list[Conversation]]:
        """The user's conversations, newest first, each with `name`, `title` and `updated_at`."""
        log, found = self._scope.history(user_id).log, []
        for name in (yield from log.store.conversations(log.address, _count(limit))):
            found.append(
                (yield from transcript.describe(self._scope.history(user_id, unescape(name))))
            )
        return Listing(Conversation, found)

    def _set_title(
        self, title: str, user_id: UserId = OMITTED, conversation: Id | None = None
    ) -> Flow[None]:
        """Name a conversation. With "", its title is the start of its first question again."""
        return transcript.set_title(self.history(user_id, conversation), title)

    def _turns(
        self,
        user_id: UserId = OMITTED,
        conversation: Id | None = None,
        *,
        before: str | None = None,
        limit: int | None = None,
    ) -> Flow[list[Turn]]:
        """The newest `limit` turns before the one with the id `before`, oldest first."""
        log = self.history(user_id, conversation).log
        return Listing(Turn, (yield from transcript.page_of(log, before, _count(limit))))

    def _annotate(
        self,
        turn_id: str,
        mapping: Mapping[str, Any],
        user_id: UserId = OMITTED,
        conversation: Id | None = None,
    ) -> Flow[None]:
        """Merge into a turn's `metadata`. A value of None removes its key."""
        return transcript.annotate(self.history(user_id, conversation), turn_id, mapping)

    def _search(
        self, query: str, user_id: UserId = OMITTED, *, limit: int = 10
    ) -> Flow[list[SearchHit]]:
        """The user's messages that best match, from all of their conversations, best first."""
        if not isinstance(query, str):
            raise RequestError(f"query must be text, not {type(query).__name__}.")
        found = yield from self._scope.recall_search.search(
            self.history(user_id).log, query, _count(limit)
        )
        return Listing(SearchHit, (each.as_hit() for each in found))

    def _pending(
        self, user_id: UserId = OMITTED, conversation: Id | None = None
    ) -> Flow[list[PendingCall]]:
        """The calls that wait for this user's approval."""
        history = self._scope.history(user_id, conversation)
        turns = history.own_turns((yield from history.load()))
        return deepcopy([call for turn in turns for call in turn.pending])

    def _export(self, user_id: UserId = OMITTED) -> Flow[dict[str, Any]]:
        """Everything that is kept about the user, ready for `json.dumps`."""
        user, conversations = self._user(user_id), []
        member = user.log.address.member
        for name in (yield from self._conversations(user_id)):
            snapshot = yield from self._scope.history(user_id, name).log.whole()
            turns = [turn for turn in snapshot.turns if turn.member == member or not member]
            # In a shared conversation, the summary and the title are everyone's.
            if turns or not member:
                conversations.append(
                    {
                        "name": name,
                        **exported_form(
                            turns,
                            ConversationHeader() if member else snapshot.header,
                            snapshot.retention,
                        ),
                    }
                )
        profile = yield from user.log.profile()
        exported: dict[str, Any] = {
            "format": FORMAT,
            "user_id": user.caller.user_id,
            "system_message": profile.persona,
            "preferences": dict(profile.preferences),
            "conversations": conversations,
        }
        if profile.facts:
            exported["facts"] = [fact_to_json(fact) for fact in profile.facts]
        delegates = {}
        for name, delegate in self._delegates_of(user_id).items():
            delegates[name] = yield from delegate._export(user_id)
        return {**exported, "delegates": delegates} if delegates else exported

    def _forget(self, user_id: UserId = OMITTED) -> Flow[None]:
        """Remove the user's conversations, facts, preferences and persona; delegates' too."""
        own = self._forget_here(user_id, self._user(user_id))
        return self._erase(user_id, own, lambda other: other._forget(user_id))

    def _forget_here(self, user_id: UserId, user: History) -> Flow[None]:
        store, address = user.log.store, user.log.address
        if address.user == SHARED and not address.member:  # the members' facts go with these
            for name in (yield from self._conversations(user_id)):
                yield from self._scope.history(user_id, name).log.clear()
        if address.member:  # first, so that none of their running turns is stored meanwhile
            yield from store.forget(address)
            for name in (yield from self._conversations(user_id)):
                yield from user.policy.remove_member(self._scope.history(user_id, name).log)
        yield from store.forget(address)
        user.log.drop_cached_user()

    def _user(self, user_id: UserId) -> History:
        if user_id is None:  # where users share a conversation, it would stand for all of them
            raise RequestError("The user id is None. Leave it out if you mean no one user.")
        return self._scope.history(user_id)

    def _erase(
        self, user_id: UserId, own: Flow[None], theirs: Callable[["Memory"], Flow[None]]
    ) -> Flow[None]:
        """Erase here and in each delegate, even if one of their stores fails."""
        failures = []
        for erasure in own, *map(theirs, self._delegates_of(user_id).values()):
            try:
                yield from erasure
            except StoreError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    turns, aturns = sync_form(_turns), async_form(_turns)
    annotate, aannotate = sync_form(_annotate), async_form(_annotate)
    recent, arecent = sync_form(_recent), async_form(_recent)
    set_title, aset_title = sync_form(_set_title), async_form(_set_title)
    search, asearch = sync_form(_search), async_form(_search)
    pending, apending = sync_form(_pending), async_form(_pending)
    delete, adelete = sync_form(_delete), async_form(_delete)
    facts, afacts = sync_form(_facts), async_form(_facts)
    set_fact, aset_fact = sync_form(_set_fact), async_form(_set_fact)
    fork, afork = sync_form(_fork), async_form(_fork)
    undo, aundo = sync_form(_undo), async_form(_undo)
    clear, aclear = sync_form(_clear), async_form(_clear)
    conversations, aconversations = sync_form(_conversations), async_form(_conversations)
    export, aexport = sync_form(_export), async_form(_export)
    forget, aforget = sync_form(_forget), async_form(_forget)


def _remove_member_and_facts(history: History) -> Flow[None]:
    name = history.caller.conversation
    yield from history.policy.remove_member(history.log)
    yield from history.log.remove_facts(lambda f: bool(f.turn_id) and f.conversation == name)


def _count(limit: object) -> int:
    if limit is None:
        return EVERYTHING
    if isinstance(limit, bool) or not isinstance(limit, Integral) or int(limit) < 1:
        raise RequestError("limit must be a whole number above 0, or None.")
    return min(int(limit), EVERYTHING)
