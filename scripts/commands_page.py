"""Writes docs/commands.md from the code: `python scripts/commands_page.py`."""

from collections.abc import Iterator
from pathlib import Path

import click

from llm_server.cli.main import commands

PAGE = Path(__file__).resolve().parent.parent / "docs" / "commands.md"
COMMON = ("--config", "--json", "--csv")
# tests/unit/test_docs.py checks these against those that the code reads.
VARIABLES = {
    "LLM_SERVER_CONFIG": "The config file, if `--config` names none",
    "LLM_SERVER_VLLM_PYTHON": "A Python that has vLLM, for engines with no `launch.python`",
    "LLM_SERVER_PETALS_PYTHON": "Likewise, one that has Petals",
    "CUDA_VISIBLE_DEVICES": "The cards that we may use",
    "HF_TOKEN": "For private or gated models on the Hugging Face hub",
    "HF_ENDPOINT": "A mirror of that hub",
    "HF_HUB_OFFLINE": "If set, we look for a model's files only on the disk",
    "VLLM_USE_MODELSCOPE": "Likewise, since vLLM then gets its models elsewhere",
    "SUDO_USER": "The name under which a command appears in the audit trail",
}
OPENING = """# Commands and environment variables

`scripts/commands_page.py` makes this page from the code.

Each command has `--help`, which explains its options, and takes `--config FILE`. Listings take `--json` and `--csv`.
`llm-server --version` prints the release. In a checkout, the command is `.venv/bin/llm-server`.
"""  # noqa: E501


def rows(group: click.Group, path: str = "") -> Iterator[str]:
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from rows(command, f"{path}{name} ")
            continue
        arguments = [one for one in command.params if isinstance(one, click.Argument)]
        options = [name for one in command.params if one not in arguments for name in one.opts]
        usage = " ".join([path + name, *(one.human_readable_name for one in arguments)])
        shown = " ".join(f"`{one}`" for one in options if one[1] == "-" and one not in COMMON)
        yield f"| `{usage}` | {command.get_short_help_str(200)} | {shown} |"


def page() -> str:
    variables = [f"| `{name}` | {meaning} |" for name, meaning in VARIABLES.items()]
    lines = [OPENING, "| `llm-server` | does | options |", "|---|---|---|", *rows(commands)]
    lines += ["", "## Environment variables", "", "| name | meaning |", "|---|---|", *variables]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
