import os
import time

import openai
import pytest

from tests.support import spec
from tests.support.client import error_of, events, script
from tests.support.processes import wait_for

PATH = "/v1/responses"


def start(stack, **responses):
    engine, redis = stack.engine("--context", 100_000, length=2), stack.own_redis()
    settings = {"keep_seconds": 600, **responses}
    return engine, redis, stack.server(engine, redis=redis.url, responses=settings)


def said(engine):
    return [message["content"] for message in engine.last["messages"]]


def test_a_conversation_goes_on_by_id_on_any_host_and_with_any_key(stack):
    engine, redis, server = start(stack)
    other = stack.server(engine, redis=redis.url, responses={"keep_seconds": 600})
    first, second = (
        openai.OpenAI(base_url=f"{host.url}/v1", api_key=host.key("ann")).responses
        for host in (server, other)
    )
    one = first.create(model="tiny", input="A", instructions="Only once.")
    with second.stream(model="tiny", input="B", previous_response_id=one.id) as stream:
        two = stream.get_final_response()
    first.delete(one.id)
    three = first.create(model="tiny", input="C", previous_response_id=two.id)
    assert said(engine) == ["A", "w0 w1", "B", "w0 w1", "C"]
    assert second.retrieve(three.id) == three and three.previous_response_id == two.id
    with pytest.raises(openai.NotFoundError):
        first.retrieve(one.id)


def test_items_are_referenced_by_their_owner_alone(stack, member):
    engine, _, server = start(stack)
    client, stranger = member(server), member(server)
    stream = client.post(PATH, {"input": script(reasoning=["Hm"]), "stream": True})
    reply = spec.check("Response", events(stream)[-1]["response"])
    thought, answer = ({"id": item["id"]} for item in reply["output"])
    history = [thought, {**answer, "type": "item_reference"}, {"role": "user", "content": "B"}]
    assert client.post(PATH, {"input": history}).ok
    assert engine.last["messages"][0] == {
        "role": "assistant",
        "content": "w0 w1",
        "reasoning": "Hm",
    }
    error_of(stranger.post(PATH, {"input": history}), 404)
    error_of(stranger.request("DELETE", f"{PATH}/{reply['id']}"), 404)
    going_on = stranger.post(PATH, {"input": "B", "previous_response_id": reply["id"]})
    assert error_of(going_on, 400)["code"] == "previous_response_not_found"
    guessed = reply["id"][:-32] + "0" * 32
    error_of(client.request("DELETE", f"{PATH}/{guessed}"), 404)
    assert client.get(f"{PATH}/{reply['id']}").json() == reply


def test_nothing_stored_or_logged_reveals_the_text_or_its_key(stack, member, tmp_path):
    _, redis, server = start(stack)
    client = member(server, "ann")
    unkept = client.post(PATH, {"input": "A", "store": False})
    assert not unkept.json()["store"] and not redis.client.keys("*response*")
    assert "X-Changed-Fields" not in unkept.headers
    reply = client.post(PATH, {"input": "purple-heron"}).json()
    assert (
        reply["store"] and client.post(PATH, {"input": "B", "previous_response_id": reply["id"]}).ok
    )
    client.post(
        PATH, {"input": "B", "previous_response_id": reply["id"].replace("resp", "x", 1)[:-1]}
    )
    client.post(PATH, {"input": [{"id": reply["output"][0]["id"] + "ff"}]})
    server.cli("backup", tmp_path / "backup.json")
    files = [*redis.folder.rglob("*.aof"), tmp_path / "backup.json", server.log_path]
    everything = b"".join(path.read_bytes() for path in files)
    assert b"response:" in everything
    assert b"purple-heron" not in everything and reply["id"][-31:-1].encode() not in everything
    server.admin("users/delete", user="ann")
    assert not redis.client.keys("*response*")


def test_the_oldest_make_room_within_each_limit(stack, member):
    _, _, server = start(stack, user_bytes=20_000, total_bytes=30_000)
    ann, bob = member(server), member(server)

    def keep(client, size=5000):
        return client.post(PATH, {"input": os.urandom(size).hex()}).json()

    def kept(client, replies):
        asks = (
            {"input": "B", "previous_response_id": one["id"], "store": False} for one in replies
        )
        return [client.post(PATH, ask).ok for ask in asks]

    hers = [keep(ann) for _ in range(4)]
    assert kept(ann, hers) == [False, True, True, True]
    his = [keep(bob) for _ in range(2)]
    assert (kept(ann, hers), kept(bob, his)) == ([False, False, True, True], [True, True])
    assert not keep(ann, 15_000)["store"]


@pytest.mark.slow
def test_a_response_lasts_from_its_last_use(stack, member):
    _, redis, server = start(stack, keep_seconds=3)
    client = member(server)
    reply = client.post(PATH, {"input": "A"}).json()
    (name,) = redis.client.keys("*response:*:output")
    time.sleep(1)
    before = redis.client.pexpiretime(name)
    client.post(PATH, {"input": "B", "previous_response_id": reply["id"], "store": False})
    assert redis.client.pexpiretime(name) > before
    wait_for(lambda: client.get(f"{PATH}/{reply['id']}").status_code == 404)


def test_a_long_conversation_by_references_does_not_evict_its_own_items(stack, member):
    _, _, server = start(stack, user_bytes=30_000)
    client, history = member(server), [{"role": "user", "content": os.urandom(5000).hex()}]
    for _ in range(12):
        reply = client.post(PATH, {"input": history})
        assert reply.ok, reply.text
        history += [{"id": reply.json()["output"][0]["id"]}, {"role": "user", "content": "More"}]


@pytest.mark.slow
def test_agents_that_fill_the_room_do_not_evict_a_bystander(stack, member):
    _, _, server = start(stack, user_bytes=100_000, total_bytes=120_000)

    def turn(client, text, previous=None):
        return client.post(PATH, {"input": text, "previous_response_id": previous})

    bystander, agents = member(server), [member(server) for _ in range(3)]
    small = turn(bystander, "A").json()["id"]
    chains = [[None] for _ in agents]
    for _ in range(14):
        for agent, chain in zip(agents, chains, strict=True):
            chain.append(turn(agent, os.urandom(800).hex(), chain[-1]).json()["id"])
    assert turn(bystander, "B", small).ok
    assert "deleted early" in error_of(turn(agents[0], "B", chains[0][1]), 400)["message"]
