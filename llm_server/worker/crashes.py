"""What the log and the client are told when our own code fails."""

from llm_server.protocol.errors import ApiError
from llm_server.telemetry.log import describe_crash, write_line


def crashed(error: Exception, request_id: str) -> ApiError:
    write_line({"level": "error", "request_id": request_id, "message": describe_crash(error)})
    return ApiError(500, "internal_error", f"The server failed. The request's id is {request_id}.")


def release_frames(error: BaseException | None) -> None:
    """Drops the tracebacks of an error and of those in its context, to free memory.

    Their frames hold the request's body in reference cycles, which would otherwise stay until the
    next full garbage collection.
    """
    while error:
        error.__traceback__, error = None, error.__context__
