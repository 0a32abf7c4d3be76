"""Reads a batch's input file, one line at a time. A *row* is the request that a line holds.

What makes the file bad is found first, and fails the batch. What is wrong inside a row's `body` is
found when that row runs, and fails only that row.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Container, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import msgspec

from llm_server.batches.records import MAX_FILE_BYTES, MAX_LINES
from llm_server.config.text import NotTextError, text_lines
from llm_server.protocol.errors import ApiError, shorten
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import repair_surrogates
from llm_server.protocol.words import size_text

MAX_CUSTOM_ID = 512
MAX_ERRORS = 100
MAX_WITH_BLANKS = 4 * MAX_LINES  # lines; reading millions of blank ones would take a minute
_COMPRESSED = re.compile(rb"\x1f\x8b|PK\x03\x04|\x28\xb5\x2f\xfd|BZh|\xfd7zXZ|7z\xbc\xaf")


class _Fields(msgspec.Struct):
    """One line's JSON. Its body stays unparsed."""

    custom_id: str | int
    body: msgspec.Raw
    method: str = "POST"
    url: str | None = None


_decode = msgspec.json.Decoder(_Fields).decode


@dataclass(slots=True)
class Row:
    """One request of a batch."""

    # Its position among the file's requests, from 0. Blank lines are not counted.
    index: int
    custom_id: str | int
    body: bytes


def same_route(one: str, other: str) -> bool:
    """Azure's clients leave /v1 out."""
    return one.strip("/").removeprefix("v1/") == other.strip("/").removeprefix("v1/")


def read_rows(path: Path, endpoint: str, skipped: Container[int] = ()) -> Iterator[Row]:
    """Of a file that has passed `check_file`."""
    for index, (_, text) in enumerate(_filled_lines(path, MAX_FILE_BYTES)):
        if text and index not in skipped:
            yield _parse_row(index, text, endpoint)


def _filled_lines(path: Path, longest: int) -> Iterator[tuple[int, bytes | None]]:
    """The number and the text of each line that is not blank. The text of one too long is None."""
    with path.open("rb") as file:
        pieces = text_lines(file, longest=longest + 1)
        for number, line in enumerate(pieces, 1):
            if len(text := line.encode()) > longest:
                while line and not line.endswith("\n"):
                    line = next(pieces, "")
                yield number, None
            # Files that were joined into one have a byte order mark at each start.
            elif (text := text.removeprefix(BOM_UTF8).strip()) or number > MAX_WITH_BLANKS:
                yield number, text


def _parse_row(index: int, text: bytes, endpoint: str) -> Row:
    try:
        fields = _decode(repair_surrogates(text))
    except msgspec.ValidationError as error:
        cause = f"Each line must be an object with a custom_id and a body. {error}."
        raise ApiError(400, "invalid_request", cause) from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"This line is not JSON: {error}. Write each whole request on one line."
        raise ApiError(400, "invalid_json_line", cause) from None
    if not 0 < len(str(fields.custom_id)) <= MAX_CUSTOM_ID:
        raise ApiError(
            400, "invalid_request", f"It must have 1 to {MAX_CUSTOM_ID} characters.", "custom_id"
        )
    if isinstance(fields.custom_id, int) and abs(fields.custom_id) >= 2**63:
        raise ApiError(400, "invalid_request", "Write so large a number as a string.", "custom_id")
    if fields.method.upper() != "POST":
        raise ApiError(400, "invalid_method", "The method must be POST.", "method")
    if not same_route(fields.url or endpoint, endpoint):
        cause = f"The url is {shorten(fields.url or '')}, but the batch's endpoint is {endpoint}."
        raise ApiError(400, "mismatched_endpoint", cause, "url")
    return Row(index, fields.custom_id, bytes(fields.body))


def check_file(path: Path, endpoint: str, longest: int) -> tuple[int, list[Json]]:
    """Returns the number of requests in the file, and the first MAX_ERRORS errors found."""
    with path.open("rb") as file:
        if _COMPRESSED.match(file.read(8)):
            return 0, [_error("invalid_json_line", "The file is compressed. Unpack it first.")]
    try:
        count, errors = _check_lines(path, endpoint, longest)
    except NotTextError as error:
        cause = "This line is not UTF-8. Save the file as UTF-8."
        return 0, [_error("invalid_json_line", cause, line=error.line)]
    return count, errors if count else [_error("empty_file", "The file has no requests.")]


def _check_lines(path: Path, endpoint: str, longest: int) -> tuple[int, list[Json]]:
    errors: list[Json] = []
    first_lines: dict[bytes, int] = {}
    count = 0
    for count, (number, text) in enumerate(_filled_lines(path, longest), 1):
        try:
            if is_too_long := count > MAX_LINES or number > MAX_WITH_BLANKS:
                most = f"{MAX_LINES:,} requests, in {MAX_WITH_BLANKS:,} lines"
                raise ApiError(400, "too_many_tasks", f"A batch may have {most}.")
            if text is None:
                raise ApiError(400, "request_too_large", f"A line may have {size_text(longest)}.")
            custom_id = str(_parse_row(0, text, endpoint).custom_id)
            name = blake2b(custom_id.encode(), digest_size=16).digest()
            if first_lines.setdefault(name, number) != number:
                cause = f"Line {first_lines[name]} has this custom_id too."
                raise ApiError(400, "duplicate_custom_id", cause, "custom_id")
        except ApiError as error:
            errors.append(_error(error.code, error.message, error.param, number))
            if len(errors) == MAX_ERRORS or is_too_long:
                break
    return count, errors


def _error(
    code: str | None, message: str, param: str | None = None, line: int | None = None
) -> Json:
    return {"code": code, "message": message, "param": param, "line": line}
