"""Schemas as real libraries write them, and the tools of public MCP servers."""

import json
import os
import subprocess
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Network
from typing import Annotated, Literal
from uuid import UUID

import pydantic
from pydantic import Field

from tests.support.tools import npm_tool

MCP_SERVERS = {  # by their command
    "mcp-server-filesystem": "@modelcontextprotocol/server-filesystem@2025.8.21",
    "mcp-server-memory": "@modelcontextprotocol/server-memory@2025.9.25",
    "mcp-server-github": "@modelcontextprotocol/server-github@2025.4.8",
    "notion-mcp-server": "@notionhq/notion-mcp-server@1.9.0",
}
ZOD = """
import { z } from "zod";
const formats = "email url uuid uuidv4 guid hostname emoji base64 base64url nanoid cuid cuid2 " +
  "ulid xid ksuid ipv4 ipv6 cidrv4 cidrv6 e164 jwt hex int int32 float32";
const types = Object.fromEntries(formats.split(" ").map((name) => [name, z[name]()]));
for (const name of ["date", "time", "datetime", "duration"]) types[name] = z.iso[name]();
const tree = z.object({ name: z.string().min(1).max(200), get all() { return z.array(tree); } });
const item = z.object({ count: z.int().positive(), note: z.string().max(5000).optional() });
Object.assign(types, {
  tree, lowercase: z.string().lowercase(), includes: z.string().includes("a"),
  slug: z.string().regex(/^[a-z0-9]+(?:-[a-z0-9]+)*$/), line: z.string().regex(/^.{1,800}$/),
  record: z.record(z.string(), z.union([z.string(), z.number(), z.null()])), json: z.json(),
  order: z.object({ id: z.uuid(), at: z.iso.datetime({ offset: true }), site: z.hostname(),
    to: z.email(), items: z.array(item).max(100) }),
});
for (const name in types) types[name] = z.toJSONSchema(z.object({ value: types[name] }));
console.log(JSON.stringify(types));
"""


class Tree(pydantic.BaseModel):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    kind: Literal["leaf", "branch"]
    children: list["Tree"] = []


def from_pydantic():
    types = {
        one.__name__: one
        for one in (date, datetime, time, timedelta, Decimal, UUID, IPv4Address, IPv6Network, Tree)
    }
    types |= {
        "url": pydantic.HttpUrl,
        "money": Annotated[Decimal, Field(max_digits=12, decimal_places=2)],
        "json": dict[str, pydantic.JsonValue],
        "pair": tuple[int, float | None],
        "code": Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{4,8}$")],
    }
    return {
        f"pydantic {name}": pydantic.create_model("A", value=one).model_json_schema()
        for name, one in types.items()
    }


def from_zod():
    folder = npm_tool("zod", "zod@4.1.12").parents[1]
    text = subprocess.check_output(["node", "--input-type=module", "-e", ZOD], cwd=folder)
    return {f"zod {name}": schema for name, schema in json.loads(text).items()}


def from_mcp_servers(folder):
    """Each server is only asked for its list of tools."""
    programs, found = npm_tool("mcp", *MCP_SERVERS.values()), {}
    hello = {
        "protocolVersion": "2025-03-26",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    calls = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/list"},
    ]
    given = "".join(json.dumps({"jsonrpc": "2.0", **one}) + "\n" for one in calls)
    for name in MCP_SERVERS:
        options = {
            "input": given,
            "capture_output": True,
            "text": True,
            "timeout": 60,
            "env": {"PATH": os.environ["PATH"]},
        }
        said = subprocess.run([programs / name, folder], **options).stdout.splitlines()
        (listing,) = (one for one in map(json.loads, said) if one.get("id") == 2)
        found |= {f"{name} {one['name']}": one["inputSchema"] for one in listing["result"]["tools"]}
    return found


def library_schemas(folder):
    return from_pydantic() | from_zod() | from_mcp_servers(folder)
