import dataclasses
import json
import time
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from llm_server.config.settings import from_document
from tests.support.policy import chat
from tests.support.spec import DATA


@pytest.mark.parametrize("release", ["released-names.json", "released-names-cb225fe.json"])
def test_every_name_of_a_release_can_still_be_imported(release):
    missing = []
    for module, names in json.loads((DATA / release).read_text()).items():
        for name in names:
            try:
                resolve_name(f"{module}:{name}")
            except (AttributeError, ImportError):
                missing.append(f"{module}:{name}")
    assert missing == []


def test_an_old_name_is_the_new_thing_itself():
    from llm_server.worker.node import Node

    from llm_server.runtime.process import Process
    from llm_server.worker import node

    assert Node is node.Node is Process
    assert {"Node", "shutting_down"} <= set(node.__all__)
    with pytest.raises(ImportError):
        from llm_server.worker.node import Nothing  # noqa: F401


def test_a_renamed_attribute_keeps_its_old_name_as_an_argument_too():
    from llm_server.store.queue import TicketSpec

    ticket = TicketSpec("id", "user", "key", None, "m", "m", 1, 2, 3, slots=3, limits={})
    assert ticket.slots == ticket.width == 3
    assert dataclasses.replace(ticket, slots=2).width == 2


def test_the_old_turn_still_completes_a_receipt_that_is_a_dict():
    from llm_server.worker.turn import Turn

    from llm_server.engines.control import Cancellation
    from llm_server.store.queue import TicketSpec

    outcome, stored = chat(), []
    tickets = SimpleNamespace(settle=lambda *arguments: stored.append(json.loads(arguments[2])))
    node = SimpleNamespace(tickets=tickets, config=from_document({"data_dir": ""}))
    spec = TicketSpec("id", "user", "key", None, "m", "m", 1, 2, 1, 1, {})
    receipt = {"id": "id"}
    Turn(node, outcome.plan, spec, Cancellation()).settle(None, receipt)
    assert stored == [receipt] and receipt["prompt_tokens"] == 0


def test_a_function_that_read_the_clock_still_does_under_its_old_name():
    from llm_server.admin.values import future_time

    assert abs(future_time("1d", "until") - time.time() - 86400) < 5


def test_classes_that_were_split_still_work_whole(office):
    from llm_server.admin.audit_words import in_words
    from llm_server.admin.keys import Keys
    from llm_server.admin.reports import Reports
    from llm_server.web.callers import Authenticator

    from llm_server.store.queue import Queue

    books = office.parts.accounts, office.parts.ledger
    assert Keys(*books, office.config).import_csv("user\nann")[0]["user"] == "ann"
    reports = Reports(*books, Queue(office.store), office.config)
    assert reports.usage(7, "ann") == reports.queue() == reports.engines() == []
    assert in_words({"action": "users/ban", "details": {"user": "ann"}}) == "banned ann"
    assert Authenticator(node=office)._process is office
