"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    """A clock that moves only when told to, and runs what has become due on the way."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._numbers), action))

    def advance_to(self, moment: float) -> None:
        while self._due and self._due[0][0] <= moment:
            self.now, _, action = heapq.heappop(self._due)
            action()
        self.now = max(self.now, moment)

    def advance_to_next(self, latest: float) -> None:
        self.advance_to(min(self._due[0][0], latest) if self._due else latest)
