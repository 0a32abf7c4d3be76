"""Measures which blocks of the Redis scripts the tests run. Uses the standard library only.

Redis gives Lua no debug hooks. So the tests run a copy in which each function, branch and loop
begins by reporting its number to Redis's log, once for each Redis.
"""

import re
import shutil
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "llm_server" / "store" / "lua"
_REPORT = (
    "local function report(block) if redis.call('GETBIT', 'lua_coverage', block) == 0 then "
    "redis.pcall('SETBIT', 'lua_coverage', block, 1) "
    "redis.log(redis.LOG_WARNING, 'lua block ' .. block) end end "
)
# Comments and strings are matched too, so that the words in them are passed over.
_TOKEN = re.compile(r"--.*|'[^'\n]*'|(?P<opens>\b(?:then|else|do|repeat)\b|\bfunction\b[^)]*\))")

Block = tuple[str, int]  # a file and a line


def make_copy(folder: Path) -> list[Block]:
    """Returns the blocks, by their numbers."""
    blocks: list[Block] = []
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "shared").mkdir(parents=True)
    for path in sorted(SOURCE.rglob("*.lua")):
        name = str(path.relative_to(SOURCE))

        def with_report(token: re.Match[str], name: str = name) -> str:
            if not token["opens"]:
                return token[0]
            blocks.append((name, token.string.count("\n", 0, token.start()) + 1))
            return f"{token[0]} report({len(blocks) - 1});"

        (folder / name).write_text(_REPORT + _TOKEN.sub(with_report, path.read_text()))
    return blocks


def report(folder: Path, blocks: list[Block]) -> str:
    ran = set(map(int, re.findall(r"lua block (\d+)", (folder / "redis.log").read_text())))
    missed = defaultdict(list)
    for number, (name, line) in enumerate(blocks):
        if number not in ran:
            missed[name].append(str(line))
    lines = [f"{name:28} not run: {', '.join(numbers)}" for name, numbers in missed.items()]
    return "\n".join([*lines, f"Lua: {len(ran)} of {len(blocks)} blocks were run"])
