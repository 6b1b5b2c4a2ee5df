"""Every key that a model, an agent, its memory and its tools accept."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from math import inf
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypedDict, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    StrictBool,
    StringConstraints,
    WrapValidator,
    model_validator,
)

from coldagent.config.keys import Keys, fold, one_of, suggest

T = TypeVar("T")

MESSAGE_WINDOW, TOKEN_WINDOW = "messageWindowChatMemory", "tokenWindowChatMemory"
DEFAULT_MAX_MESSAGES = 20
DEFAULT_MAX_TOKENS = 4000
TEN_YEARS = 10 * 365 * 86400
PLACEHOLDER = re.compile(r"date|user_id|context(?:\.[\w-]+)+")
"""The names that a `system_template` can hold."""
_RAG_KEYS = {"contentretriever", "ingestion", "retrievalaugmentor"}
_NEVER_NONE = {"persistent_store", "encryption_key", "redact", "ttl"}


def _as_list(value: object) -> object:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _as_section(value: object) -> object:
    if isinstance(value, str):  # from the environment or `${VAR}`
        value = {"true": True, "false": False}.get(value.lower(), value)
    if not isinstance(value, bool | Mapping | Keys | None):
        raise ValueError("expected true, false or a dict of keys")
    if isinstance(value, bool):
        return {} if value else None
    return value


def _as_seconds(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool):
            return value.total_seconds() if isinstance(value, timedelta) else float(value)
    raise ValueError("expected a number of seconds")


def _unlimited_if(word: str) -> WrapValidator:
    """A validator that takes this word for infinity."""
    return WrapValidator(lambda value, check: inf if fold(value) == word else check(value))


def _checked_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]", url):
        raise ValueError("expected a URL that starts with http:// or https://")
    return url


def _only_off(is_on: bool) -> bool:
    if is_on:
        raise ValueError(
            "coldagent keeps message text out of logs. Set this to false, and give the agent "
            "callbacks to see each request and reply"
        )
    return is_on


OneOrMany = Annotated[list[T], BeforeValidator(_as_list)]
Switch = Annotated[T | None, BeforeValidator(_as_section)]
"""A section that `true` turns on with its defaults."""
Name = Annotated[str, StringConstraints(pattern=r"\S", max_length=256)]
HttpUrl = Annotated[str, AfterValidator(_checked_url)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_as_seconds)]


class ModelKeys(Keys):
    """These keys choose a chat model and set its parameters."""

    provider: Name = "openai"
    model_name: Name | None = None
    api_key: SecretStr | None = None
    base_url: HttpUrl | None = Field(default=None, repr=False)
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    timeout: Seconds | None = None
    max_retries: int | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=1)
    stop: OneOrMany[str] = Field(default=[])
    seed: int | None = None
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    response_format: Any = None
    reasoning_effort: (
        Annotated[str, one_of("none", "minimal", "low", "medium", "high", "xhigh", "max")] | None
    ) = None
    version: Name | None = None
    options: dict[str, Any] = Field(default={}, repr=False)
    fallbacks: OneOrMany[Any] = Field(default=[], repr=False)
    log_requests: Annotated[bool, AfterValidator(_only_off)] = False
    log_responses: Annotated[bool, AfterValidator(_only_off)] = False


class RecallKeys(Keys):
    """These keys say how turns that have left the window are found again."""

    scope: Annotated[str, one_of("conversation", "user")] = "conversation"
    semantic: bool = False
    tool: bool = False
    embeddings: Any = None
    share: float = Field(default=0.75, gt=0, le=0.9)


class SummaryKeys(Keys):
    """These keys say how turns that leave the window are summarized."""

    chat_model: Any = Field(default=None, repr=False)
    max_tokens: int | None = Field(default=None, ge=16)


class MemoryKeys(Keys):
    """These keys say what an agent remembers, and where it is stored."""

    synonyms: ClassVar[Mapping[str, str]] = {"persistence_store": "persistent_store"}

    type: Annotated[str, one_of(MESSAGE_WINDOW, TOKEN_WINDOW)] | None = None
    max_messages: int | None = Field(default=None, ge=2, le=1_000_000)
    max_tokens: int | None = Field(default=None, ge=16, le=100_000_000)
    per_user: bool | None = None
    persistent_store: Any = Field(default="memory://", repr=False)
    ttl: Annotated[Seconds, Field(le=TEN_YEARS), _unlimited_if("never")] | None = None
    token_counter: Any = None
    encryption_key: OneOrMany[SecretStr] = Field(default=[])
    redact: Any = False
    evict_to: int | None = Field(default=None, ge=2)
    keep_messages: Annotated[int, Field(ge=2, le=1_000_000), _unlimited_if("all")] | None = None
    summarize: Switch[SummaryKeys] = None
    recall: Switch[RecallKeys] = None
    learn: bool = False

    @property
    def has_tools(self) -> bool:
        return self.learn or bool(self.recall and self.recall.tool)

    @property
    def by_tokens(self) -> bool:
        return self.type == TOKEN_WINDOW or self.max_tokens is not None

    @property
    def limit(self) -> int:
        if self.by_tokens:
            return self.max_tokens or DEFAULT_MAX_TOKENS
        return self.max_messages or DEFAULT_MAX_MESSAGES

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.by_tokens and (self.max_messages or self.type == MESSAGE_WINDOW):
            raise ValueError(
                f"a window has one limit: max_messages for {MESSAGE_WINDOW}, "
                f"or max_tokens for {TOKEN_WINDOW}"
            )
        if self.evict_to and self.evict_to >= self.limit:
            raise ValueError(f"evict_to must be below the window's limit of {self.limit}")
        if self.keep_messages and not self.by_tokens and self.keep_messages < self.limit:
            raise ValueError(f"keep_messages must be at least max_messages ({self.limit})")
        if self.per_user is False and self.recall and self.recall.scope == "user":
            raise ValueError("recall.scope 'user' would mix the conversations that users share")
        for key in self.model_fields_set & _NEVER_NONE:
            # An unset variable passed here must not quietly turn a protection off.
            if (value := getattr(self, key)) is None or (key == "encryption_key" and not value):
                raise ValueError(f"{key} is empty. Give it a value, or leave it out")
        if self.summarize and not self.evict_to:
            # Evict half of the window at once, so that a summary is not written on every turn.
            self.evict_to = max(2, self.limit // 2)
        return self


class AgentKeys(Keys):
    """These keys describe an agent."""

    chat_model: Any = Field(default=None, repr=False)
    chat_memory: Switch[MemoryKeys] = None
    system_message: str | None = Field(default=None, repr=False)
    system_template: str | None = Field(default=None, repr=False)
    name: Name | None = None
    description: str | None = None
    tools: OneOrMany[Any] = Field(default=[], repr=False)
    approve_tool: Any = None
    needs_approval: OneOrMany[Any] = Field(default=[])
    max_tool_rounds: int = Field(default=10, ge=1)
    input_guardrails: OneOrMany[Any] = Field(default=[])
    output_guardrails: OneOrMany[Any] = Field(default=[])
    retriever: Any = Field(default=None, repr=False)
    streaming_handler: Any = None
    schema_: Any = None  # pydantic keeps the name `schema` for itself
    callbacks: OneOrMany[Any] = Field(default=[], repr=False)

    @model_validator(mode="after")
    def _one_persona(self) -> Self:
        if self.system_message is not None and self.system_template is not None:
            raise ValueError("system_template: it takes the place of system_message. Keep one")
        return self

    @classmethod
    def hint(cls, unknown_key: object) -> str:
        if fold(unknown_key) in _RAG_KEYS:
            return "Index the documents with LangChain, and pass its retriever as retriever."
        for key, section in ("chat_memory", MemoryKeys), ("chat_model", ModelKeys):
            if fold(unknown_key) in map(fold, section.model_fields):
                return f"It belongs inside {key}."
        return suggest(unknown_key, ["extends", *(key.rstrip("_") for key in cls.model_fields)])


class MethodKeys(Keys):
    """These keys name one method to expose as a tool."""

    method: Name
    description: str | None = None


class ToolKeys(Keys):
    """These keys describe a dict in `tools`: a component, MCP servers or a delegate."""

    synonyms: ClassVar[Mapping[str, str]] = {"class": "cfc"}

    cfc: Any = None
    methods: (
        list[
            Annotated[
                MethodKeys, BeforeValidator(lambda m: {"method": m} if isinstance(m, str) else m)
            ]
        ]
        | None
    ) = None
    mcp_client: OneOrMany[Any] = Field(default=[], repr=False)
    agent: Any = None
    handoff: bool = False
    name: Name | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.cfc is not None, bool(self.mcp_client), self.agent is not None].count(True) != 1:
            raise ValueError("give either class or mcp_client, with methods if you like, or agent")
        if self.agent is None and self.model_fields_set & {"handoff", "name", "description"}:
            raise ValueError("handoff, name and description go with agent")
        if self.agent is not None and self.methods:
            raise ValueError("an agent takes no methods")
        if "methods" in self.model_fields_set and not self.methods:
            raise ValueError("methods is empty. List some, or leave it out to expose them all")
        return self


class TransportKeys(Keys):
    """These keys say how to start or reach one MCP server."""

    type: Annotated[Literal["stdio", "http", "sse"], one_of("stdio", "http", "sse")] | None = None
    command: str | None = None
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, StrictBool | str | None] = Field(default={}, repr=False)
    cwd: str | None = None
    url: HttpUrl | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)

    model_config = Keys.model_config | {"coerce_numbers_to_str": True}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kind = self.type or ("http" if self.url else "stdio")
        takes = ("url", "headers") if kind != "stdio" else ("command", "args", "env", "cwd")
        if not getattr(self, takes[0]) or self.model_fields_set - {"type", *takes}:
            raise ValueError(f"a {kind} transport needs {takes[0]}, and takes {', '.join(takes)}")
        return self


class MCPKeys(Keys):
    """These keys describe MCP servers, directly or through a config file."""

    transport: TransportKeys | None = None
    config_file: Path | None = None
    inputs: dict[str, str] = Field(default={}, repr=False)
    initialization_timeout: Seconds = 10
    request_timeout: Seconds = 30

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.transport is None) == (self.config_file is None):
            raise ValueError("give either transport or config_file")
        return self


class AgentArguments(TypedDict, total=False):
    """These are the keyword arguments that `Agent` accepts."""

    extends: str | Path | Sequence[str | Path]
    chat_model: object
    chat_memory: Mapping[str, Any] | bool | None
    system_message: str | None
    system_template: str | None
    name: str | None
    description: str | None
    tools: Sequence[object]
    approve_tool: Callable[..., object] | str | None
    needs_approval: Sequence[object] | Callable[..., object] | str
    max_tool_rounds: int
    input_guardrails: Sequence[object]
    output_guardrails: Sequence[object]
    retriever: object
    streaming_handler: object
    schema: object
    callbacks: Sequence[object]
