"""The history by hour, receipts that say where the time went, and advice on capacity."""

import json
import random
from contextlib import closing

import orjson
import pytest

from llm_server.policy.history import step_of
from llm_server.policy.shortage import gains
from llm_server.reports.explaining import WAITS
from llm_server.store.history import KEPT_HOURS, History
from llm_server.store.ledger import Ledger
from llm_server.telemetry.counters import HOURLY
from tests.support.client import script
from tests.support.clocked_queue import NOON, ClockedQueue
from tests.support.processes import ROOT, wait_for


def test_an_hour_says_who_waited_why_and_a_receipt_where_the_time_went(stack, member, background):
    server = stack.server(stack.engine(), slots=1)
    hog, ann = member(server, "hog"), member(server, "ann")
    first = background.submit(hog.chat, script(first=1.5), max_tokens=2000)
    server.wait_for_queue(1)
    assert ann.chat(script(first=0.5, pause=0.2, cached=3), stream=True).ok and first.result().ok
    assert ann.chat(model="no such model").status_code == 404

    receipt = ann.usage()["recent"][1]
    assert receipt["engine"] == "main" and receipt["cached_tokens"] == 3
    assert min(receipt["queued_ms"], receipt["reading_ms"], receipt["writing_ms"]) > 400
    assert "waiting for a free slot" in receipt["summary"] and "4 tokens" in receipt["summary"]
    assert "waiting for a free slot" in server.cli("request", receipt["id"]).stdout

    wait_for(lambda: len({row["model"] for row in server.admin("history")}) == 2)
    rows = server.admin("history")
    hour = next(row for row in reversed(rows) if row["model"] == "tiny")
    assert hour["users"][0]["user"] in ("hog", "ann") and "slots" in hour["wait_seconds"]
    assert any(row["refusals"] == {"model_not_found": 1} for row in rows)
    day, clock = hour["time"][:10], int(hour["time"][11:13])
    shown = server.cli("history", "--day", day, "--hour", clock).stdout
    assert "mostly for a free slot" in shown and "ann" in shown
    by_hour = json.loads(server.cli("usage", "--by", "hour,engine", "--json").stdout)
    assert (by_hour[-1]["hour"], by_hour[-1]["engine"]) == (f"{day} {clock:02}:00", "main")
    assert "nothing was short" in server.cli("capacity").stdout


@pytest.mark.slow
def test_agents_that_miss_the_cache_are_told_of_by_capacity_and_doctor(stack, member):
    engine = stack.engine("--context", 100_000, kv_tokens=60_000, cached=1, record=False)
    server = stack.server(engine)
    agents = [member(server) for _ in range(6)]
    for turn in range(4):
        for number, agent in enumerate(agents):
            assert agent.chat(f"{number} " + "word " * (30_000 + 200 * turn)).ok
    assert agents[0].usage()["recent"][0]["reread_tokens"] > 25_000
    wait_for(lambda: server.admin("capacity") and server.admin("capacity")[0]["short"] == "ram")
    assert 150_000 < server.admin("capacity")[0]["cache_tokens"] < 300_000
    assert "RAM was short" in server.cli("doctor", check=False).stdout


@pytest.fixture
def queue(shared_redis):
    with closing(ClockedQueue(shared_redis)) as queue:
        yield queue


def test_hours_are_packed_bounded_and_dropped_after_90_days(queue):
    store, chance, first = queue.queue.store, random.Random(1), NOON // 3600
    names = [f"{kind}:{step}" for kind in ("first_token", "speed") for step in range(-28, 40)]
    names += [f"lost:{step}" for step in range(60, 100)] + [f"wait:{one}" for one in WAITS]
    users = [chance.randbytes(8).hex() for _ in range(500)]
    names += [f"user_{kind}:{user}" for kind in ("gpu", "requests") for user in users]
    Ledger(store).add_counts({f"{HOURLY}{name}\tm": chance.uniform(1, 3000) for name in names})
    history = History(store)
    ((_, open_hour),) = history.between(first, first)
    history.pack(first + 1)
    ((_, packed),) = history.between(first, first)
    assert packed["m"]["wait:slots"] == round(open_hour["m"]["wait:slots"], 2)
    assert sum(name.startswith("user_gpu") for name in packed["m"]) == 10
    assert queue.redis.client.hstrlen(f"{queue.prefix}hours", first) < 2048
    queue.advance(3600 * (KEPT_HOURS + 1))
    Ledger(store).add_counts({f"{HOURLY}requests\tm": 1})
    history.pack(first + KEPT_HOURS + 2)
    assert [hour for hour, _ in history.between(first, first + KEPT_HOURS + 1)] == [
        first + KEPT_HOURS + 1
    ]


def test_an_engines_hits_in_ram_count_once_however_many_workers_tell_of_them(queue):
    history, hour = History(queue.queue.store), NOON // 3600
    for total in (500, 800, 800, 790, 1000, 30):  # one comes late, and the last after a restart
        history.note_ram_hits("one", "m", total)
    assert dict(history.between(hour, hour))[hour]["m"] == {"ram_hits": 530}


def test_receipts_are_kept_for_two_days_and_the_last_fifty_for_longer(queue):
    ledger = Ledger(queue.queue.store)

    def send(count):
        for _ in range(count):
            queue.end(name := queue.add("ann")[0])
        return name

    early = send(200)
    queue.advance(47 * 3600)
    send(200)
    assert ledger.count_receipts("ann") == 400 and ledger.find_receipt("ann", early)
    queue.advance(2 * 3600)
    send(16)
    assert ledger.count_receipts("ann") == 216
    queue.advance(3 * 86400)
    send(8)
    assert ledger.count_receipts("ann") == 50
    filler = orjson.dumps({"id": "x", "time": int(queue.now)})
    queue.redis.client.lpush(f"{queue.prefix}receipts:ann", *[filler] * 20_000)
    send(1)
    assert ledger.count_receipts("ann") == 20_000


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, []),
        ({"wait:own_limit": 9000}, []),
        ({"gpu:idle": 3000}, []),
        ({"wait:slots": 9000}, ["slots", "gpu"]),
        ({"wait:slots": 9000, "gpu:heavy": 2900}, ["gpu"]),
        ({"wait:cache": 9000, "gpu:heavy": 2900, f"lost:{step_of(10**6)}": 1500}, ["ram", "gpu"]),
        ({"wait:memory": 9000, "gpu:heavy": 2900, "lost_with_room": 1500}, ["gpu"]),
    ],
)
def test_what_is_short(more, expected):
    quiet = {"minutes": 60, "gpu:heavy": 600, "reading": 400, "writing": 1600, "pause": 5000}
    assert list(gains(quiet | more)) == expected


def test_the_page_words_waits_as_the_reports_do():
    page = (ROOT / "llm_server/web/site/static/lib/format.js").read_text()
    assert all(f'{cause}: "{words}"' in page for cause, words in WAITS.items())
