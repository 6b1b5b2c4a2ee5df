"""LangChain's fallbacks, limited to a model that is unavailable."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any, cast

from langchain_core.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelError,
    ModelRateLimitError,
    ModelTimeoutError,
)
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableBinding

from coldagent.providers.refusals import refusal_of, status_of

_UNAVAILABLE = ModelAPIError, ModelConnectionError, ModelRateLimitError, ModelTimeoutError


def with_fallbacks(models: Sequence[Runnable[Any, AIMessage]]) -> Runnable[Any, AIMessage]:
    first, *others = (_WithModelErrors(bound=model) for model in models)
    return first.with_fallbacks(others, exceptions_to_handle=_UNAVAILABLE)


@contextmanager
def _model_errors() -> Iterator[None]:
    try:
        yield
    except _UNAVAILABLE:
        raise
    except Exception as error:
        status = status_of(error)
        kind: type[ModelError]
        # Clients use httpx or httpx2, and each has its own TransportError.
        is_transport = any(base.__name__ == "TransportError" for base in type(error).__mro__)
        if is_transport or isinstance(error, ConnectionError | TimeoutError):
            kind = ModelConnectionError
        elif status == 429:
            kind = ModelRateLimitError
        elif (status == 408 or status >= 500) and refusal_of(error) != "too long":
            kind = ModelAPIError
        else:
            raise
        raise kind(f"The model is unavailable ({status or type(error).__name__}).") from error


class _WithModelErrors(RunnableBinding[Any, AIMessage]):
    """This wrapper raises LangChain's errors for an outage, which some clients do not."""

    def invoke(self, *args: Any, **kwargs: Any) -> AIMessage:
        with _model_errors():
            return super().invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> AIMessage:
        with _model_errors():
            return await super().ainvoke(*args, **kwargs)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[AIMessage]:
        with _model_errors():
            yield from super().stream(*args, **kwargs)

    async def astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[AIMessage]:
        chunks = cast("AsyncGenerator[AIMessage]", super().astream(*args, **kwargs))
        with _model_errors():
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
