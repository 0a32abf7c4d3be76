import json
import time
from collections import Counter

import openai
import pytest

from tests.support.client import Client, chat_body, error_of, read_until, script
from tests.support.processes import wait_for


@pytest.mark.slow
def test_a_limit_is_exact_across_processes_and_hosts(stack, member, background):
    engine, tiers = stack.engine(), {"default": {"requests_per_minute": 25}}
    hosts = [stack.server(engine, slots=3, processes=2, tiers=tiers) for _ in range(2)]
    keys = [hosts[0].key("ann") for _ in range(3)]
    clients = [Client(hosts[i % 2].url, keys[i % 3]) for i in range(200)]
    replies = list(background.map(lambda client: client.chat(script(first=0.05)), clients))
    assert Counter(reply.status_code for reply in replies) == {200: 25, 429: 175}
    assert engine.state()["peak"] == 3
    refusal = clients[0].chat()
    assert error_of(refusal, 429)["code"] == "rate_limit_exceeded"
    assert 1 <= int(refusal.headers["Retry-After"]) <= 60
    assert refusal.headers["x-ratelimit-remaining-requests"] == "0"
    assert clients[0].usage()["today"]["requests"] == 25


def test_token_limits_as_a_client_meets_them(stack, member):
    engine = stack.engine(prompt_tokens=100)
    client = member(stack.server(engine, tiers={"default": {"tokens_per_day": 300}}))
    assert "can never run" in error_of(client.chat("x" * 2000), 400)["message"]
    cached = client.chat(script(cached=90))
    assert cached.headers["x-ratelimit-remaining-tokens"] == str(300 - 10 - 9 - 4)
    assert error_of(client.chat(headers={"X-Strict": "1"}, max_tokens=999), 400)["param"]
    lowered = client.chat(max_tokens=999)
    assert lowered.headers["X-Changed-Fields"] == "max_tokens"
    assert 200 < engine.last["max_tokens"] < 277
    with pytest.raises(openai.RateLimitError) as caught:
        sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key)
        sdk.chat.completions.create(model="tiny", **chat_body())
    assert caught.value.code == caught.value.type == "insufficient_quota"
    outcomes = [receipt["outcome"] for receipt in client.usage()["recent"]]
    assert outcomes.count("insufficient_quota") == 1  # the SDK was told not to retry


def test_a_refusal_at_admission_names_the_field_that_the_client_sent(stack, member):
    client = member(stack.server(stack.engine(), tiers={"default": {"tokens_per_day": 300}}))
    for field, body in {
        "input": {"input": "x" * 2000},
        "max_output_tokens": {"input": "Hello", "max_output_tokens": 999},
    }.items():
        error = error_of(client.post("/v1/responses", body, {"X-Strict": "1"}), 400)
        assert error["param"] == field
        assert error["message"].endswith(f"- '{field}'")


def test_the_idle_lane_costs_no_quota(stack, member):
    tiers = {"default": {"tokens_per_day": 50, "over_quota": "idle"}}
    client = member(stack.server(stack.engine(prompt_tokens=100), tiers=tiers))
    for fields in ({"service_tier": "flex"}, {}, {}):
        assert client.chat(**fields).ok
    recent = [(one.get("idle_lane"), one["charged_tokens"]) for one in client.usage()["recent"]]
    assert recent == [(True, 0), (None, 104), (True, 0)]


def test_refusals_of_a_busy_engine_cost_nothing(stack, member):
    tiers = {"default": {"queued": 1, "requests_per_minute": 10}}
    queue = {"max_plain_wait_seconds": 0.5, "max_size": 2}
    server = stack.server(stack.engine(), slots=1, tiers=tiers, queue=queue)
    flood, other, client = (member(server) for _ in range(3))
    with flood.hold(), flood.hold():
        server.wait_for_queue(1, 1)
        refusals = [(flood.chat(), 429, "queue_full")]
        refusals.append((client.chat(headers={"X-Max-Wait": "1"}), 503, "overloaded"))
        refusals.append((client.chat(), 503, "queue_timeout"))
        with other.hold():
            server.wait_for_queue(1, 2)
            refusals.append((client.chat(), 503, "overloaded"))
    for response, status, code in refusals:
        assert error_of(response, status)["code"] == code and response.headers["Retry-After"]
    assert client.usage()["remaining"]["requests_per_minute"]["remaining"] == 10
    assert error_of(client.chat(headers={"X-Max-Wait": "nan"}), 400)["param"] == "X-Max-Wait"


@pytest.mark.slow
def test_waiting_streams_are_kept_alive_in_each_apis_way(stack, member):
    server = stack.server(stack.engine(), slots=1)
    holder, client = member(server).hold(), member(server)
    server.wait_for_queue(1)
    chat = client.open(chat_body(stream=True))
    server.wait_for_queue(1, 1)
    doomed = client.open(chat_body(script(prompt_tokens=9999), stream=True))
    responses = client.open({"input": "a", "max_output_tokens": 2, "stream": True}, "/v1/responses")
    messages = client.open(chat_body(stream=True), "/v1/messages")
    with holder, chat, doomed, responses, messages:
        assert b": queued, place 1 in your line, expected wait " in read_until(chat, b" s\n\n")
        assert b"event: ping" in read_until(messages, b"ping")
        assert b"event: response.created" in read_until(responses, b"response.in_progress")
        assert read_until(doomed, b": queued").startswith(b"HTTP/1.1 200")
        holder.close()
        assert b" w3" in read_until(chat, b"[DONE]")
        assert b"[DONE]" not in read_until(doomed, b"context_length_exceeded")
        assert b"response.created" not in read_until(responses, b"response.incomplete")
        read_until(messages, b"message_stop")
    assert all(receipt["queued_ms"] > 9000 for receipt in client.usage()["recent"])


def test_an_aborted_plain_request_is_charged_by_its_time(stack, member):
    server = stack.server(stack.engine())
    client = member(server)
    with client.open(chat_body(script(pause=1), max_tokens=500)):
        server.wait_for_queue(1)
        time.sleep(0.5)
    (receipt,) = wait_for(lambda: client.usage()["recent"])
    assert receipt["outcome"] == "aborted" and 10 <= receipt["completion_tokens"] < 500


@pytest.mark.parametrize(("trusted", "status"), [([], 429), (["127.0.0.1"], 401)])
def test_failed_sign_ins_are_limited_by_an_address_that_cannot_be_forged(
    stack, member, trusted, status
):
    http = {"failed_sign_ins_per_minute": 3}
    server = stack.server(stack.engine(), http=http, trusted_proxies=trusted)
    guesser = Client(server.url, "guess")

    def guess(forwarded):
        return guesser.chat(headers={"X-Forwarded-For": forwarded}).status_code

    assert [guess(f"192.0.2.{i}, 198.51.100.1") for i in range(4)] == [401, 401, 401, 429]
    assert guess("198.51.100.2") == status
    assert member(server).chat(headers={"X-Forwarded-For": "198.51.100.1"}).ok


@pytest.mark.slow
def test_waiting_bodies_have_a_budget_for_each_user(stack, member):
    http = {"max_body_bytes": 10_000, "user_body_bytes": 12_000}
    server = stack.server(stack.engine(), slots=1, http=http)
    client = member(server)
    with client.hold(user="x" * 7000):
        server.wait_for_queue(1)
        assert error_of(client.chat("x" * 7000), 429)["code"] == "queue_full"
    server.wait_for_queue(0)
    assert wait_for(lambda: client.chat("x" * 7000).ok)
    assert all(json.loads(line) for line in server.log.splitlines() if line.startswith("{"))


def test_a_ban_stops_requests_that_are_waiting(stack, member, background):
    engine = stack.engine()
    server = stack.server(engine, slots=1)
    client = member(server, "flood")
    with client.hold():
        server.wait_for_queue(1)
        backlog = [background.submit(client.chat) for _ in range(3)]
        server.wait_for_queue(1, 3)
        server.admin("users/ban", user="flood")
    assert [reply.result().status_code for reply in backlog] == [403] * 3
    assert len(engine.bodies) == 1
