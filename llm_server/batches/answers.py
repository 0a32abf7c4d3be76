"""The lines of a batch's two result files."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from llm_server.batches.input_file import Row, read_rows
from llm_server.batches.journal import Answer, Entry
from llm_server.batches.records import Unrun
from llm_server.protocol import bulk
from llm_server.protocol.errors import ApiError, shorten
from llm_server.protocol.events import Json, new_id
from llm_server.protocol.sse import on_one_line

MAX_CAUSE_CHARACTERS = 300


def answer_of(batch_id: str, row: Row, response: Json | None, error: Json | None = None) -> Answer:
    """It is for the output file if its response has the status 200, and else for the error file."""
    name = f"batch_req_{batch_id.removeprefix('batch_')}{row.index:05}"
    shown = {"id": name, "custom_id": row.custom_id, "response": response, "error": error}
    text = on_one_line(b"".join(bulk.written(shown))) + b"\n"
    kind = "output" if response and response["status_code"] == 200 else "errors"
    return Answer(Entry(row.index, kind, len(text)), text)


def refusal_of(batch_id: str, row: Row, error: ApiError) -> Answer:
    response = {"status_code": error.status, "request_id": new_id(), "body": error.for_openai()}
    return answer_of(batch_id, row, response)


def errors_of_unrun(unrun: Unrun, input_file: Path) -> Iterator[bytes]:
    for row in read_rows(input_file, unrun.endpoint):
        yield answer_of(unrun.batch, row, None, unrun.error).text


def commonest_error(error_file: Path) -> str | None:
    """Messages that differ only in their numbers count as one."""
    counts, examples = Counter[str](), dict[str, str]()
    with suppress(FileNotFoundError), error_file.open("rb") as lines:
        for answer in map(orjson.loads, lines):
            message = (answer["error"] or answer["response"]["body"]["error"])["message"]
            kind = re.sub(r"\d+", "", shorten(message, MAX_CAUSE_CHARACTERS))
            counts[kind] += 1
            examples.setdefault(kind, shorten(message, MAX_CAUSE_CHARACTERS))
    return examples[counts.most_common(1)[0][0]] if counts else None
