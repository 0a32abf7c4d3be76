"""Reads a list of users as spreadsheets, LiteLLM, new-api and Open WebUI save it."""

import csv
import io
import re

from llm_server.config.limits import NUMERIC_LIMITS
from llm_server.config.text import tidy_name
from llm_server.protocol.errors import ApiError, shorten
from llm_server.protocol.events import Json

MAX_ROWS = 10_000

# The columns that can hold a user's name. The first one that is not empty in a row is used. E-mail
# addresses come before `name`, because display names need not be unique.
_EMAIL_COLUMNS = ("useremail", "email", "emailaddress")
_NAME_COLUMNS = ("user", "username", *_EMAIL_COLUMNS, "name", "userid", "teamid")
_OTHER_COLUMNS = {
    **{name.replace("_", ""): name for name in NUMERIC_LIMITS},
    **{name: name for name in ("tier", "group", "label", "models", "blocked", "status")},
    **dict.fromkeys(("expires", "expiry", "expiration", "expiresat", "expirydate"), "expires"),
    "expiredtime": "expires",
    "deletedat": "deleted_at",
    **dict.fromkeys(("sha256", "hash", "keyhash", "token", "hashedtoken"), "sha256"),
    **dict.fromkeys(("key", "apikey"), "key"),
    "keyalias": "label",
    "rpmlimit": "requests_per_minute",
    "tpmlimit": "tokens_per_minute",
    "maxparallelrequests": "concurrent",
}
_KNOWN = {*_NAME_COLUMNS, *_OTHER_COLUMNS}
# Matches column names that may mark a key as disabled. An unknown column of this kind stops the
# import, since ignoring it could bring a disabled key back to life.
_MAY_DISABLE = re.compile(
    r"(is|key|token|user|account)?"
    r"((dis|en)abled?|(in|de)?activ(e|ated)|revoked|ban(ned)?|suspended|deleted|(b)?locked|paused"
    r"|archived|expir(e[ds]?|y|ation)|(in)?valid|state|status|notafter|ends?)"
    r"(at|on|until|to|time|date|reason|flag)?"
)
# What databases and people write for "nothing".
_BLANK = re.compile(r"(?i)|null|none|n/a|#n/a|\\N|[-\u2013\u2014?]+|\[\]|\{\}|\(blank\)|unknown")
_FOOTER = re.compile(
    r"(?i)((exported|generated|printed|downloaded|created|updated)( on| at| by| from|:)"
    r"|page \d|\(?\d+ (rows?|records?|users?|entries)\b).*"
)
_TOTALS = re.compile(r"(?i)(grand |sub-?)?totals?( result)?:?|sum|summe|gesamt|totaal|合计|总计")

_Table = list[tuple[int, list[str]]]  # each row's first line, and its cells


def is_blank(cell: str) -> bool:
    return bool(_BLANK.fullmatch(cell))


def read_user_rows(text: str) -> list[tuple[int, Json]]:
    return read_user_file(text)[0]


def read_user_file(text: str) -> tuple[list[tuple[int, Json]], list[str]]:
    """Each user's line number and fields, and notices about what was not read.

    Rows above the header, and empty ones, are skipped.
    """
    text = text.removeprefix("\ufeff")
    delimiter, ((header_line, header), *body) = _from_header(text)
    columns = list(map(_column, header))
    meanings = [_OTHER_COLUMNS.get(name, name) for name in columns if name in _KNOWN]
    if twice := [name for name in meanings if meanings.count(name) > 1]:
        raise _error(f"line {header_line}: a column appears twice: {twice[0]}")
    _refuse_unknown_switches(header_line, header, body)
    strict, notices = _is_strict_csv(text, delimiter), []
    rows, first_lines, used = [], dict[str, int](), set(_OTHER_COLUMNS)
    for line, cells in body:
        named = dict(zip(columns, cells, strict=False))
        if any(map(_has_lines, cells)):
            if not strict or any(_has_lines(named.get(name, "")) for name in _NAME_COLUMNS):
                raise _error(f"line {line}: a quote is not closed, and swallows the following rows")
            notices.append(
                f"line {line}: a cell has several lines; if they are rows, a quote is open."
            )
        if any(cells[len(columns) :]):
            raise _error(f"line {line}: there are more cells than columns")
        if list(map(_column, cells)) == columns:
            continue
        if "expiredtime" in named:
            used |= {"name", "modellimits", "modellimitsenabled"}
            named = _from_new_api(named)
        row = {_OTHER_COLUMNS[name]: cell for name, cell in named.items() if name in _OTHER_COLUMNS}
        filled = [one for one in _NAME_COLUMNS if not is_blank(named.get(one, ""))]
        source = filled[0] if filled else ""
        name = row["user"] = named[source] if source else ""
        used.add(source)
        has_key = row.get("sha256") or row.get("key")
        if not has_key and _TOTALS.fullmatch(next(filter(None, cells))):
            notices.append(f"line {line}: this row is taken for a sum, and skipped.")
            continue
        if not has_key and _is_footer(cells, is_last=line == body[-1][0], line=line):
            notices.append(f"line {line}: this row is taken for a footer, and skipped.")
            continue
        if not is_blank(named.get("userid", "")):
            row["user_id"] = named["userid"]
        if addresses := [named[one] for one in filled if one in _EMAIL_COLUMNS]:
            row["email"] = addresses[0].casefold()
        if source == "teamid":
            row["team"] = name
        if named.get("role") == "pending":  # Open WebUI has not let them in yet
            row["blocked"] = "true"
        # One user may bring several keys, but two people may have one display name.
        several = has_key and source != "name"
        same = (tidy_name(name) or name).casefold()
        if name and not several and first_lines.setdefault(same, line) != line:
            raise _error(f"line {line}: this user is on line {first_lines[same]} too")
        rows.append((line, row))
    if not 0 < len(rows) <= MAX_ROWS:
        raise _error(f"the file has {len(rows)} users; it must have 1 to {MAX_ROWS}")
    unread = [shorten(name, 40) for name in header[:100] if name and _column(name) not in used]
    return rows, [f"These columns were not read: {', '.join(unread)}."] * bool(unread) + notices


def _is_footer(cells: list[str], is_last: bool, line: int) -> bool:
    first, *others = filter(None, cells)
    if _FOOTER.fullmatch(first):
        return True
    if is_last and not others and first.count(" ") > 1 and re.search(r"[0-9]{2}", first):
        raise _error(f"line {line}: '{shorten(first, 40)}' looks like a footer; remove it")
    return False


def _refuse_unknown_switches(line: int, header: list[str], body: _Table) -> None:
    for at, name in enumerate(header):
        is_switch = _column(name) not in _KNOWN and _MAY_DISABLE.fullmatch(_column(name))
        if is_switch and not all(is_blank("".join(cells[at : at + 1])) for _, cells in body):
            raise _error(
                f"line {line}: the column '{shorten(name, 40)}' may switch keys off, and we do not "
                "know how to read it. Make it `blocked` (true or false) or `expires`, or remove it"
            )


def _from_new_api(cells: dict[str, str]) -> dict[str, str]:
    """Converts a row of new-api's export to our columns.

    In new-api, `name` is the key's label, and keys are stored without their `sk-` prefix.
    """
    cells = {"label": cells.pop("name", ""), **cells}
    if re.fullmatch(r"[A-Za-z0-9]{48}", cells.get("key", "")):
        cells["key"] = f"sk-{cells['key']}"
    if cells.get("modellimitsenabled", "").lower() in ("1", "t", "true"):
        cells["models"] = cells.get("modellimits") or "(none)"
    return cells


def _from_header(text: str) -> tuple[str, _Table]:
    """The delimiter that gives the best header, and the rows from that header on."""
    headers = [
        (len(set(map(_column, cells)) & _KNOWN), -at, delimiter, table)
        for delimiter in ",;\t|"
        for table in [_table(text, delimiter)]
        for at, (_, cells) in enumerate(table[:20])
        if not set(map(_column, cells)).isdisjoint(_NAME_COLUMNS)
    ]
    if not headers:
        raise _error(
            "the file needs a header row with a `user` or `email` column, and may have tier, "
            "label, expires, sha256 and limits"
        )
    _, at, delimiter, table = max(headers, key=lambda header: header[:2])
    return delimiter, table[-at:]


def _has_lines(cell: str) -> bool:
    return "\n" in cell or "\r" in cell


def _is_strict_csv(text: str, delimiter: str) -> bool:
    options: Json = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    try:
        return bool(list(csv.reader(io.StringIO(text, newline=""), **options)))
    except csv.Error:
        return False


def _table(text: str, delimiter: str) -> _Table:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise _error(f"line {line}: {error}; is a quote not closed?") from None
    # Skip empty rows, and rows of only dashes or backticks, as in a Markdown table.
    return [(line, cells) for line, cells in rows if "".join(cells).strip("`-")]


def _column(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _error(message: str) -> ApiError:
    return ApiError(400, None, message, "csv")
