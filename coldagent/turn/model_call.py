"""Calls to the chat model, streamed or not."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.ai import add_usage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import merge_configs
from pydantic import ValidationError

from coldagent.errors import ConfigError, EmptyReplyError
from coldagent.events import Event
from coldagent.flow import Emitting, Step, as_async, either
from coldagent.messages.content import blocks_of, finish_reason
from coldagent.prompt.parts import Prompt
from coldagent.providers.dialect import Dialect, chat_models_in, with_tools
from coldagent.providers.outgoing import shaped
from coldagent.providers.refusals import refusal_of
from coldagent.providers.replies import Reply, StreamReader, StreamWatcher, must_finish, normalised
from coldagent.turn.schema import Schema
from coldagent.turn.stop import Stop, StoppedError

MAX_PAUSES = 10
Emit = Callable[[Event], Emitting[Event, None]]
_Reader = Callable[..., Emitting[Event, AIMessage]]


class Model:
    """A model wraps a LangChain chat model, with the agent's tools bound to it."""

    def __init__(self, runnable: Runnable[Any, AIMessage]) -> None:
        self.dialect = Dialect(runnable)
        self._plain = self._bound = runnable
        self._tools: list[dict[str, Any]] = []
        self._models = list(chat_models_in(runnable))
        self._supports_format = True

    def offer(self, tools: list[dict[str, Any]]) -> None:
        if tools is not self._tools:
            plain: Any = self._plain
            try:
                self._bound = with_tools(plain, tools) if tools else plain
            except (AttributeError, NotImplementedError):
                raise ConfigError(f"tools: {self.dialect.model_name} cannot call tools.") from None
            self._tools = tools

    def ask(
        self,
        prompt: Prompt,
        config: RunnableConfig,
        *,
        schema: Schema | None,
        caches: bool,
        emit: Emit | None,
        stop: Stop | None,
    ) -> Emitting[Event, Reply]:
        """Get the model's reply. If `emit` is given, the reply is streamed to it."""
        dialect, arguments = self.dialect, dict[str, Any]()
        messages = shaped(prompt.messages, dialect.profile, dialect.model_name)
        if caches:
            messages, arguments = dialect.cached(messages, prompt.stable)
        read = partial(_streamed, emit=emit, stop=stop) if emit or stop else None
        ask = partial(self._call_until_finished, messages, config, read)
        if not (schema and self._supports_format):
            return (yield from ask(arguments))
        native = dialect.format_arguments(schema.response_format, bool(self._tools))
        try:
            return (yield from ask(arguments | native))
        except Exception as error:
            mentions_format = any(word in str(error) for word in ("response_format", "json_schema"))
            if not native or not (mentions_format or refusal_of(error) == "invalid"):
                raise
            is_unsupported = mentions_format and "support" in str(error)
        reply = yield from ask(arguments)  # the prompt has the schema too, and it is checked
        if is_unsupported:
            self._supports_format = False
        return reply

    def _call_until_finished(
        self,
        messages: list[BaseMessage],
        config: RunnableConfig,
        read: _Reader | None,
        arguments: dict[str, Any],
    ) -> Emitting[Event, Reply]:
        """A provider that runs tools itself may pause, and goes on when it is sent its reply."""
        reply = yield from self._call(messages, config, read, arguments)
        for _ in range(MAX_PAUSES):
            begun = reply.message
            if finish_reason(begun) != "pause_turn":
                return reply
            reply = yield from self._call([*messages, begun], config, read, arguments)
            usage = add_usage(begun.usage_metadata, reply.message.usage_metadata)
            joined = {
                "content": blocks_of(begun) + blocks_of(reply.message),
                "usage_metadata": usage,
            }
            reply = reply._replace(message=reply.message.model_copy(update=joined))
        raise EmptyReplyError(
            f"The provider paused {MAX_PAUSES} times (pause_turn) with no answer."
        )

    def _call(
        self,
        messages: list[BaseMessage],
        config: RunnableConfig,
        read: _Reader | None,
        arguments: dict[str, Any],
    ) -> Emitting[Event, Reply]:
        model, watcher = self._bound, None
        if self._tools and not read and self._may_stream(config):
            watcher = StreamWatcher()
            config = merge_configs(config, {"callbacks": [watcher]})
        try:
            if read:
                message = yield from read(model, messages, config, arguments)
            else:
                forms = partial(model.invoke, **arguments), partial(model.ainvoke, **arguments)
                message = yield from either(*forms, messages, config)
        except (KeyError, TypeError, ValidationError) as error:
            is_known = self.dialect.profile.base_class
            if not is_known or "keyword argument" in str(error):  # the app's mistake
                raise
            raise EmptyReplyError(
                f"The model's client could not read the reply ({type(error).__name__}). This "
                "error's cause has the details."
            ) from error
        reader = watcher.reader if watcher else None
        if reader:
            message = reader.with_whole_calls(message)
        is_streamed = bool(read or reader)
        return normalised(message, messages, must_finish(self._models, message, is_streamed))

    def _may_stream(self, config: RunnableConfig) -> bool:
        """Whether LangChain may stream a call that was not asked to."""
        if config.get("callbacks") or self._bound.__dict__.get("config"):
            return True
        return any(model.__dict__.get("streaming") or model.callbacks for model in self._models)


def _streamed(
    model: Runnable[Any, AIMessage],
    messages: list[BaseMessage],
    config: RunnableConfig,
    arguments: dict[str, Any],
    emit: Emit | None,
    stop: Stop | None,
) -> Emitting[Event, AIMessage]:
    def start() -> Any:
        chunks: Any = model.stream(messages, config, **arguments)
        return stop.until_set(chunks) if stop else chunks

    if stop and stop.is_set:
        raise StoppedError
    source = yield from either(
        start, as_async(lambda: model.astream(messages, config, **arguments))
    )
    next_chunk = Step(next, stop.anext if stop else anext, (source, None))
    reader = StreamReader()
    try:
        while (chunk := (yield next_chunk)) is not None:
            for event in reader.feed(chunk):
                if emit:
                    yield from emit(event)
        if stop and stop.is_set:
            raise StoppedError
    except GeneratorExit:  # a generator that is closing cannot yield a step
        raise
    except BaseException:
        yield Step(lambda: source.close(), lambda: source.aclose(), ())
        raise
    for event in reader.flush():
        if emit:
            yield from emit(event)
    return reader.message()
