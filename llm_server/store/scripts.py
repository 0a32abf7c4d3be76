"""Builds each Redis script from its file in lua/ and the modules of lua/shared/ that it needs."""

import os
import re
from functools import cache
from pathlib import Path

from llm_server.policy.costs import FOR_SCRIPTS

# To measure coverage, the tests name a copy in which each block reports that it has run.
_LUA = Path(os.environ.get("LLM_SERVER_LUA") or Path(__file__).parent / "lua")
# Redis has no `require`, and keeps nothing between two calls. So a module runs in each call that
# asks for it, and one that is seldom needed is best required where it is used.
_REQUIRE = """local loaders, loaded = {}, {}
local function require(name)
  local module = loaded[name] or loaders[name]()
  loaded[name] = module
  return module
end
"""


def read_scripts() -> dict[str, str]:
    """Each script's whole text, by its name."""
    return {path.stem: _with_modules(path.read_text()) for path in _LUA.glob("*.lua")}


def _with_modules(script: str) -> str:
    names = _required_by(script)
    for name in names:  # the list grows on the way
        names += [one for one in _required_by(_module(name)) if one not in names]
    loaders = (f"function loaders.{name}()\n{_module(name)}end\n" for name in names)
    return "".join([_REQUIRE, *loaders, script])


def _required_by(text: str) -> list[str]:
    return sorted(set(re.findall(r"require\('(\w+)'\)", text)))


@cache
def _module(name: str) -> str:
    if name == "costs":
        return f"return {_as_lua(FOR_SCRIPTS)}\n"
    return (_LUA / "shared" / f"{name}.lua").read_text()


def _as_lua(value: object) -> str:
    if not isinstance(value, dict):
        return str(value)
    return "{" + ", ".join(f"{key} = {_as_lua(one)}" for key, one in value.items()) + "}"
