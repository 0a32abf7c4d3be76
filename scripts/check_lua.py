"""Checks the Redis scripts against the records that lua/shared/types.lua declares.

lua-language-server does the checking. It must be told each parameter's type, and in these scripts
the name says it. So it reads a copy in which each function begins by casting its parameters.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "llm_server" / "store" / "lua"
TYPES = {
    "ticket": "Ticket",
    "first": "Ticket",
    "scope": "Scope",
    "user": "Scope",
    "standing": "Standing",
    "pool": "Pool",
    "engine": "Engine",
    "history": "Conversation",
    "earlier": "Conversation",
}
SETTINGS = {
    "runtime.version": "Lua 5.1",
    "runtime.path": ["shared/?.lua"],
    "diagnostics.globals": ["ARGV", "KEYS", "cjson", "cmsgpack", "redis", "struct"],
    # Which fields are set depends on a ticket's state, which the checker cannot follow.
    "diagnostics.disable": ["need-check-nil"],
    "type.weakNilCheck": True,
    "type.weakUnionCheck": True,
}
_HEAD = re.compile(r"(?m)^([^-\n]*\bfunction\b[\w. ]*\(([^)]*)\))")


def with_casts(head: re.Match[str]) -> str:
    """On the same line, so that the checker's line numbers hold for the source."""
    names = [name for name in re.findall(r"\w+", head[2]) if name in TYPES]
    return head[1] + "".join(f" local {name} = {name} --[[@as {TYPES[name]}]]" for name in names)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "lua"
        (folder / "shared").mkdir(parents=True)
        (folder / ".luarc.json").write_text(json.dumps(SETTINGS))
        for path in SOURCE.rglob("*.lua"):
            (folder / path.relative_to(SOURCE)).write_text(_HEAD.sub(with_casts, path.read_text()))
        options = [f"--check={folder}", f"--logpath={name}/log", f"--metapath={name}/meta"]
        return subprocess.call(["lua-language-server", *options])


if __name__ == "__main__":
    sys.exit(main())
