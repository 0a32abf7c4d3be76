"""The table of admin operations, and the accounts behind it, with a clock that the test moves."""

import inspect
import re
import signal
import subprocess
import sys

import pytest

from llm_server.accounts.own_keys import OwnKeys
from llm_server.accounts.roles import ROLES, VIEWER
from llm_server.admin.table import OPERATIONS
from llm_server.cli.main import commands
from llm_server.config.limits import Tier
from llm_server.protocol.errors import ApiError
from tests.support.processes import ROOT


@pytest.mark.parametrize("row", OPERATIONS.values(), ids=OPERATIONS)
def test_each_operation_names_a_role_and_fits_its_function(row, office):
    assert row.role in ROLES
    assert (row.role == VIEWER) == (row.audit is None), "what a viewer may do must only read"
    inspect.signature(row.function(office.parts)).bind(**{one.name: 0 for one in row.arguments})
    for role in ROLES[: ROLES.index(row.role)]:
        with pytest.raises(ApiError, match=f"A {role} may not"):
            office.admin.perform(row.name, {}, "test", role)


@pytest.mark.parametrize("row", [one for one in OPERATIONS.values() if one.command is not None])
def test_each_operation_has_its_command(row):
    command = commands
    for word in (row.command or row.name).split("/"):
        command = command.commands[word]
    assert command.help == row.summary
    assert {one.name for one in row.arguments if one.flags != []} <= {
        parameter.name for parameter in command.params
    }


def test_accounts_go_by_the_clock_that_they_are_given(office):
    office.do("keys/create", user="ann", expires="2d")
    office.do("users/ban", user="ann", until="1d")
    found = []
    for _ in range(3):
        found.append((office.do("users/list")[0]["status"], office.do("keys/list")[0]["status"]))
        office.now += 86401
    assert found == [("suspended", "active"), ("active", "active"), ("active", "expired")]
    for folder in ("accounts", "admin", "reports"):
        for path in (ROOT / "llm_server" / folder).glob("*.py"):
            assert not re.search(r"time\.time\(\)", path.read_text()), path


def own_keys(office, made):
    parts = office.parts
    key = parts.accounts.key(made["id"])
    return OwnKeys(parts.accounts, parts.ledger, parts.config, key, Tier(), parts.clock)


def test_a_front_ends_key_may_not_manage_keys(office):
    front_end = office.do("keys/create", user="webui", front_end=True)
    with pytest.raises(ApiError, match="cannot manage keys"):
        own_keys(office, front_end).perform("keys/create", {}, None)


def test_a_short_lived_key_may_not_replace_a_longer_lived_one(office):
    short, long = (office.do("keys/create", user="ann", expires=end) for end in ("1d", "9d"))
    with pytest.raises(ApiError, match="lasts longer"):
        own_keys(office, short).perform("keys/rotate", {"key": long["id"]}, None)
    assert own_keys(office, long).perform("keys/rotate", {"key": short["id"]}, None)["key"]


def test_signals_wait_during_a_handover_until_the_new_code_can_take_them(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import os, signal, time, types\n"
        "from llm_server.launch.reload import handover\n"
        "if handover.HANDOVER_VARIABLE in os.environ:\n"
        "    for number in handover.SIGNALS: os.kill(os.getpid(), number)\n"
        "    raise SystemExit(print(*sorted(map(int, signal.sigpending()))))\n"
        "handover._try_new_code = bool\n"
        "handover.hand_over(type('Handover', (dict,), {'fds': []})(), bool)\n"
    )
    said = subprocess.check_output([sys.executable, program], text=True, cwd=ROOT)
    assert list(map(int, said.split())) == [signal.SIGHUP, signal.SIGINT, signal.SIGTERM]


def test_revoking_a_key_names_those_that_it_made_and_how_to_end_them(office):
    first = office.do("keys/create", user="ann")
    second = own_keys(office, first).perform("keys/create", {"label": "editor"}, None)["key"]
    notice = office.do("keys/revoke", key=first["id"])["notice"]
    assert "editor" in notice and f"keys revoke {first['id']} --leaked" in notice
    assert office.caller(second)
    office.do("keys/revoke", key=first["id"], leaked=True)
    assert not office.caller(second)
