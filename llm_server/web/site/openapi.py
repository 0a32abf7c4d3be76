"""/openapi.json, made from the schemas that check the requests."""

from functools import cache

import orjson

from llm_server.accounts.own_keys import member_schemas
from llm_server.admin.operations import argument_schemas
from llm_server.batches.library import NEW_BATCH
from llm_server.config.bundled import bundled_schema
from llm_server.policy.dialects import DIALECTS
from llm_server.protocol.events import Json

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type"]}},
}
_READS = {
    "/v1/models": "The models that the caller may use",
    "/v1/models/{model}": "One model",
    "/v1/responses/{id}": "A kept response",
    "/v1/usage": "The caller's limits, usage and recent requests",
    "/healthz": "The process is up",
    "/readyz": "Redis takes writes, and an engine serves: any, or the one of `?model=`",
}
_OF_ONE_FILE_OR_BATCH = (
    ("get", "/v1/files/{id}", "One file"),
    ("delete", "/v1/files/{id}", "Delete a file"),
    ("get", "/v1/files/{id}/content", "A file's content"),
    ("get", "/v1/batches/{id}", "One batch"),
    ("post", "/v1/batches/{id}/cancel", "Cancel a batch"),
)


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _operation(summary: str, body: Json | None = None, streams: bool = False) -> Json:
    content = _json({"type": "object"})
    if streams:
        content["text/event-stream"] = {}
    operation: Json = {
        "summary": summary,
        "responses": {
            "200": {"description": "Done", "content": content},
            "default": {"description": "An error", "content": _json(_ERROR)},
        },
    }
    if body:
        operation["requestBody"] = {"required": True, "content": _json(body)}
    return operation


@cache
def openapi_document() -> bytes:
    paths = {path: {"get": _operation(summary)} for path, summary in _READS.items()}
    paths["/v1/responses/{id}"]["delete"] = _operation("Forget a kept response")
    for path, name in (("/v1/models/{model}", "model"), ("/v1/responses/{id}", "id")):
        text_in_path = {
            "in": "path",
            "required": True,
            "schema": {"type": "string", "minLength": 1},
        }
        for operation in paths[path].values():
            operation["parameters"] = [{"name": name, **text_in_path}]
    paths["/v1/files"] = {
        "get": _operation("The caller's files"),
        "post": _operation("Upload a file, as a multipart form"),
    }
    paths["/v1/batches"] = {
        "get": _operation("The caller's batches"),
        "post": _operation("Start a batch", NEW_BATCH),
    }
    for method, path, summary in _OF_ONE_FILE_OR_BATCH:
        paths.setdefault(path, {})[method] = _operation(summary) | {
            "parameters": [{"name": "id", **text_in_path}]
        }
    schemas: Json = {}
    for dialect in DIALECTS:
        place = f"#/components/schemas/{dialect.schema}"
        text = orjson.dumps(bundled_schema(dialect.schema))
        text = text.replace(b"#/properties/", f"{place}/properties/".encode())
        text = text.replace(b"#/$defs/", f"{place}.".encode())
        schema = schemas[dialect.schema] = orjson.loads(text)
        del schema["$schema"]
        schemas |= {
            f"{dialect.schema}.{name}": part for name, part in schema.pop("$defs", {}).items()
        }
        streams = dialect.operation.generates
        paths[dialect.path] = {"post": _operation(dialect.path, {"$ref": place}, streams)}
        if dialect.operation.takes_audio:
            content = paths[dialect.path]["post"]["requestBody"]["content"]
            content["multipart/form-data"] = content.pop("application/json")
    for name, arguments in argument_schemas().items():
        path = "/member/api/redeem" if name == "redeem" else f"/admin/api/{name}"
        paths[path] = {"post": _operation(name, arguments)}
    paths["/member/api/rotate"] = {"post": _operation("Replace the caller's key")}
    paths["/v1/usage/receipts"] = {"get": _operation("The caller's receipts; `?offset=&limit=`")}
    paths["/member/api/borrowed"] = {"post": _operation("Allow or avoid members' own engines")}
    paths["/member/api/account"] = {"get": _operation("The caller's usage, keys and models")}
    paths["/member/api/settings"] = {"get": _operation("Settings for tools, for `?model=`")}
    for name, arguments in member_schemas().items():
        paths[f"/member/api/{name}"] = {"post": _operation(f"{name}, of one's own", arguments)}
    for path in ("/healthz", "/readyz", "/member/api/redeem"):
        next(iter(paths[path].values()))["security"] = []
    return orjson.dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "llm-server", "version": "1"},
            "security": [{"key": []}],
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
        }
    )
