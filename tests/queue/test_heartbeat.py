"""What heartbeats mend, and what the queue learns."""

from contextlib import closing

import pytest

from llm_server.engines.control import Cancellation
from llm_server.policy.costs import FIXED_PRICES
from llm_server.scheduling.tickets import Ticket, Tickets
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Settlement, TicketSpec
from llm_server.telemetry.counters import Counters


def test_a_heartbeat_charges_a_reply_that_runs_long(make_queue):
    queue = make_queue()
    (ticket,) = queue.add("ann", output=9000)
    queue.queue.heartbeat({ticket: 3000})
    assert queue.record(ticket)["service"] == pytest.approx(FIXED_PRICES.seconds(10, 0, 3000))


def test_after_redis_was_away_nobody_is_reaped_at_once(make_queue):
    queue = make_queue()
    other = queue.process()
    (ticket,) = queue.add("ann", via=other)
    other.heartbeat({ticket: 0})
    used = []
    for seconds in (30, 1, 1):
        queue.advance(seconds)
        queue.queue.heartbeat({})
        used.append(queue.pool["engines"]["one"]["used"])
    assert used == [1, 1, 0]


def test_a_retry_avoids_the_engine_that_failed(make_queue):
    queue = make_queue(engines=("one", "two"))
    (ticket,) = queue.add("ann")
    failed = queue.running[ticket]
    queue.queue.requeue(ticket, 1)
    assert queue.running[ticket] != failed


def test_the_token_rate_is_learned_and_bounded(make_queue):
    queue = make_queue()
    (ticket,) = queue.add("ann", output=500)
    queue.advance(2)
    queue.end(ticket)
    assert queue.ask("ann")[1].token_rate == 250
    queue.end(queue.add("ann", output=10**7)[0])
    assert queue.ask("ann")[1].token_rate == 10_000


@pytest.mark.parametrize(("output", "in_advance"), [(20, 20), (4000, 256)])
def test_a_grant_charges_the_start_of_the_reply_in_advance(make_queue, output, in_advance):
    queue = make_queue()
    charged = queue.record(queue.add("ann", output=output)[0])["service"]
    assert charged == pytest.approx(FIXED_PRICES.seconds(10, 0, in_advance))


@pytest.fixture
def running(make_queue):
    """A process's own tickets, with one that has its grant."""
    queue = make_queue(slots=1)
    with closing(Store(queue.redis.url, queue.prefix, clock_key=f"{queue.prefix}clock")) as store:
        tickets = Tickets(store)
        spec = TicketSpec("id", "ann", "ann", None, "m", "m", 10, 20, 1, 1, {}, size=10)
        ticket = tickets.live["id"] = Ticket(spec, Cancellation())
        ticket.admitted = bool(tickets.queue.admit(spec, 10))
        yield queue, tickets, ticket


def test_a_lost_requeue_is_sent_again(running, monkeypatch):
    _, tickets, ticket = running
    with monkeypatch.context() as patch:
        patch.setattr(tickets.queue, "requeue", lambda *_: None)  # as when a failover loses it
        tickets.requeue(ticket)
    assert ticket.grant is None
    tickets.heartbeat()
    assert ticket.grant.attempt == 1


def test_a_late_message_about_an_earlier_grant_starts_nothing(running):
    queue, tickets, ticket = running
    queue.publish("one", 1, up=False)
    tickets.requeue(ticket)
    tickets.grant("id", "0 one")
    assert ticket.grant is None


def losing_one_answer(monkeypatch, owner, name):
    send = getattr(owner, name)

    def lossy(*arguments):
        monkeypatch.undo()
        send(*arguments)
        raise StoreUnavailableError("stalled")

    monkeypatch.setattr(owner, name, lossy)


def test_a_settlement_whose_answer_was_lost_is_booked_once(running, monkeypatch):
    queue, tickets, ticket = running
    losing_one_answer(monkeypatch, tickets.queue, "settle")
    tickets.settle(ticket, Settlement("id", "aborted", 10, 5, charged=15), b"{}")
    for _ in range(55):
        queue.end(queue.add("ann")[0], "failed")
    tickets.heartbeat()
    usage = queue.redis.client.hget(f"{queue.prefix}usage:20000:ann", "requests ann m")
    assert (usage, len(tickets)) == (b"1", 0)


def test_counts_whose_answer_was_lost_are_added_once(make_queue, monkeypatch):
    ledger = Ledger(make_queue().stores[0])
    counters = Counters(ledger)
    losing_one_answer(monkeypatch, ledger, "add_counts")
    for _ in range(2):
        counters.add("requests")
        counters.flush()
    assert ledger.counts() == {"requests": 2}


@pytest.mark.slow
def test_thousands_of_lost_tickets_are_dropped_at_once(make_queue):
    """They are more than one command of a script can name."""
    queue = make_queue(slots=1)
    for number in range(9):
        queue.add(f"user{number}", 1000)
    queue.queue.heartbeat({})
    assert not queue.redis.client.exists(f"{queue.prefix}tickets")
