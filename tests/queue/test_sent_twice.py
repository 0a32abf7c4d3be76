"""A process that gets no answer sends a script again. No script may act twice."""

import json
from dataclasses import replace

import pytest

from llm_server.config.settings import ResponsesSettings
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.store.accounts import Accounts, Invite, Key, User
from llm_server.store.adapters import LoadedAdapters
from llm_server.store.belongings import Belongings
from llm_server.store.core import Store, read_scripts
from llm_server.store.history import History
from llm_server.store.jobs import offer_job
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Settlement
from llm_server.store.responses import KeptResponses, ResponseKey

# MessagePack writes a table's fields in any order, so records are compared as JSON.
_CONTENTS = """
local function readable(value)
  local ok, record = pcall(cmsgpack.unpack, value)
  return ok and type(record) == 'table' and {record} or redis.sha1hex(value)
end
local found = {}
for _, key in ipairs(redis.call('KEYS', ARGV[1] .. '*')) do
  local kind, values = redis.call('TYPE', key).ok, {}
  local read = {string = {'GET'}, hash = {'HGETALL'}, set = {'SMEMBERS'}, list = {'LRANGE', 0, -1},
    zset = {'ZRANGE', 0, -1, 'WITHSCORES'}}
  local reply = redis.call(read[kind][1], key, unpack(read[kind], 2))
  for i, value in ipairs(kind == 'string' and {reply} or reply) do
    values[i] = (kind == 'string' or kind == 'list' or i % 2 == 0) and readable(value) or value
  end
  found[key] = values
end
return cjson.encode(found)
"""


def contents(queue):
    return json.loads(queue.redis.client.eval(_CONTENTS, 0, queue.prefix).decode("latin-1"))


def test_every_script_changes_nothing_the_second_time(make_queue, monkeypatch):
    queue = make_queue(slots=2, kv_tokens=100_000)
    store, start, repeated = queue.stores[0], Store.start, set()

    def twice(self, script, *arguments):
        reply = start(self, script, *arguments)
        reply.get()
        before = contents(queue)
        again = json.loads(start(self, script, *arguments).get())
        assert contents(queue) == before, script
        assert not again.keys() & {"conflict", "no_invite", "wait"}, script
        repeated.add(script)
        return reply

    monkeypatch.setattr(Store, "start", twice)
    first, second, waiting = queue.add("ann", 3, prompt=600, prefix_hashes="a" * 8)
    queue.first_token(first)
    queue.queue.heartbeat({first: 5, second: None, waiting: None})
    queue.queue.place(waiting)
    queue.queue.dispatch()
    queue.queue.move(replace(queue.tickets[waiting], model="another"), 1)
    assert queue.queue.take_over()
    queue.queue.allowance("ann", "ann", {}, None)
    queue.next_slice(first, 1, prompt=600)
    spec = queue.tickets[second]
    queue.end(second)
    queue.queue.restore(spec, "one")
    spec.id = "lost"
    queue.queue.restore(spec, "one")
    queue.queue.refuse("ann", None, b"{}")
    queue.queue.snapshot(10)
    queue.publish("one", 2, up=False)
    queue.registry.hold("one", "pause")
    queue.registry.launches({"one": (LaunchStatus(Phase.LOADING, ["m"], 60), None)})
    queue.registry.read()
    queue.registry.forget_removed("a supervisor", ["one"])
    History(store).note_ram_hits("one", "m", 5)
    queue.registry.unpublish("one")

    accounts, user = Accounts(store), User("cai", "default", 0)
    accounts.write_invites([invite := Invite("i" * 64, "default", 1, 0)])
    accounts.write(user, [Key("k" * 64, user.id, 0)], "", invite.id)
    accounts.sign_in("k" * 64)
    accounts.see_person(User("cai/dee", "default", 0, front_end=user.id))
    bill = Settlement(spec.id, "done", 10, 5, idle_tokens=15, once=("batch", 3))
    queue.queue.charge_once(replace(spec, user=user.id), bill)
    assert accounts.count_attempt("tries", "here", 1, 60) is None
    kept, key = KeptResponses(store), ResponseKey.new(user.id, "request")
    kept.keep(key, b"output", b"input", ResponsesSettings(60))
    kept.renew(user.id, [(key, "output")], 60)
    queue.queue.run("remember_quirk", {"engine": "one", "entry": "no_images m"})
    Belongings(store).hand_files_over(user.id, "heir")
    queue.queue.run("move_spending", {"from": "ann", "to": "heir"})
    Belongings(store).delete(user, None, [f"use:{user.id}:model"])
    Ledger(store).add_counts({"requests": 1})
    with LoadedAdapters(store, "one").locked():
        pass
    with queue.redis.client.pubsub() as worker:
        worker.subscribe(f"{queue.prefix}inbox:worker")
        worker.get_message(timeout=5)
        assert offer_job(store, "job", "worker", "one", b"{}")
        assert worker.get_message(timeout=5) and not worker.get_message(timeout=0.2)
    assert repeated == read_scripts().keys() - {"requests"} | {"admit", "settle"}


def test_a_settled_ticket_stays_settled_however_many_receipts_follow(make_queue):
    queue = make_queue()
    (ticket,) = queue.add("ann")
    spec = queue.tickets[ticket]
    queue.end(ticket)
    for _ in range(60):
        queue.end(queue.add("ann")[0])
        queue.queue.heartbeat({ticket: 0})
    queue.queue.restore(spec, "one")
    assert queue.pool["engines"]["one"]["used"] == 0
    queue.queue.heartbeat({})
    assert not queue.redis.client.keys(f"{queue.prefix}done:*")


@pytest.mark.parametrize("step", ["renew", "free"])
def test_only_its_holder_can_touch_a_lock(make_queue, step):
    queue = make_queue()
    lock = {"name": "lock", "milliseconds": 5000}
    assert queue.queue.run("lock", {**lock, "token": "new", "step": "take"})["owned"]
    queue.queue.run("lock", {**lock, "token": "old", "step": step, "milliseconds": 99_000})
    assert 0 < queue.redis.client.pttl(f"{queue.prefix}lock") <= 5000
