import time

import gevent
import pytest

from llm_server.accounts.who import Who
from llm_server.protocol.errors import ApiError
from llm_server.web.server.bodies import BodyBudget
from llm_server.web.server.brakes import Brake, BrakedError
from llm_server.web.server.memory_budget import USER_REPLY_BYTES


@pytest.fixture
def pauses(monkeypatch):
    """The clock stands still, as it does for requests that arrive together."""
    made = []
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    monkeypatch.setattr(gevent, "sleep", made.append)
    return made


def test_after_a_burst_a_sender_is_spaced_out_and_then_refused(pauses):
    brake = Brake("things", per_second=1, burst=3)
    assert [brake.pace("ann") for _ in range(9)] == [False] * 4 + [True] * 5
    assert pauses == [1, 2, 3, 4, 5]
    with pytest.raises(BrakedError):
        brake.pace("ann")
    assert not brake.pace("bob")


def test_a_request_that_waited_and_was_served_does_not_count(pauses):
    brake = Brake("things", per_second=1, burst=0)
    brake.count("ann")
    for _ in range(3):
        brake.wait("ann")
        brake.forgive("ann")
    assert pauses == [1, 1, 1]


def test_a_users_large_replies_take_turns():
    budget, ann = BodyBudget(), Who.member("ann")
    for user in (ann, Who.member("bob")):
        budget.await_reply_room(user, 2 * USER_REPLY_BYTES, 0)
    with pytest.raises(ApiError, match="too large"):
        budget.await_reply_room(ann, 1, 0)
    gevent.spawn_later(0.05, budget.free_reply_room, ann, 2 * USER_REPLY_BYTES)
    budget.await_reply_room(ann, 1, 30)
