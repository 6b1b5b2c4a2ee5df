"""What a caller sends: the request, and who is asking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Final
from uuid import UUID

from langchain_core.messages import (
    BaseMessage,
    HumanMessage,
    SystemMessage,
)
from langchain_core.prompt_values import PromptValue

from coldagent.config.keys import Keys, suggest
from coldagent.errors import MessageTooLargeError, RequestError
from coldagent.messages import blocks_of, is_text, sendable, text_of, well_formed
from coldagent.transcripts import read_transcript

MAX_REQUEST_CHARACTERS = 16_000_000
MAX_ID_CHARACTERS = 256
MAX_NESTING = 32

RequestLike = str | Mapping[str, Any] | BaseMessage | PromptValue | Sequence[Any]


class Omitted(Enum):
    """No user id was passed, which differs from a look-up that returned None."""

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


def id_text(value: object, what: str) -> str:
    """The one spelling of an id, so that 42 from a database and "42" from a URL agree."""
    if isinstance(value, bool) or not isinstance(value, Id):
        kind = "None" if value is None else type(value).__name__
        raise RequestError(f"The {what} must be a non-blank str, an int or a UUID, not {kind}.")
    too_long = isinstance(value, int) and abs(value) >= 10**MAX_ID_CHARACTERS
    # str.__str__ gives a str-based enum's value rather than its name.
    text = "" if too_long else str.__str__(value) if isinstance(value, str) else str(value)
    if len(text) > MAX_ID_CHARACTERS or not text.strip():
        raise RequestError(
            f"The {what} must be non-blank and at most {MAX_ID_CHARACTERS} characters long."
        )
    return text


@dataclass(frozen=True)
class Request:
    messages: list[BaseMessage] = field(repr=False)
    """Ends with the user's message, and holds no system message."""
    instructions: str = field(default="", repr=False)
    """The system messages that came with them, which are added to the agent's persona."""
    persona: str | None = field(default=None, repr=False)
    """Replaces the agent's."""
    schema: Any = None


class _RequestKeys(Keys):
    synonyms: ClassVar[Mapping[str, str]] = {"schema": "reply_schema"}

    user_message: Any
    system_message: Any = None
    reply_schema: Any = None  # pydantic keeps the name `schema` for itself

    @classmethod
    def hint(cls, unknown_key: object) -> str:
        return suggest(unknown_key, ["user_message", "system_message", "schema"])


class _UserMessageKeys(Keys):
    message: Any


def parse_request(given: RequestLike) -> Request:
    if not isinstance(given, Mapping):
        return _from_messages(given)
    keys = _RequestKeys.parse(given, path="request", error=RequestError)
    if isinstance(said := keys.user_message, Mapping):
        said = _UserMessageKeys.parse(said, path="request.user_message", error=RequestError).message
    request = _from_messages(said)
    persona = None if keys.system_message is None else persona_text(keys.system_message)
    return Request(request.messages, request.instructions, persona, keys.reply_schema)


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
    if not messages or not isinstance(last := messages[-1], HumanMessage):
        raise RequestError("A request must end with a user message.")
    if not text_of(last).strip() and all(map(is_text, blocks_of(last))):
        raise RequestError("The message is blank. Send some text, an image or a file.")
    return Request(messages, well_formed("\n\n".join(system)))


def check_size(content: object) -> None:
    if (size := _characters(content, MAX_NESTING)) > MAX_REQUEST_CHARACTERS:
        raise MessageTooLargeError(
            f"The message has {size:,} characters, over the limit of "
            f"{MAX_REQUEST_CHARACTERS:,}. Send less of it."
        )


def _characters(value: object, levels: int) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if not levels:
        raise RequestError(f"The content is nested more than {MAX_NESTING} levels deep.")
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return sum(_characters(part, levels - 1) for part in parts)
