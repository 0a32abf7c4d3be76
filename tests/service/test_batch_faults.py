"""Every line of a batch is answered once and charged once, whatever breaks meanwhile."""

import random
import resource
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.batches import charged, done, ended, line, lines, results, start, state, used
from tests.support.client import chat_body, script
from tests.support.processes import alive, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
BODY = chat_body(script(pause=0.02))


def kill_everything(server, *_):
    everyone = [server.process, *server.process.children(recursive=True)]
    for process in everyone:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not any(map(alive, everyone)))
    server.start()


def lose_the_last_second(server, redis, _):
    """Redis comes back with what it had on disk a moment before it was killed."""
    saved = shutil.copytree(redis.folder, redis.folder.with_name("saved"))
    time.sleep(0.7)
    redis.stop(signal.SIGKILL)
    shutil.rmtree(redis.folder)
    saved.rename(redis.folder)
    redis.start()


def kill_the_engine(server, _, engine):
    engine.stop(signal.SIGKILL)
    engine.start()


def reload(server, *_):
    server.cli("reload")


def check_once_each(server, client, batch, count):
    output, errors = results(client, ended(client, batch, 120))
    assert (len(output), errors) == (count, [])
    wait_for(
        lambda: charged(server, "ann") == used(output),
        what=lambda: (charged(server, "ann"), used(output)),
    )


def test_faults_at_random_moments(stack, member):
    redis, engine = stack.own_redis(), stack.engine(record=False, pause=0.1)
    server = stack.server(engine, redis=redis.url, batches={}, processes=2)
    client, chance = member(server, "ann"), random.Random(seed := time.time_ns())
    print("seed", seed)
    batch = start(client, lines(4000))
    time.sleep(1.2)  # so that Redis has the key on its disk
    for fault in chance.sample(
        [kill_everything, lose_the_last_second, kill_the_engine, reload] * 2, 8
    ):
        before = done(client, batch)
        wait_for(
            lambda before=before: done(client, batch) > before, 60, lambda: state(client, batch)
        )
        time.sleep(chance.random() / 2)
        assert done(client, batch) < 4000
        fault(server, redis, engine)
    engine.set(pause=0)
    check_once_each(server, client, batch, 4000)


def test_a_disk_that_fills_in_the_middle_of_a_line(stack, member):
    server = stack.server(stack.engine(record=False), batches={})
    client = member(server, "ann")
    batch = start(client, lines(500, BODY))
    (web,) = server.web_processes()
    web.rlimit(resource.RLIMIT_FSIZE, (100_001, resource.RLIM_INFINITY))
    assert "cannot write" in wait_for(lambda: state(client, batch)["paused"], 30)
    assert member(server).chat().ok and 0 < done(client, batch) < 500
    web.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    check_once_each(server, client, batch, 500)


def test_a_batch_that_goes_on_after_a_restore_into_a_new_redis_is_charged_once(
    stack, member, tmp_path
):
    server = stack.server(stack.engine(), batches={}, slots=2)
    client = member(server, "ann")
    batch = start(client, lines(60, BODY))
    wait_for(lambda: done(client, batch) > 5)
    server.stop()
    server.cli("backup", backup := tmp_path / "backup.json")
    stack.redis.client.flushall()
    server.cli("restore", backup)
    server.start()
    check_once_each(server, client, batch, 60)


def test_a_row_that_crashes_the_engine_takes_no_other_with_it(stack, member):
    engine = stack.engine()
    client = member(stack.server(engine, batches={}))
    rows = lines(4, chat_body(script(pause=0.2))) + line("bad", chat_body(script(crashes=True)))
    output, errors = results(client, ended(client, start(client, rows), 90))
    assert (len(output), [one["custom_id"] for one in errors]) == (4, ["bad"])
