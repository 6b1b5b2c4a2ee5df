"""Reads any chat model's reply, streamed or not, into one form, and checks that it is whole."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError, IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.messages.ai import add_ai_message_chunks

from coldagent.errors import EmptyReplyError, WithheldReplyError
from coldagent.events import Event, ReasoningEvent, TextEvent
from coldagent.messages.call_ids import CALL_BLOCKS, copy_keyed
from coldagent.messages.content import (
    FINISH_KEYS,
    calls_of,
    finish_reason,
    ran_out_of_tokens,
    reasoning_of,
    sendable,
    text_of,
    with_text,
    withheld_reason,
)
from coldagent.messages.thinking import ThinkSplitter, answer_in
from coldagent.providers.calls import CallAssembler, new_call_id, parse_arguments
from coldagent.providers.profiles import GENERIC, ProviderProfile, profile_named, profile_of

_MORE_THAN_TEXT = "additional_kwargs", "tool_call_chunks", "usage_metadata", "chunk_position"
_REPEATED = {"model_provider"}
_FAILURES = {"error", "failed", "aborted", "abort", "insufficient_system_resource"}


class Reply(NamedTuple):
    """A reply is a model's message that has been checked and can be sent back to it."""

    message: AIMessage
    broken: frozenset[str] = frozenset()
    """The ids of calls whose arguments were no JSON object. The message has them as `{}`."""


class StreamReader:
    """The reader turns chunks into events as they come, and into one message at the end."""

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._texts: list[str] = []
        """The texts of the latest text-only chunks, which are not yet in `_chunks`."""
        self._block: object = None
        """The index of the content block that those belong to, if any."""
        self._calls = CallAssembler()
        self._splitter = ThinkSplitter()

    def feed(self, chunk: AIMessage) -> Iterable[Event]:
        fields = chunk.__dict__
        text, block = _lone_text(chunk.content)
        if block != self._block:
            self._keep_texts()
            self._block = block
        if (
            self._splitter.is_answering
            and type(text) is str
            and not any(map(fields.get, _MORE_THAN_TEXT))
            and fields["response_metadata"].keys() <= _REPEATED
        ):  # most chunks, and joining them is far cheaper than LangChain's merge
            self._texts.append(text)
            return (TextEvent(text),) if text else ()
        self._keep_texts()
        self._chunks.append(chunk)
        for part in fields.get("tool_call_chunks", ()):
            self._calls.add(part["index"], part["id"], part["name"], part["args"])
        thought, text = self._splitter.feed(text_of(chunk))
        return _events(reasoning_of(chunk) + thought, text)

    def flush(self) -> Iterable[Event]:
        return _events(*self._splitter.finish())

    def message(self) -> AIMessage:
        self._keep_texts()
        chunks = self._chunks
        if not isinstance(chunks[0], AIMessageChunk):  # a model that cannot stream gives one
            return chunks[0]  # type: ignore[no-any-return]
        merged = add_ai_message_chunks(*chunks)
        for key in (*FINISH_KEYS, "model_name"):  # said twice, LangChain would join the two
            if key in merged.response_metadata:
                said = [chunk.response_metadata.get(key) for chunk in chunks]
                merged.response_metadata[key] = next(filter(None, reversed(said)), None)
        return self.with_whole_calls(message_chunk_to_message(merged))

    def _keep_texts(self) -> None:
        if self._texts:
            text = "".join(self._texts)
            blocks: list[Any] = [{"type": "text", "text": text, "index": self._block}]
            self._chunks.append(AIMessageChunk(content=text if self._block is None else blocks))
            self._texts = []

    def with_whole_calls(self, message: Any) -> AIMessage:
        """The message with the calls as they were really sent, for `normalised` to read."""
        if calls := self._calls.calls:
            as_sent = [{"id": c.id, "name": c.name, "args": c.arguments} for c in calls]
            message = message.model_copy(update={"tool_calls": [], "invalid_tool_calls": as_sent})
        return message  # type: ignore[no-any-return]


class StreamWatcher(BaseCallbackHandler):
    """This callback collects the chunks of a call that LangChain streams and merges on its own."""

    run_inline = True

    def __init__(self) -> None:
        self.reader: StreamReader | None = None

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self.reader = None  # a retry or a fallback

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        if hasattr(chunk, "message"):
            self.reader = self.reader or StreamReader()
            self.reader.feed(chunk.message)


def must_finish(models: Sequence[BaseChatModel], message: AIMessage, is_streamed: bool) -> bool:
    """Whether a reply without a finish reason broke off. Some compatible servers send none."""
    return all(
        profile_of(model).must_finish(message, is_streamed)
        and model.require_finish_signal is not False
        for model in models
    )


def normalised(message: AIMessage, prompt: Sequence[BaseMessage], must_finish: bool) -> Reply:
    """Raises unless the reply is whole and was not withheld."""
    reason = finish_reason(message)
    is_filtered = (reason or "").lower() in _profile_behind(message).filter_endings
    cause = reason if is_filtered else withheld_reason(message)
    if cause:
        raise WithheldReplyError(
            f"The model refused to answer, or the provider's filter stopped it ({cause})."
        )
    if (reason or "").lower() in _FAILURES or (must_finish and not reason):
        raise IncompleteStreamError(
            f"The reply broke off (finish reason: {reason}). If this server never sends a finish "
            "reason, set require_finish_signal to false in the model's options."
        )
    if ended_in_failure(message):
        raise EmptyReplyError(f"The model failed to answer (finish reason: {reason}).")
    if (text := answer_in(text_of(message))) != text_of(message):
        message = with_text(message, text)
    if reason == "model_context_window_exceeded" and (calls_of(message) or not text.strip()):
        raise ContextOverflowError("The prompt left the model no room for its answer.")
    if calls_of(message) and ran_out_of_tokens(message):  # the last call may be cut short
        raise empty_reply(message)
    reply = _with_usable_calls(message, prompt) if calls_of(message) else Reply(message)
    return Reply(sendable(reply.message), reply.broken)


def ended_in_failure(reply: AIMessage) -> bool:
    reason, good = finish_reason(reply), _profile_behind(reply).good_endings
    return bool(reason and good and reason.lower() not in good)


def _profile_behind(reply: AIMessage) -> ProviderProfile:
    """A reply names its provider, which may be that of a fallback."""
    return profile_named(reply.response_metadata.get("model_provider") or "") or GENERIC


def empty_reply(reply: AIMessage) -> EmptyReplyError:
    advice = (
        " If it spent its output on reasoning, raise the model's max_tokens (maxTokens) or lower "
        "its reasoning_effort (reasoningEffort)."
    )
    cause = f"The model gave no answer (finish reason: {finish_reason(reply)})."
    return EmptyReplyError(cause + advice if ran_out_of_tokens(reply) else cause)


def _with_usable_calls(message: AIMessage, prompt: Sequence[BaseMessage]) -> Reply:
    """Give each call a unique id and a dict of arguments, as providers require in a prompt."""
    used = {call["id"] for earlier in prompt for call in calls_of(earlier)}
    calls = []
    broken = set()
    extras = dict(message.additional_kwargs)
    extras.pop("tool_calls", None)
    for call in calls_of(message):
        if not (id_ := call["id"]) or id_ in used:
            id_ = new_call_id()
            copy_keyed(extras, call["id"], id_)
        if (arguments := parse_arguments(call["args"])) is None:
            broken.add(id_)
        used.add(id_)
        name = call["name"] or "unnamed"
        calls.append({"name": name, "args": arguments or {}, "id": id_, "type": "tool_call"})
    update = {"tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras}
    if isinstance(message.content, list) and (broken or _ids(calls) != _ids(calls_of(message))):
        # The clients make these blocks anew from `tool_calls`.
        update["content"] = [
            b for b in message.content if isinstance(b, str) or b.get("type") not in CALL_BLOCKS
        ]
    return Reply(message.model_copy(update=update), frozenset(broken))


def _ids(calls: list[Any]) -> list[str]:
    return [call["id"] for call in calls]


def _lone_text(content: Any) -> tuple[Any, object]:
    """A single text block's text and index. Other content stays as it is."""
    only = content[0] if type(content) is list and len(content) == 1 else None
    if type(only) is dict and only.keys() == {"type", "text", "index"} and only["type"] == "text":
        return only["text"], only["index"]
    return content, None


def _events(reasoning: str, text: str) -> list[Event]:
    events: list[Event] = [ReasoningEvent(reasoning)] if reasoning else []
    return [*events, TextEvent(text)] if text else events
