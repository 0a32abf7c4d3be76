"""Mistakes in a config file, and where they are."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches

Place = tuple[str | int, ...]
Fail = Callable[[Place, str], None]  # notes a mistake, and its cause


class ConfigError(Exception):
    """Its text names the file, the line and the cause."""


class Problems:
    """Collects a file's mistakes, so that all are reported at once."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.lines: dict[Place, int] = {}
        self._found: list[tuple[int, str]] = []

    def add(self, place: Place, cause: str, line: int | None = None) -> None:
        self._found.append((line or self._line_of(place), self.describe(place, cause, line)))

    def describe(self, place: Place, cause: str, line: int | None = None) -> str:
        where = f"{'.'.join(map(str, place))}: " if place else ""
        return f"{self.file}:{line or self._line_of(place)}: {where}{cause}"

    def raise_any(self) -> None:
        if self._found:
            raise ConfigError("\n".join(text for _, text in sorted(self._found)))

    def _line_of(self, place: Place) -> int:
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)


def nearest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(valid)
    close = get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    return f"did you mean '{close[0]}'?" if close else f"valid here: {', '.join(names) or 'none'}"
