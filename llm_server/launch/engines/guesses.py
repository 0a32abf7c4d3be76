"""The flags that we add to a launched vLLM unasked, and which to give up if it fails. No I/O.

A *guess* is a group of such flags. The operator's own flag always wins over one, and the engine
can serve without any.
"""

import json
import re
from collections.abc import Collection

from llm_server.config.engine_settings import Launch
from llm_server.launch.engines.families import ModelTraits
from llm_server.policy.launch_status import PACER, RAM_CACHE

TOOLS, REASONING, IMAGES = "tool calls", "reasoning", "bounds on images"
MOST_IMAGE_PIXELS = 2**21  # holds a screenshot of 1920 x 1080; about 2,000 tokens on Qwen

_BLAMED_BY = {
    RAM_CACHE: r"(?i)offload|/dev/shm|kv.?(transfer|connector)",
    REASONING: r"(?i)reasoning.?parser|think",
    TOOLS: r"(?i)tool.?(call.?)?parser|tool.call",
    IMAGES: r"max_pixels|mm.processor|limit.mm",
    PACER: r"scheduler.cls|pacer|Scheduler",
}
_NETWORK = re.compile(
    r"(Read|Connect)Timeout|HTTPS?ConnectionPool|HfHubHTTPError|LocalEntryNotFoundError|ConnectError"
    r"|RemoteProtocolError|IncompleteRead|name resolution|couldn't connect to|read operation timed"
)
_MAMBA_BLOCKS = re.compile(r"exceeds available Mamba cache blocks \((\d+)\)")


def guesses_for(model: ModelTraits, launch: Launch) -> dict[str, list[str]]:
    """The guesses that suit this model, as flags by name. The pacer's come from pacing.py."""
    guesses: dict[str, list[str]] = {}
    if launch.values_of("--config") is not None:  # our flags would win over that file's
        return guesses
    if model.tool_parser and launch.values_of("--tool-call-parser") is None:
        guesses[TOOLS] = ["--enable-auto-tool-choice", "--tool-call-parser", model.tool_parser]
    if model.reasoning_parser and launch.values_of("--reasoning-parser") is None:
        guesses[REASONING] = ["--reasoning-parser", model.reasoning_parser]
    bounds = {}
    if model.sees_images and model.model_type.startswith(("qwen", "gemma4")):
        bounds["--limit-mm-per-prompt"] = {"video": 0}  # we take none, and one must fit a step
    if model.sees_images and model.model_type.startswith("qwen"):
        bounds["--mm-processor-kwargs"] = {"max_pixels": MOST_IMAGE_PIXELS}
    for flag, value in bounds.items():
        if not any(word.replace("_", "-").startswith(flag) for word in launch.args):
            guesses.setdefault(IMAGES, []).extend([flag, json.dumps(value)])
    return guesses


def is_passing(cause: str) -> bool:
    """Whether a start failed on the network, which no flag is to blame for."""
    return bool(_NETWORK.search(cause))


def is_unexplained(names: Collection[str], cause: str) -> bool:
    """Whether the cause points to none of these guesses. The same command then gets another try."""
    return not any(re.search(_BLAMED_BY[name], cause) for name in names)


def suspects(
    in_use: Collection[str], has_served_with: Collection[str], cause: str, was_killed: bool
) -> list[str]:
    """The guesses that a failed start may be blamed on: those that have not served yet.

    The cache in RAM is made anew at each start, so it can fail where it once worked.
    """
    may_be_ram = was_killed or re.search(_BLAMED_BY[RAM_CACHE], cause)
    return [
        name for name in in_use if name not in has_served_with or (name == RAM_CACHE and may_be_ram)
    ]


def to_give_up(in_use: Collection[str], cause: str, has_remedy: bool) -> list[str]:
    """The guesses that the next start goes without, after one that failed with this cause."""
    blamed = [name for name in in_use if re.search(_BLAMED_BY[name], cause)]
    if RAM_CACHE in in_use and (RAM_CACHE in blamed or not blamed):
        return [RAM_CACHE]  # whatever the cause seems to be: it takes memory, and changes much
    if has_remedy and not cause.count("error: argument"):
        return []
    # With no hint, the pacer is the last to go, since it matters most.
    others = [] if has_remedy else [name for name in in_use if name != PACER] or list(in_use)
    return blamed[:1] or others


def most_sequences(cause: str) -> int | None:
    """The highest --max-num-seqs that vLLM allows, if its start failed for that reason.

    A model with Mamba layers needs one cache block for each sequence that it may run, and vLLM's
    error says how many blocks there are.
    """
    found = _MAMBA_BLOCKS.search(cause)
    return int(found[1]) if found else None
