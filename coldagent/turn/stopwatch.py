"""Timing the phases of a turn."""

from itertools import pairwise
from time import perf_counter


class Stopwatch:
    """A stopwatch times phases that follow one another."""

    def __init__(self) -> None:
        self._starts: list[tuple[str, float]] = []

    def begin(self, phase: str) -> None:
        self._starts.append((phase, perf_counter()))

    def milliseconds(self) -> dict[str, float]:
        """How long each phase took. The last one ends now."""
        phases = pairwise([*self._starts, ("", perf_counter())])
        return {f"{name}_ms": round((end - start) * 1000, 1) for (name, start), (_, end) in phases}
