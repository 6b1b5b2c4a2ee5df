"""What a caller sends: the request, and who is asking."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, tzinfo
from enum import Enum
from numbers import Integral
from types import MappingProxyType
from typing import Any, ClassVar, Final, Self, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from langchain_core.messages import (
    BaseMessage,
    HumanMessage,
    SystemMessage,
)
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import ensure_config

from coldagent.config.keys import Keys, suggest
from coldagent.errors import MessageTooLargeError, RequestError
from coldagent.messages.content import blocks_of, is_text, sendable, text_of, well_formed
from coldagent.messages.importing import read_transcript

MAX_REQUEST_CHARACTERS = 16_000_000
MAX_ID_CHARACTERS = 256
MAX_NESTING = 32
MAX_METADATA_CHARACTERS = 16_000

RequestLike = str | Mapping[str, Any] | BaseMessage | PromptValue | Sequence[Any]


class Omitted(Enum):
    """This marker means that no user id was passed, as opposed to an id of None."""

    USER = "omitted"

    def __repr__(self) -> str:
        return "<omitted>"


OMITTED: Final = Omitted.USER
Id = str | int | UUID
UserId = Id | Omitted | None


@dataclass(frozen=True)
class Caller:
    """Who a turn is for. A tool receives it in any parameter annotated with this class."""

    user_id: str | None = None
    conversation: str | None = None

    @property
    def context(self) -> Mapping[str, Any]:
        """The request's `context`. It is no field, so that reprs and tracers leave it out."""
        return vars(self).get("_context", MappingProxyType({}))  # type: ignore[no-any-return]

    def with_context(self, context: Mapping[str, Any]) -> Self:
        copy = replace(self)
        vars(copy)["_context"] = context
        return copy


def caller_parameter(function: Any) -> str | None:
    """The name of its parameter that is annotated `Caller`, or else is named so and has no type."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return None
    for name, parameter in parameters.items():
        # The annotation may be text, under `from __future__ import annotations`.
        if re.search(r"\bCaller\b", str(parameter.annotation)):
            return name
    named = parameters.get("caller")
    return "caller" if named and named.annotation in (named.empty, Any, "Any") else None


class TurnOptions(TypedDict, total=False):
    """The keyword arguments that every form of `chat` takes."""

    metadata: Mapping[str, Any] | None
    """JSON that is stored with the turn, and never sent."""
    replace: str | None
    """A turn's id. This turn takes the place of that one and all later ones, if it succeeds."""
    context: Mapping[str, Any] | None
    """Values for `caller.context`, never stored, and sent only where a template names them."""
    timezone: str | tzinfo | None
    """The user's zone, such as "Europe/Lisbon", for the turn's date and today's. Default UTC."""
    private: bool
    """The turn is never recalled or searched from another conversation, nor learned from."""


def id_text(value: object, what: str) -> str:
    """The one spelling of an id, so that 42 from a database and "42" from a URL agree."""
    if isinstance(value, Integral) and not isinstance(value, int):  # such as numpy's integers
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Id):
        kind = "None" if value is None else type(value).__name__
        raise RequestError(f"The {what} must be a non-blank str, an int or a UUID, not {kind}.")
    if isinstance(value, str):
        text = str.__str__(value)  # gives a str-based enum's value rather than its name
    elif isinstance(value, int) and abs(value) >= 10**MAX_ID_CHARACTERS:
        text = ""  # rejected below; str() itself raises on a very large int
    else:
        text = str(value)
    if len(text) > MAX_ID_CHARACTERS or not text.strip():
        raise RequestError(
            f"The {what} must be non-blank and at most {MAX_ID_CHARACTERS} characters long."
        )
    return text


@dataclass(frozen=True)
class Request:
    """A request is a caller's input, checked and brought into one form."""

    messages: list[BaseMessage] = field(repr=False)
    """Ends with the user's message, and holds no system message."""
    instructions: str = field(default="", repr=False)
    """The system messages that came with them, which are added to the agent's persona."""
    persona: str | None = field(default=None, repr=False)
    """A system message that replaces the agent's own."""
    schema: Any = None
    metadata: dict[str, Any] | None = field(default=None, repr=False)
    replace: str | None = None
    context: Mapping[str, Any] | None = field(default=None, repr=False)
    answers: Mapping[str, bool | str] | None = field(default=None, repr=False)
    """The user's answers to calls that wait for approval. Such a request has no messages."""
    is_private: bool = False
    others_work: Sequence[BaseMessage] = field(default=(), repr=False)
    """In a graph: what other nodes have added after the user's message."""
    timezone: tzinfo = UTC

    @property
    def today(self) -> date:
        return datetime.now(self.timezone).date()


class _RequestKeys(Keys):
    """These are the keys of a request that is given as a dict."""

    synonyms: ClassVar[Mapping[str, str]] = {"schema": "reply_schema"}

    user_message: Any = None
    resume: Any = None
    metadata: Any = None
    replace: Any = None
    timezone: Any = None
    private: Any = None
    system_message: Any = None
    reply_schema: Any = None  # pydantic keeps the name `schema` for itself

    @classmethod
    def hint(cls, unknown_key: object) -> str:
        return suggest(
            unknown_key,
            [
                *("user_message", "system_message", "schema", "metadata"),
                *("replace", "resume", "timezone", "private"),
            ],
        )


class _UserMessageKeys(Keys):
    """These are the keys of a `user_message` that is given as a dict."""

    message: Any


def parse_request(given: RequestLike, options: Mapping[str, Any] = {}) -> Request:
    if unknown := min(options.keys() - TurnOptions.__annotations__.keys(), default=None):
        raise RequestError(
            f"An agent takes no '{unknown}' argument, only metadata, replace, context, "
            "private and timezone. Set model keys on its ChatModel, and pass the user as "
            "user_id or session_id."
        )
    if not isinstance(given, Mapping):
        request = _from_messages(given)
        return _with_options(request, options) if options else request
    keys = _RequestKeys.parse(given, path="request", error=RequestError)
    options = {
        "metadata": keys.metadata,
        "replace": keys.replace,
        "timezone": keys.timezone,
        "private": keys.private,
        **options,
    }
    if "resume" in keys.model_fields_set:
        if len(keys.model_fields_set) > 1 or options["metadata"] or options["replace"]:
            raise RequestError("resume takes only the answers, and a context.")
        return _with_options(Request([], answers=_answers(keys.resume)), options)
    if "user_message" not in keys.model_fields_set:
        raise RequestError("request.user_message: Field required.")
    question = keys.user_message
    if isinstance(question, Mapping):
        inner = _UserMessageKeys.parse(question, path="request.user_message", error=RequestError)
        question = inner.message
    persona = None if keys.system_message is None else persona_text(keys.system_message)
    request = replace(_from_messages(question), persona=persona, schema=keys.reply_schema)
    return _with_options(request, options)


def _with_options(request: Request, options: Mapping[str, Any]) -> Request:
    metadata, turn_id, context = map(options.get, ("metadata", "replace", "context"))
    if not isinstance(context, Mapping | None):
        raise RequestError(f"context must be a dict, not {type(context).__name__}.")
    return replace(
        request,
        metadata=None if metadata is None else checked_metadata(metadata),
        replace=None if turn_id is None else id_text(turn_id, "turn id"),
        context=context,
        timezone=_zone(options.get("timezone")),
        is_private=bool(options.get("private")),
    )


def _zone(given: Any) -> tzinfo:
    if isinstance(given, tzinfo | None):
        return given or UTC
    try:
        return ZoneInfo(given)
    except (OSError, TypeError, ValueError, ZoneInfoNotFoundError):
        raise RequestError('timezone must be a tzinfo or a name like "Europe/Lisbon".') from None


def _answers(given: object) -> dict[str, bool | str]:
    is_valid = isinstance(given, Mapping) and all(
        isinstance(answer, bool | str) for answer in given.values()
    )
    if not is_valid or not given:
        raise RequestError("resume needs a dict from a call's id to True, False or a reason.")
    return json_object(given, "The answers", MAX_METADATA_CHARACTERS)


def checked_metadata(given: object) -> dict[str, Any]:
    return json_object(given, "Metadata", MAX_METADATA_CHARACTERS)


def json_object(given: object, what: str, limit: int) -> dict[str, Any]:
    """A copy, as it will be read back from a store."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise RequestError(f"{what} must be a dict with text keys.")
    check_size(dict(given))
    try:
        text = json.dumps(dict(given), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RequestError(
            f"{what} must be JSON values: text, numbers, booleans, lists or dicts."
        ) from None
    if len(text) > limit:
        raise RequestError(f"{what} may have at most {limit:,} characters of JSON.")
    return json.loads(text)  # type: ignore[no-any-return]


def persona_text(text: object) -> str:
    if not isinstance(text, str):
        raise RequestError(f"A system message must be text, not {type(text).__name__}.")
    check_size(text)
    return well_formed(text)


def as_messages(given: object) -> list[BaseMessage]:
    if isinstance(given, PromptValue):
        given = given.to_messages()
    if not isinstance(given, BaseMessage | list | tuple):
        raise RequestError(
            "Expected a list of LangChain messages or, as a request, text or a dict; "
            f"not {type(given).__name__}."
        )
    return read_transcript([given] if isinstance(given, BaseMessage) else given)


def _from_messages(given: object) -> Request:
    messages = [HumanMessage(given)] if isinstance(given, str) else as_messages(given)
    check_size([message.content for message in messages])
    system = [text_of(message) for message in messages if isinstance(message, SystemMessage)]
    messages = [sendable(each) for each in messages if not isinstance(each, SystemMessage)]
    others_work: list[BaseMessage] = []
    if (
        messages
        and messages[-1].type != "human"
        and "langgraph_node" in ensure_config()["metadata"]
    ):
        while messages and messages[-1].type != "human":
            others_work.insert(0, messages.pop())
    if not messages or not isinstance(last := messages[-1], HumanMessage):
        raise RequestError("A request must end with a user message.")
    if not text_of(last).strip() and all(map(is_text, blocks_of(last))):
        raise RequestError("The message is blank. Send some text, an image or a file.")
    return Request(messages, well_formed("\n\n".join(system)), others_work=others_work)


def check_size(content: object) -> None:
    if (size := _characters(content, MAX_NESTING)) > MAX_REQUEST_CHARACTERS:
        raise MessageTooLargeError(
            f"The message has {size:,} characters, over the limit of "
            f"{MAX_REQUEST_CHARACTERS:,}. Send less of it."
        )


def _characters(value: object, levels: int) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if not levels:
        raise RequestError(f"The content is nested more than {MAX_NESTING} levels deep.")
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return sum(_characters(part, levels - 1) for part in parts)
