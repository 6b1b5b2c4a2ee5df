"""One conversation in Memcached.

Its item holds its generation, its note and its newest records, a line each, with the position of
the oldest record in its flags. Older records are in the item's pages.
"""

from bisect import bisect_right
from collections.abc import Callable, Container
from functools import partial
from itertools import accumulate

from coldagent.stores.codec import unreadable
from coldagent.stores.contract import Write, opens_turn, span
from coldagent.stores.memcached.items import Blob, Item, Items

_PAGE_BYTES = 64_000
_PAGES_AT_ONCE = 256


class MissingPageError(Exception):
    """A page was evicted, or another writer has replaced it."""

    def __init__(self, end: int) -> None:
        self.end = end


class Chat:
    """A chat is one conversation as read from its item, with pages loaded on demand."""

    def __init__(
        self, items: Items, item: Item, generation: str, loaded: dict[Blob, list[bytes]]
    ) -> None:
        self._items, self._item, self._loaded = items, item, loaded
        self._generation = generation.encode()
        lines = item.value.split(b"\n")
        if item.value and len(lines) < 3:
            raise unreadable()
        if lines[0] != self._generation:
            item, lines = Item(item.name), [b""] * 3
        self.first, self.note, self._pages = item.flags, lines[1], item.pages
        self._newest = lines[2:] if lines[2] else []
        self._starts = list(accumulate((page.lines for page in self._pages), initial=self.first))
        self.end = self._starts[-1] + len(self._newest)

    @property
    def exists(self) -> bool:
        return bool(self.note) or self.end > self.first

    def span(self, limit: int, since: int, before: int) -> tuple[int, int, bytes, list[bytes]]:
        return span(self.first, self.end, limit, since, before, partial(self._at, before))

    def write(self, write: Write, expires: int) -> bool:
        cut = self.end if write.at is None else write.at

        def record_at(at: int) -> bytes:
            return write.records[at - cut] if at >= cut else write.edits.get(at) or self._at(0, at)

        end = cut + len(write.records)
        note = self.note if write.note is None else write.note
        first = write.first_kept(self.first, end, record_at)
        edited = {bisect_right(self._starts, at) - 1 for at in write.edits}
        return self._store(
            note, range(first, end), record_at, cut=cut, edited=edited, expires=expires
        )

    def drop_before(self, position: int, expires: int) -> bool:
        """Keep the whole turns from there on, so that the log has no gap."""
        record_at, first = partial(self._at, 0), position
        while first < self.end:
            try:
                if opens_turn(record_at(first)):
                    break
                first += 1
            except MissingPageError as missing:
                first = missing.end
        return self._store(
            self.note, range(first, self.end), record_at, cut=self.end, edited=(), expires=expires
        )

    def _at(self, ahead_to: int, position: int) -> bytes:
        """The record at `position`. Pages up to `ahead_to` are fetched along with its own."""
        if position >= self._starts[-1]:
            return self._newest[position - self._starts[-1]]
        at = bisect_right(self._starts, position) - 1
        if self._pages[at] not in self._loaded:
            stop = min(bisect_right(self._starts, max(position, ahead_to - 1)), at + _PAGES_AT_ONCE)
            pages = [page for page in self._pages[at:stop] if page not in self._loaded]
            found = zip(pages, self._items.load(self._item.name, pages), strict=True)
            self._loaded.update({page: data.split(b"\n") for page, data in found if data})
            if self._pages[at] not in self._loaded:
                raise MissingPageError(self._starts[at + 1])
        return self._loaded[self._pages[at]][position - self._starts[at]]

    def _store(
        self,
        note: bytes,
        kept: range,
        record_at: Callable[[int], bytes],
        cut: int,
        edited: Container[int],
        expires: int,
    ) -> bool:
        """Pages that stay whole are left alone. The other records are packed anew."""
        pages, data = list[Blob](), dict[Blob, bytes]()
        size = _PAGE_BYTES * (1 + len(self._pages) // 512)  # so that the list of them stays short

        def pack(start: int, stop: int, room: int) -> list[bytes]:
            """Pack records into new pages. Return the last group instead if it fits `room`."""
            groups, used = [list[bytes]()], 0
            for record in map(record_at, range(start, stop)):
                if used + len(record) > size:
                    groups.append([])
                    used = 0
                groups[-1].append(record)
                used += len(record)
            rest = groups.pop() if used <= room else []
            for content in map(b"\n".join, filter(None, groups)):
                pages.append(Blob.of(content))
                data[pages[-1]] = content
            return rest

        done = kept.start
        for at, page in enumerate(self._pages):
            if self._starts[at] >= done and self._starts[at + 1] <= cut and at not in edited:
                if self._starts[at] > done:
                    pack(done, self._starts[at], 0)
                pages.append(page)
                done = self._starts[at + 1]
        lines = [self._generation, note, *(pack(done, kept.stop, size) or [b""])]
        value = b"\n".join(lines) if kept or note else b""
        new = self._item._replace(value=value, flags=kept.start, pages=pages)
        return self._items.swap(self._item, new, expires, data)
