"""A report stays true when a request ends while it is being read."""

import itertools
import time

import pytest

from llm_server.reports import profiles as profiles_module
from llm_server.reports.profiles import Profiles
from llm_server.store.accounts import Accounts, User
from llm_server.store.connection import Pipeline

ANN = User("ann", "default", 0)
LIMITS = {"tokens_per_day": 1000}


@pytest.fixture
def ending_during(make_queue, monkeypatch):
    """`read`'s results, with the request ending before its first Redis command, its second, ..."""

    def read_once(read, moment):
        queue = make_queue()
        queue.advance(int(time.time()) - queue.now)  # a report finds past days by Redis's clock
        Accounts(queue.stores[0]).write(ANN, [], "")
        (ticket,) = queue.add(ANN.id, prompt=10, output=500, limits=LIMITS)
        send, sent = Pipeline.send, itertools.count()

        def interrupted(self, command):
            if next(sent) == moment:
                queue.end(ticket, "aborted", completion=5)
            return send(self, command)

        with monkeypatch.context() as patch:
            patch.setattr(Pipeline, "send", interrupted)
            result = read(Profiles(queue.stores[0], queue.queue, None), ticket)
        return result, ticket not in queue.tickets

    def results(read):
        for moment in itertools.count():
            result, has_ended = read_once(read, moment)
            yield result
            if not has_ended:
                return

    return results


def test_a_usage_report_is_of_one_moment(ending_during):
    reports = ending_during(lambda profiles, _: profiles.usage(ANN.id, ANN.id, LIMITS, None, ()))
    seen = {
        (
            report["running"],
            report["remaining"]["tokens_per_day"]["remaining"],
            report["today"]["charged_tokens"],
            sum(day["charged_tokens"] for day in report["days"]),
            len(report["recent"]),
        )
        for report in reports
    }
    assert seen == {(1, 490, 0, 0, 0), (0, 985, 15, 15, 1)}


def test_a_request_is_found_running_or_by_its_receipt(ending_during, monkeypatch):
    # The clocked queue's ids are simpler than the server's.
    monkeypatch.setattr(profiles_module, "request_id_in", str)
    monkeypatch.setattr(profiles_module, "tagged", lambda wanted, *_: wanted)
    found = ending_during(lambda profiles, ticket: profiles.request(ticket))
    assert {one.get("outcome") for one in found} == {"running", "aborted"}
