"""Logs are lines of JSON on standard error."""

import logging
import os
import traceback
from contextlib import suppress
from datetime import UTC, datetime

import orjson

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json


def write_line(fields: Json) -> None:
    line = orjson.dumps(
        {"time": datetime.now(UTC), **fields}, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z
    )
    with suppress(OSError):  # a full disk must not fail requests
        os.write(2, line)  # one write, so that lines of several processes do not mix


def describe_crash(error: BaseException) -> str:
    """Where it happened, without the exception's text, which may quote a prompt."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"


def crashed(error: Exception, request_id: str) -> ApiError:
    write_line({"level": "error", "request_id": request_id, "message": describe_crash(error)})
    return ApiError(500, "internal_error", f"The server failed. The request's id is {request_id}.")


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().encode(errors="replace").decode()
        write_line({"level": record.levelname.lower(), "message": message})


def set_up_logging() -> None:
    logger = logging.getLogger("llm_server")
    logger.handlers = [_JsonHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
