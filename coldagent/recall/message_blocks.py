"""The messages of an index, compressed, since their text would be most of its size."""

import pickle
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import zstandard

from coldagent.prompt.framing import StoredMessage

# Larger blocks compress better, but reading one message means reading its block.
_BLOCK_CHARACTERS = 8000
_CHARACTERS_PER_MESSAGE = 200
_BYTES_PER_BLOCK = 90


class MessageBlocks:
    """These blocks hold messages, which are numbered from 1 in the order they were added."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[bytes] = []
        self._starts = [1]
        """The id of each block's first message, and then of the next one to be added."""

    def add(self, messages: Iterable[StoredMessage]) -> None:
        compressor = zstandard.ZstdCompressor(level=1)
        block, characters = list[Any](), 0
        for message in messages:
            block.append(tuple(message))
            characters += _CHARACTERS_PER_MESSAGE + len(message.text)
            if characters >= _BLOCK_CHARACTERS:
                self._append(block, compressor)
                block, characters = [], 0
        if block:
            self._append(block, compressor)

    def get(self, ids: Iterable[int]) -> list[StoredMessage]:
        decompressor = zstandard.ZstdDecompressor()

        @cache
        def opened(at: int) -> Any:
            return pickle.loads(decompressor.decompress(self._blocks[at]))

        messages = []
        for id_ in ids:
            at = bisect_right(self._starts, id_) - 1
            messages.append(StoredMessage._make(opened(at)[id_ - self._starts[at]]))
        return messages

    def erase(self, ids: Sequence[int]) -> None:
        """Write the blocks that hold these messages again, without them."""
        erased = set(ids)
        for at in {bisect_right(self._starts, id_) - 1 for id_ in ids}:
            block = pickle.loads(zstandard.decompress(self._blocks[at]))
            kept = [None if id_ in erased else m for id_, m in enumerate(block, self._starts[at])]
            self._blocks[at] = _packed(kept, zstandard.ZstdCompressor(level=1))

    def _append(self, block: list[Any], compressor: zstandard.ZstdCompressor) -> None:
        self._blocks.append(_packed(block, compressor))
        self._starts.append(self._starts[-1] + len(block))
        self.size += _BYTES_PER_BLOCK + len(self._blocks[-1])


def _packed(block: list[Any], compressor: zstandard.ZstdCompressor) -> bytes:
    # The copy is made because the result keeps a buffer as large as the input.
    return bytes(memoryview(compressor.compress(pickle.dumps(block))))
