"""The lines of a batch's two result files."""

from collections.abc import Iterator
from pathlib import Path

from llm_server.batches.input_file import Row, read_rows
from llm_server.batches.journal import Answer, Entry
from llm_server.batches.records import Unrun
from llm_server.protocol import bulk
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json, new_id
from llm_server.protocol.sse import on_one_line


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
