import time
from threading import get_native_id as _thread_id

import gevent
import pytest
from gevent.event import Event

from llm_server.accounts.who import Who
from llm_server.config.settings import HttpSettings
from llm_server.protocol.errors import ApiError
from llm_server.web.server.bodies import BodyBudget


def test_the_process_has_a_budget_for_all_users_together():
    budget = BodyBudget()
    settings = HttpSettings(max_body_bytes=10, user_body_bytes=10, process_body_bytes=25)
    for user in ("ann", "bob"):
        budget.take(Who.member(user), 10, settings)
    with pytest.raises(ApiError) as caught:
        budget.take(Who.member("cai"), 10, settings)
    assert caught.value.status == 503
    budget.give_back(Who.member("ann"), 10)
    budget.take(Who.member("cai"), 10, settings)


def test_a_user_whose_body_was_slow_to_parse_rests_and_others_do_not(monkeypatch):
    clock = {"wall": 0.0, "processor": 0.0}
    monkeypatch.setattr(time, "monotonic", lambda: clock["wall"])
    monkeypatch.setattr(time, "process_time", lambda: clock["processor"])
    monkeypatch.setattr(gevent, "sleep", lambda rest: clock.update(wall=clock["wall"] + rest))
    budget, started = BodyBudget(), []
    for user, seconds in (("ann", 0.5), ("bob", 0), ("ann", 0)):
        with budget.paced(Who.member(user)):
            started.append(clock["wall"])
            clock["processor"] += seconds
    assert started == [0, 0, 2]


def test_few_large_bodies_are_parsed_at_a_time_and_small_ones_do_not_wait_for_them():
    budget, parsing, may_end = BodyBudget(), [], Event()

    def parse(user, is_large):
        with budget.paced(Who.member(user), is_large):
            parsing.append(user)
            may_end.wait()

    tasks = [gevent.spawn(parse, user, user != "s") for user in "abcdes"]
    gevent.idle()
    assert parsing == list("abcs")
    may_end.set()
    gevent.joinall(tasks, raise_error=True)
    assert parsing == list("abcsde")


def test_a_users_large_bodies_skip_the_thread_only_while_they_prove_quick(monkeypatch):
    budget, loop, now = BodyBudget(), _thread_id(), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def runs_in_the_loop(size=500_000, seconds=0.0):
        def work():
            until = time.thread_time() + seconds
            while time.thread_time() < until:
                pass
            return _thread_id()

        now[0] += 2
        return budget.compute(size, work, user="ann") == loop

    assert [runs_in_the_loop(), runs_in_the_loop(), runs_in_the_loop(10**6)] == [False, True, False]
    assert [runs_in_the_loop(seconds=0.05), runs_in_the_loop()] == [True, False]
    now[0] += 3600
    assert runs_in_the_loop()
