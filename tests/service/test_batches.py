"""The Files and Batch routes, as members use them."""

import json
import stat
import time
from pathlib import Path

import openai
import pytest

from llm_server.batches.runner import AT_ONCE
from tests.support.batches import (
    charged,
    done,
    ended,
    line,
    lines,
    results,
    start,
    state,
    upload,
    used,
)
from tests.support.client import CHAT, Client, chat_body, error_of, samples, script
from tests.support.processes import wait_for

TIERS = {
    "default": {"requests_per_minute": 3, "concurrent": 1, "queued": 1, "max_output_tokens": 100},
    "small": {"idle_tokens_per_day": 100, "max_output_tokens": 4},
    "narrow": {"models": ["tiny"]},
}
SLOW = chat_body(script(pause=0.05))


@pytest.fixture(scope="module")
def engine(module_stack):
    return module_stack.engine()


@pytest.fixture(scope="module")
def server(module_stack, engine):
    embedder = module_stack.engine("--model", "embedder", "--embed")
    engines = {"main": {"url": engine.url, "slots": 8}, "embed": {"url": embedder.url}}
    server = module_stack.server(engines=engines, tiers=TIERS, batches={"user_bytes": "1M"})
    server.wait_for_engines("up", "up")
    return server


def folder_of(server):
    return Path(server.settings.data_dir) / "batches"


def test_the_sdk_hands_in_a_file_and_collects_the_results(server, engine, member):
    client = member(server, "ann")
    sdk = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=client.key, _strict_response_validation=True
    )
    engine.set()  # resets its peak
    body = chat_body(script(pause=0.03, say=["a\u2028b", "\x85"]))
    file = sdk.files.create(file=lines(40, body).encode(), purpose="batch")
    assert sdk.files.wait_for_processing(file.id).bytes == len(lines(40, body))
    made = sdk.batches.create(
        input_file_id=file.id, endpoint=CHAT, completion_window="24h", metadata={"a": "b"}
    )
    assert made.request_counts.completed == 0
    assert sdk.files.delete(file.id).deleted
    output, errors = results(client, ended(client, made.id))
    assert (len(output), errors) == (40, [])
    batch = sdk.batches.retrieve(made.id)
    assert (batch.status, batch.metadata, batch.usage.output_tokens) == (
        "completed",
        {"a": "b"},
        80,
    )
    assert [one.id for one in sdk.files.list()] == [batch.output_file_id]
    assert charged(server, "ann") == used(output)
    assert engine.state()["peak"] > 4, "alone, it fills the engine, whatever `concurrent` is"
    assert client.chat().ok, "its lines are no requests of this minute"
    assert made.id in server.cli("batches", "list").stdout
    assert not any(stat.S_IMODE(one.stat().st_mode) & 0o077 for one in folder_of(server).rglob("*"))
    wait_for(
        lambda: samples(member(server, admin=True)).get(("batch_lines_total", "output"), 0) >= 40
    )


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        ("/v1/completions", {"prompt": "Once", "stream": True}, "text_completion"),
        ("/v1/responses", {"input": "Hi", "extra_body": {"max_output_tokens": 2}}, "response"),
        ("/v1/embeddings", {"input": ["a", "b"]}, "list"),
    ],
)
def test_each_endpoint(server, member, url, body, kind):
    client = member(server)
    (one,), _ = results(client, ended(client, start(client, line(7, body, url), url)))
    assert (one["custom_id"], one["response"]["body"]["object"], one["error"]) == (7, kind, None)


def test_files_as_people_save_them_and_bad_lines(server, member):
    client = member(server, tier="narrow")
    bodies = [
        chat_body(),
        chat_body(temperature=99),
        chat_body(model="embedder"),
        chat_body(script(status=500)),
    ]
    text = "\ufeff" + "\r\n\r\n".join(line(str(at), body) for at, body in enumerate(bodies))
    output, errors = results(client, ended(client, start(client, text.encode())))
    assert [one["custom_id"] for one in output] == ["0"]
    told = {one["custom_id"]: one["response"] for one in errors}
    assert [told[at]["status_code"] for at in "12"] == [400, 404] and told["3"][
        "status_code"
    ] >= 500
    assert told["1"]["body"]["error"]["param"] == "temperature"


def test_a_bad_file_fails_with_its_lines_and_causes(server, member):
    client = member(server)
    text = "\n".join([line("a"), "", "{oops", line("a"), line("b", url="/v1/embeddings"), "[]"])
    shown = ended(client, start(client, text))
    assert shown["status"] == "failed"
    assert [(one["line"], one["code"]) for one in shown["errors"]["data"]] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "mismatched_endpoint"),
        (6, "invalid_request"),
    ]
    for text, words in (("\n", "no requests"), (line("a").encode() + b"\xe9", "UTF-8")):
        assert words in ended(client, start(client, text))["errors"]["data"][0]["message"]


def test_only_the_owner_sees_a_file_or_a_batch(server, member):
    key = server.key("webui", people_tier="default")
    ann, bob = (Client(server.url, key, {"X-OpenWebUI-User-Id": name}) for name in ("ann", "bob"))
    shown = ended(ann, start(ann, lines(1)))
    file, batch = f"/v1/files/{shown['output_file_id']}", f"/v1/batches/{shown['id']}"
    for other in (bob, member(server), member(server, admin=True)):
        calls = [
            ("GET", file),
            ("GET", f"{file}/content"),
            ("DELETE", file),
            ("GET", batch),
            ("POST", f"{batch}/cancel"),
        ]
        assert [other.request(*call).status_code for call in calls] == [404] * 5
        assert (
            other.get("/v1/files").json()["data"] == other.get("/v1/batches").json()["data"] == []
        )
        stolen = {"input_file_id": shown["input_file_id"], "endpoint": CHAT}
        assert other.post("/v1/batches", stolen).status_code == 404
    assert ann.get(file).ok and ann.get("/v1/files/..%2f..%2fsecret").status_code == 404


def test_uploads_are_bounded_and_may_be_chunked(server, member):
    client = member(server)
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    tail = b'\r\n--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b--\r\n'

    def chunked(*pieces):
        kind = {"Content-Type": "multipart/form-data; boundary=b"}
        return client.request("POST", "/v1/files", kind, data=iter(pieces))

    first = chunked(head, *[b"x" * 100_000] * 6, tail).json()
    assert first["bytes"] == 600_000
    assert error_of(chunked(head, b"x" * 600_000, tail), 400)["code"] == "storage_full"
    assert error_of(chunked(head, b"cut off"), 400)
    assert (
        error_of(chunked(head, b"x", tail.replace(b"batch", b"vision")), 400)["param"] == "purpose"
    )
    assert [one["id"] for one in client.get("/v1/files").json()["data"]] == [first["id"]]
    client.request("DELETE", f"/v1/files/{first['id']}")
    assert upload(client, "x" * 600_000).ok


def test_a_cancel_answers_every_line_once(server, member):
    client = member(server, "cai")
    batch, behind = start(client, lines(500, SLOW)), start(client, lines(3))
    wait_for(lambda: done(client, batch) and state(client, batch)["expected_end_at"])
    assert not done(client, behind), "one owner's batches take turns"
    assert client.post(f"/v1/batches/{batch}/cancel", b"").json()["cancelling_at"]
    output, errors = results(client, shown := ended(client, batch))
    assert shown["status"] == "cancelled" and {one["error"]["code"] for one in errors} == {
        "batch_cancelled"
    }
    output += results(client, ended(client, behind))[0]
    assert charged(server, "cai") == used(output)
    assert client.post(f"/v1/batches/{behind}/cancel", b"").status_code == 409


def test_users_share_and_a_live_request_goes_first(server, member):
    first, second = member(server), member(server)
    long = start(first, lines(900, SLOW))
    wait_for(lambda: done(first, long))
    assert ended(second, start(second, lines(10, SLOW)))["status"] == "completed"
    assert member(server).chat().ok and done(first, long) < 600
    assert "cancell" in server.cli("batches", "cancel", long).stdout
    assert ended(first, long)["status"] == "cancelled"


def test_a_spent_quota_pauses_it_and_says_so(server, member):
    client = member(server, "dee", tier="small")
    batch = start(client, lines(40))
    assert "of your 100" in wait_for(lambda: done(client, batch) and state(client, batch)["paused"])
    assert sum(charged(server, "dee")) <= 100
    server.admin("users/tier", user="dee", tier="narrow")
    output, _ = results(client, ended(client, batch))
    assert {one["response"]["body"]["usage"]["completion_tokens"] for one in output} == {4}
    assert len(output) == 40


def test_a_ban_stops_it_and_a_deletion_takes_the_files(server, member):
    client = member(server, "pest")
    batch = start(client, lines(900, SLOW))
    wait_for(lambda: done(client, batch))
    server.admin("users/ban", user="pest")
    wait_for(
        lambda: (
            next(one for one in server.admin("batches/list") if one["id"] == batch)["status"]
            == "cancelled"
        )
    )
    server.admin("users/unban", user="pest")
    assert "suspended" in results(client, ended(client, batch))[1][0]["error"]["message"]
    running = start(client, lines(900, SLOW))
    wait_for(lambda: done(client, running))
    server.admin("users/delete", user="pest")
    wait_for(
        lambda: not [*folder_of(server).rglob(f"{batch}*"), *folder_of(server).rglob(f"{running}*")]
    )
    server.wait_for_queue(0)


@pytest.mark.slow
def test_the_window_ends_and_old_files_go(stack, member):
    server = stack.server(stack.engine(), batches={})
    client = member(server)
    batch = start(client, lines(900, SLOW))
    wait_for(lambda: done(client, batch))
    server.stop()
    (record,) = folder_of(server).rglob(f"{batch}.json")
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"created_at": int(time.time()) - 86400})
    )
    server.start()
    output, errors = results(client, shown := ended(client, batch))
    assert output and (shown["status"], errors[0]["error"]["code"]) == ("expired", "batch_expired")
    server.write(batches={"keep_days": 0.00002})
    wait_for(lambda: not list(record.parent.iterdir()), 30)


def test_files_that_would_never_end_are_refused(server, member):
    client = member(server)
    for text, words in ((line(10**21), "as a string"), ("\n" * 300_000, "200,000 lines")):
        assert words in ended(client, start(client, text))["errors"]["data"][0]["message"]


def test_a_front_end_may_name_the_owner_in_the_query(server, member):
    front = member(server, people_tier="default")
    assert upload(front, "a", params={"user": "ann"}).ok
    listed = [front.get(f"/v1/files?user={one}").json()["data"] for one in ("ann", "ANN", "bob")]
    assert list(map(len, listed)) == [1, 0, 0]


def test_a_line_that_costs_more_than_a_weeks_limit_holds_up_nothing(server, member):
    client = member(server, limits={"tokens_per_week": 60})
    assert (
        ended(client, start(client, line("a", chat_body(max_tokens=90))))["status"] == "completed"
    )


def test_answers_that_fill_the_storage_still_end_the_batch(server, member):
    client = member(server)
    wide = chat_body(script(width=150_000, first=0.5))
    batch = start(
        client, "\n".join([line("a", wide), line("b", wide), line("c", chat_body(script(first=3)))])
    )
    assert ended(client, batch)["status"] == "completed"


@pytest.mark.slow
def test_each_of_many_cancelled_batches_gets_its_error_file(server, member):
    client = member(server)
    file = upload(client, lines(90, SLOW)).json()["id"]
    made = [
        client.post("/v1/batches", {"input_file_id": file, "endpoint": CHAT})
        for _ in range(3 * AT_ONCE)
    ]
    for one in made:
        client.post(f"/v1/batches/{one.json()['id']}/cancel", b"")
    shown = [ended(client, one.json()["id"]) for one in made]
    assert all(one["status"] == "cancelled" and one["error_file_id"] for one in shown)
