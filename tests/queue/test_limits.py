import pytest


def refused(queue, user="ann", **fields):
    refusal = queue.ask(user, **fields)[1].refused
    return refusal and (refusal.cause, refusal.wait / 1000)


def test_there_is_no_double_burst_at_a_minutes_edge_and_the_wait_is_true(make_queue):
    queue, limits = make_queue(), {"requests_per_minute": 3}
    queue.advance(59)
    queue.add("ann", 3, limits=limits)
    queue.advance(2)
    assert refused(queue, limits=limits) == ("requests_per_minute", 58)
    queue.advance(57.5)
    assert refused(queue, limits=limits) == ("requests_per_minute", 0.5)
    queue.advance(0.5)
    assert [bool(refused(queue, limits=limits)) for _ in range(4)] == [False, False, False, True]


def test_a_minutes_tokens_are_reserved_and_settled_and_never_cut_a_reply(make_queue):
    queue, limits = make_queue(), {"tokens_per_minute": 1000}
    first, _ = queue.ask("ann", 100, 500, limits=limits)
    assert queue.ask("ann", 100, 500, limits=limits)[1].output == 500
    assert refused(queue, limits=limits) == ("minute_tokens_held", 1)
    assert queue.end(first, completion=50)["tokens"][:2] == [1000, 250]
    queue.serve(1)
    assert refused(queue, prompt=500, limits=limits) == ("tokens_per_minute", 60)


def test_the_minute_reserves_only_a_usual_reply_and_the_day_lowers_the_output(make_queue):
    queue, limits = make_queue(), {"tokens_per_minute": 10_000, "tokens_per_day": 50_000}
    admissions = [queue.ask("ann", 100, 32_000, limits=limits)[1] for _ in range(2)]
    assert [one.output for one in admissions] == [32_000, 17_800]
    assert admissions[1].left["tokens"][1] == 10_000 - 2 * 1100


@pytest.mark.parametrize(
    ("end", "requests", "tokens"), [("failed", 5, 1000), ("refused", 4, 1000), ("aborted", 4, 985)]
)
def test_only_work_that_was_done_is_paid_for(make_queue, end, requests, tokens):
    queue = make_queue()
    ticket, _ = queue.ask("ann", limits={"requests_per_minute": 5, "tokens_per_day": 1000})
    left = queue.end(ticket, end, completion=5)
    assert (left["requests"][1], left["day"][1]) == (requests, tokens)


def test_a_day_ends_at_midnight_and_debt_counts(make_queue):
    queue, limits = make_queue(), {"tokens_per_day": 100}
    queue.end(queue.add("ann", limits=limits)[0], completion=500)
    assert refused(queue, limits=limits) == ("tokens_per_day", 43200)
    assert queue.ask("ann", limits=limits, options={"over_quota": "idle"})[1].lane == "idle"
    queue.advance(43200)
    assert refused(queue, limits=limits) is None


@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day"])
def test_what_can_never_fit_is_told_so(make_queue, limit):
    assert refused(make_queue(), prompt=100, limits={limit: 100}) == (f"never_{limit}", 0)


def test_a_full_line_refuses_without_spending(make_queue):
    queue, limits = make_queue(), {"concurrent": 1, "queued": 2, "requests_per_minute": 9}
    queue.add("ann", 3, limits=limits)
    admission = queue.ask("ann", limits=limits)[1]
    assert (admission.refused.cause, admission.left["requests"][1]) == ("queued", 6)
    assert len(queue.running) == 1
    assert refused(queue, "bob", options={"max_size": 0}) is None  # it does not have to wait


def test_a_keys_limits_bind_that_key_and_the_users_bind_all(make_queue):
    queue, limits = make_queue(), {"requests_per_minute": 3}
    tight = {"key": "bot", "key_limits": {"requests_per_minute": 2, "concurrent": 1}}
    running, _ = queue.add("ann", 2, limits=limits, **tight)
    assert refused(queue, limits=limits, **tight)
    (other,) = queue.add("ann", limits=limits)
    assert list(queue.running) == [running, other]
    assert refused(queue, limits=limits)


def test_scripts_that_are_sent_twice_act_once(make_queue):
    queue = make_queue()
    ticket, _ = queue.ask("ann", limits={"requests_per_minute": 5})
    spec = queue.tickets[ticket]
    assert queue.queue.admit(spec, 10).left["requests"][1] == 4
    assert queue.end(ticket)
    queue.queue.restore(spec, "one")
    queue.tickets[ticket] = spec
    assert queue.end(ticket) is None


def test_a_day_that_running_requests_hold_leads_to_the_idle_lane_too(make_queue):
    queue, limits = make_queue(), {"tokens_per_day": 30}
    queue.add("ann", limits=limits)
    assert refused(queue, limits=limits)[0] == "tokens_held"
    assert queue.ask("ann", limits=limits, options={"over_quota": "idle"})[1].lane == "idle"


def test_a_request_that_spans_midnight_counts_on_the_new_day(make_queue):
    queue, limits = make_queue(), {"tokens_per_day": 1000}
    queue.end(queue.add("ann", limits=limits)[0], completion=300)
    (ticket,) = queue.add("ann", output=500, limits=limits)
    queue.advance(43200)
    assert queue.ask("ann", 10, 900, limits=limits)[1].output == 480
    assert queue.end(ticket, completion=90)["day"][1] == 1000 - 100 - 490


def test_a_refusal_says_what_is_needed_and_what_is_left(make_queue):
    queue, limits = make_queue(), {"tokens_per_day": 3000}
    queue.end(queue.add("ann", limits=limits)[0], completion=805)
    refusal = queue.ask("ann", 2500, limits=limits)[1].refused
    assert (refusal.cause, refusal.needed, refusal.left) == ("tokens_per_day", 2516, 2185)


def test_the_idle_lane_has_a_day_of_its_own(make_queue):
    queue, limits = make_queue(), {"tokens_per_day": 50, "idle_tokens_per_day": 100}
    ticket, admission = queue.ask("ann", 10, 500, limits=limits, lane="idle")
    left = queue.end(ticket)
    assert (admission.output, left["idle_day"][1], left["day"][1]) == (90, 0, 50)
    assert refused(queue, limits=limits, lane="idle")[0] == "idle_tokens_per_day"
    assert refused(queue, limits=limits) is None


def test_an_idle_lane_that_is_switched_off_takes_nothing(make_queue):
    queue, limits = make_queue(), {"tokens_per_day": 5, "idle_tokens_per_day": 0}
    assert refused(queue, limits=limits, lane="idle")[0] == "idle_lane_off"
    over = refused(queue, limits=limits, options={"over_quota": "idle"})
    assert over[0] == "never_tokens_per_day"


@pytest.mark.parametrize("limit", ["tokens_per_day", "tokens_per_minute"])
@pytest.mark.parametrize("way", [{"lane": "idle"}, {"options": {"over_quota": "idle"}}])
def test_a_keys_own_limit_holds_in_the_idle_lane(make_queue, limit, way):
    queue, key = make_queue(), {"key_limits": {limit: 100}, **way}
    ticket, admission = queue.ask("ann", 10, 10_000, **key)
    assert admission.output == (90 if limit == "tokens_per_day" else 10_000)
    queue.end(ticket)
    assert refused(queue, **key)[0] == limit


def test_a_backlog_in_the_idle_lane_is_in_nobodys_way(make_queue):
    queue, limits = make_queue(slots=8), {"concurrent": 4, "queued": 3}
    options = {"limits": limits, "options": {"max_size": 3}}
    queue.add("ann", 7, lane="idle", **options)
    assert refused(queue, lane="idle", **options)[0] == "queued"
    assert all(ticket in queue.running for ticket in queue.add("ann", 4, **options))
    assert [refused(queue, user, **options) for user in ("ann", "bob")] == [None, None]
