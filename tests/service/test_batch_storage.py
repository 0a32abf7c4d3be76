"""Room for files: it is reserved, it costs nothing to know, and its lack loses no result."""

import json
import resource
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest

from llm_server.batches.folder import BatchFolder
from tests.support import batches
from tests.support.client import CHAT, Client, chat_body, error_of, script
from tests.support.processes import alive, wait_for

pytestmark = pytest.mark.slow

MB = 10**6


def bytes_on_disk(server):
    """A file that is being renamed may be seen under both its names, and counts once."""
    sizes = {}
    for path in server.folder.glob("data/batches/*/*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def test_parallel_uploads_take_the_room_that_there_is_and_no_more(stack, member, background):
    server = stack.server(stack.engine(), batches={"total_bytes": 10 * MB}, processes=2)
    clients = [member(server) for _ in range(12)]
    uploads = [background.submit(batches.upload, one, b"x" * 4 * MB) for one in clients]
    while not all(one.done() for one in uploads):
        assert bytes_on_disk(server) <= 10 * MB
    assert sum(not one.exception() and one.result().ok for one in uploads) == 2


def test_an_upload_that_a_crash_cut_off_takes_no_room(stack, member):
    server = stack.server(stack.engine(), batches={"user_bytes": 10 * MB})
    client = member(server)
    with client.open({}, "/v1/files", length=9 * MB):
        wait_for(lambda: not batches.upload(client, b"x" * 2 * MB).ok)
        everyone = [server.process, *server.process.children(recursive=True)]
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        wait_for(lambda: not any(map(alive, everyone)))
    server.start()
    for file in client.get("/v1/files").json()["data"]:
        client.request("DELETE", f"/v1/files/{file['id']}")
    assert batches.upload(client, b"x" * 9 * MB).ok


def test_an_upload_looks_into_no_other_members_folder(office, monkeypatch):
    ann, bob = (office.caller(office.do("keys/create", user=name)["key"]) for name in ("a", "b"))
    office.upload(ann, "hers")
    names, listed = BatchFolder.names, []
    monkeypatch.setattr(
        BatchFolder, "names", lambda self, folder="": listed.append(folder) or names(self, folder)
    )
    office.upload(bob, "his")
    assert bob.who.owner in listed and ann.who.owner not in listed


def test_a_batch_that_never_had_room_still_answers_every_row(stack, member):
    server = stack.server(stack.engine(), batches={})
    server.admin("engines/pause", engine="main")
    client = member(server)
    batch = batches.start(client, batches.lines(700))
    server.write(batches={"user_bytes": 5000})
    wait_for(lambda: not batches.upload(client, "x").ok)
    server.admin("engines/resume", engine="main")
    wait_for(lambda: "Delete some" in (batches.state(client, batch)["paused"] or ""))
    before = bytes_on_disk(server)
    client.post(f"/v1/batches/{batch}/cancel", b"")
    _, errors = batches.results(client, batches.ended(client, batch))
    assert len(errors) == 700 and errors[0]["error"]["code"] == "batch_cancelled"
    inodes = {
        one.stat().st_ino: one.stat().st_size for one in server.folder.glob("data/batches/*/*")
    }
    assert sum(inodes.values()) < before + 5000


def test_a_full_disk_pauses_a_batch_says_so_and_wastes_no_answer(stack, member):
    engine, redis = stack.engine(record=False, pause=0.02), stack.own_redis()
    server = stack.server(engine, batches={}, redis=redis.url)
    client = member(server, "ann")
    batch, spare = batches.start(client, batches.lines(300)), batches.upload(client, "x").json()
    wait_for(lambda: batches.done(client, batch))
    (web,) = server.web_processes()
    web.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    wait_for(lambda: "cannot write" in (batches.state(client, batch)["paused"] or ""))
    redis.client.config_set("min-replicas-to-write", 1)  # as when its own file cannot grow
    assert client.request("DELETE", f"/v1/files/{spare['id']}").ok
    redis.client.config_set("min-replicas-to-write", 0)
    web.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    output, errors = batches.results(client, batches.ended(client, batch))
    assert (len(output), errors, engine.state()["served"]) == (300, [], 300)
    wait_for(lambda: batches.charged(server, "ann") == batches.used(output))
    stack.checked[server] = len(server.log)  # Redis has refused writes


def test_the_folder_keeps_the_batches_while_its_host_is_down_until_they_are_moved(stack, member):
    engine = stack.engine()
    first = stack.server(engine, batches={})
    client = member(first)
    file = batches.upload(client, "x").json()["id"]
    second = stack.server(engine, batches={})
    there = Client(second.url, client.key)
    first.stop()
    stack.redis.client.delete(f"{stack.prefix}batches:host")  # as after half a minute
    time.sleep(1)
    assert "Another host keeps" in error_of(batches.upload(there, "y"), 503)["message"]
    assert "move-here" in second.cli("doctor", check=False).stdout
    for owner in (first.folder / "data/batches").glob("?" * 16):
        shutil.copytree(owner, second.folder / "data/batches" / owner.name)
    second.cli("batches", "move-here")
    assert there.get(f"/v1/files/{file}/content").text == "x"
    assert batches.ended(there, batches.start(there, batches.lines(1)))["status"] == "completed"


def test_each_result_names_its_changes_and_a_strict_batch_is_strict(stack, member):
    client = member(stack.server(stack.engine(), batches={}))
    file = batches.upload(
        client, batches.lines(1, chat_body(script(), best_of=2, frequency_penalty=5))
    )
    fields, found = {"input_file_id": file.json()["id"], "endpoint": CHAT}, []
    for headers in ({}, {"X-Strict": "1"}):
        made = client.post("/v1/batches", fields, headers).json()
        output, errors = batches.results(client, batches.ended(client, made["id"]))
        found += [one["response"] for one in output + errors]
    assert found[0]["changed_fields"].keys() == {"best_of", "frequency_penalty"}
    assert "X-Strict" in json.dumps(found[1]) and found[1]["status_code"] == 400
