"""Rows as a table for the terminal, or as CSV. People's text stays text in both."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from tempfile import SpooledTemporaryFile
from typing import Any

import orjson

from llm_server.protocol.events import Json

_BATCH = 500
_PIECE = 256 * 1024
# Where a spreadsheet may see a formula begin. In many countries, it splits cells at semicolons.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+@-])')


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, dict):
        return orjson.dumps(value).decode() if value else ""
    return "" if value is None else str(value)


def as_table(rows: list[Json]) -> str:
    if not rows:
        return "(none)"
    cells = [[name.upper() for name in rows[0]]]
    cells += [[_printable(_text(value)) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def as_lines(row: Json) -> str:
    """One record, a field a line. Empty fields are left out."""
    width = max(map(len, row))
    texts = {name: _printable(_text(value)) for name, value in row.items()}
    return "\n".join(
        f"{name.replace('_', ' '):{width}}  {text}" for name, text in texts.items() if text
    )


def as_csv(rows: list[Json]) -> str:
    return "".join(csv_pieces(rows))


def csv_pieces(rows: Iterable[Json], header: Sequence[str] = ()) -> Iterator[str]:
    """Excel needs a byte order mark before any text but ASCII, and other readers are best without.

    So all rows are written to a temporary file first. Empty pieces come meanwhile.
    """
    with SpooledTemporaryFile(_PIECE, "w+", encoding="utf-8", newline="") as file:
        writer, is_ascii = csv.writer(file), True
        writer.writerows([header] if header else [])  # so that it is there without rows too
        for number, batch in enumerate(_batches(rows)):
            cells = [[_no_formula(_text(value)) for value in row.values()] for row in batch]
            writer.writerows(cells if number or header else [list(batch[0]), *cells])
            is_ascii = is_ascii and all(map(str.isascii, chain.from_iterable(cells)))
            yield ""
        file.seek(0)
        yield "" if is_ascii else "\ufeff"
        yield from iter(partial(file.read, _PIECE), "")


def json_pieces(rows: Iterable[Json], option: int = 0) -> Iterator[bytes]:
    yield b"["
    for number, batch in enumerate(_batches(rows)):
        yield b"," * bool(number) + orjson.dumps(batch, option=option)[1:-1]
    yield b"]"


def table_pieces(rows: Iterable[Json]) -> Iterator[str]:
    """A very long table comes as several, each with its heading."""
    tables = (as_table(batch) for batch in _batches(rows, 20 * _BATCH))
    yield next(tables, as_table([]))
    yield from (f"\n\n{table}" for table in tables)


def _batches(rows: Iterable[Json], size: int = _BATCH) -> Iterator[list[Json]]:
    rows = iter(rows)
    while batch := list(islice(rows, size)):
        yield batch


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else ascii(c)[1:-1] for c in text)


def _no_formula(text: str) -> str:
    return _FORMULA.sub("'", f"'{text}" if text.startswith(("\t", "\r")) else text)
