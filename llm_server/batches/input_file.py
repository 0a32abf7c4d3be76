"""Reads a batch's input file, one line at a time.

What makes the file bad is found first, and fails the batch. What is wrong inside a line's `body` is
found when that line runs, and fails only that line.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import msgspec

from llm_server.batches.records import MAX_LINES
from llm_server.protocol.errors import ApiError, shorten
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import repair_surrogates

MAX_CUSTOM_ID = 512
MAX_ERRORS = 100
MAX_WITH_BLANKS = 4 * MAX_LINES  # lines; reading millions of blank ones would take a minute


class _Fields(msgspec.Struct):
    """One line's JSON. Its body stays unparsed."""

    custom_id: str | int
    body: msgspec.Raw
    method: str = "POST"
    url: str | None = None


_decode = msgspec.json.Decoder(_Fields).decode


@dataclass(slots=True)
class Line:
    """One request of a batch."""

    # Its position among the file's requests, from 0. Blank lines are not counted.
    index: int
    custom_id: str | int
    body: bytes


def read_lines(path: Path, longest: int) -> Iterator[tuple[int, bytes | None]]:
    """Yields the line number and the text of each line that is not blank.

    For a line of more than `longest` bytes, the text is None.
    """
    with path.open("rb") as file:
        for number, text in enumerate(iter(lambda: file.readline(longest + 1), b""), 1):
            if len(text) > longest:
                while text and not text.endswith(b"\n"):
                    text = file.readline(longest)
                yield number, None
            elif (text := text.removeprefix(b"\xef\xbb\xbf").strip()) or number > MAX_WITH_BLANKS:
                yield number, text


def parse_line(index: int, text: bytes, endpoint: str) -> Line:
    if text[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in text[:4]:
        raise ApiError(400, "invalid_json_line", "Save the file as UTF-8.")
    try:
        fields = _decode(repair_surrogates(text))
    except msgspec.ValidationError as error:
        cause = f"Each line must be an object with a custom_id and a body. {error}."
        raise ApiError(400, "invalid_request", cause) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(
            400, "invalid_json_line", f"This line is not JSON in UTF-8: {error}."
        ) from None
    if not 0 < len(str(fields.custom_id)) <= MAX_CUSTOM_ID:
        raise ApiError(
            400, "invalid_request", f"It must have 1 to {MAX_CUSTOM_ID} characters.", "custom_id"
        )
    if isinstance(fields.custom_id, int) and abs(fields.custom_id) >= 2**63:
        raise ApiError(400, "invalid_request", "Write so large a number as a string.", "custom_id")
    if fields.method.upper() != "POST":
        raise ApiError(400, "invalid_method", "The method must be POST.", "method")
    if (fields.url or endpoint).strip("/").removeprefix("v1/") != endpoint.removeprefix("/v1/"):
        cause = f"The url is {shorten(fields.url or '')}, but the batch's endpoint is {endpoint}."
        raise ApiError(400, "mismatched_endpoint", cause, "url")
    return Line(index, fields.custom_id, bytes(fields.body))


def check_file(path: Path, endpoint: str, longest: int) -> tuple[int, list[Json]]:
    """Returns the number of requests in the file, and the first MAX_ERRORS errors found."""
    errors: list[Json] = []
    first_lines: dict[bytes, int] = {}
    count = 0
    for count, (number, text) in enumerate(read_lines(path, longest), 1):
        try:
            if is_too_long := count > MAX_LINES or number > MAX_WITH_BLANKS:
                most = f"{MAX_LINES:,} requests, in {MAX_WITH_BLANKS:,} lines"
                raise ApiError(400, "too_many_tasks", f"A batch may have {most}.")
            if text is None:
                raise ApiError(400, "request_too_large", f"A line may have {longest:,} bytes.")
            name = blake2b(
                str(parse_line(0, text, endpoint).custom_id).encode(), digest_size=16
            ).digest()
            if first_lines.setdefault(name, number) != number:
                cause = f"Line {first_lines[name]} has this custom_id too."
                raise ApiError(400, "duplicate_custom_id", cause, "custom_id")
        except ApiError as error:
            errors.append(
                {"code": error.code, "message": error.message, "param": error.param, "line": number}
            )
            if len(errors) == MAX_ERRORS or is_too_long:
                break
    if not count:
        errors.append(
            {
                "code": "empty_file",
                "message": "The file has no requests.",
                "param": None,
                "line": None,
            }
        )
    return count, errors
