"""Reads a list of users as spreadsheets save it."""

import csv
import io
import re

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json

MAX_ROWS = 10_000

_NAME_COLUMNS = ("user", "username", "name", "email")  # the first that is present names the user
_OTHER_COLUMNS = ("tier", "label", "expires")


def read_user_rows(text: str) -> list[tuple[int, Json]]:
    """Each user's line number and fields. Rows above the header, and empty ones, are skipped."""
    text = text.removeprefix("\ufeff")
    tables = [_table(text, delimiter) for delimiter in ",;\t|"]
    headers = [
        (len(set(map(_column, cells)) & {*_NAME_COLUMNS, *_OTHER_COLUMNS}), -at, table)
        for table in tables
        for at, (_, cells) in enumerate(table[:20])
        if not set(map(_column, cells)).isdisjoint(_NAME_COLUMNS)
    ]
    if not headers:
        raise _error(
            "the file needs a header row with a `user` column, and may have tier, label, expires"
        )
    _, at, table = max(headers, key=lambda header: header[:2])
    (header_line, header), *body = table[-at:]
    columns = list(map(_column, header))
    name_column = next(name for name in _NAME_COLUMNS if name in columns)
    wanted = {name_column: "user", **{name: name for name in _OTHER_COLUMNS}}
    if any(columns.count(name) > 1 for name in wanted):
        raise _error(f"line {header_line}: a column appears twice")
    rows, first_lines = [], dict[str, int]()
    for line, cells in body:
        if any(cells[len(columns) :]):
            raise _error(f"line {line}: there are more cells than columns")
        if list(map(_column, cells)) == columns:
            continue
        row = {
            wanted[name]: cell for name, cell in zip(columns, cells, strict=False) if name in wanted
        }
        name = row.setdefault("user", "")
        if first_lines.setdefault(name.casefold(), line) != line:
            raise _error(f"line {line}: this user is on line {first_lines[name.casefold()]} too")
        rows.append((line, row))
    if not 0 < len(rows) <= MAX_ROWS:
        raise _error(f"the file has {len(rows)} users; it must have 1 to {MAX_ROWS}")
    return rows


def _table(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise _error(f"line {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if "".join(cells).strip("`-")]  # or a mere rule


def _column(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _error(message: str) -> ApiError:
    return ApiError(400, None, message, "csv")
