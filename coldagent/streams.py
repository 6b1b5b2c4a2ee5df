"""A reply as it is written. Its answer is stored only if the stream is read to its end."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import closing
from typing import Self

from coldagent import display
from coldagent.errors import RequestError
from coldagent.events import Output, TextEvent
from coldagent.response import ChatResponse


class _Ending:
    _response: ChatResponse | None = None

    @property
    def response(self) -> ChatResponse:
        if self._response is None:
            raise RequestError("The response exists only once the stream has been read to its end.")
        return self._response

    def _text_of(self, piece: Output) -> str:
        if isinstance(piece, ChatResponse):
            self._response = piece
        return piece.text if isinstance(piece, TextEvent) else ""


class ChatStream(_Ending, Iterator[str]):
    def __init__(self, pieces: Generator[Output]) -> None:
        self._pieces = pieces
        self._read: list[str] = []

    def __next__(self) -> str:
        while not (text := self._text_of(next(self._pieces))):
            pass
        self._read.append(text)
        return text

    def close(self) -> None:
        """Abandon the turn, and free its connection."""
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ipython_display_(self) -> None:
        with closing(self):
            display.show_live("".join(self._read), self, lambda: self._response)


class AsyncChatStream(_Ending, AsyncIterator[str]):
    def __init__(self, pieces: AsyncGenerator[Output]) -> None:
        self._pieces = pieces

    async def __anext__(self) -> str:
        while not (text := self._text_of(await anext(self._pieces))):
            pass
        return text

    async def aclose(self) -> None:
        """Abandon the turn, and free its connection."""
        await self._pieces.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
