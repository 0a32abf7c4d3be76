"""Mistakes in a config file, and where they are."""

from collections.abc import Iterable
from difflib import get_close_matches

Place = tuple[str | int, ...]


class ConfigError(Exception):
    """Its text names the file, the line and the cause."""


class Problems:
    def __init__(self, file: str) -> None:
        self.file = file
        self.lines: dict[Place, int] = {}
        self._found: list[tuple[int, str]] = []

    def add(self, place: Place, cause: str, line: int | None = None) -> None:
        known = place
        while known and known not in self.lines:
            known = known[:-1]
        where = ".".join(map(str, place))
        self._found.append(
            (line or self.lines.get(known, 1), f"{where}: {cause}" if where else cause)
        )

    def raise_any(self) -> None:
        if self._found:
            report = (f"{self.file}:{line}: {cause}" for line, cause in sorted(self._found))
            raise ConfigError("\n".join(report))


def nearest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(valid)
    close = get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    return f"did you mean '{close[0]}'?" if close else f"valid here: {', '.join(names) or 'none'}"
