"""Models come, go and change size, engines die and the disk fills, under requests and batches.

Every row and request is answered once by the model that it was meant for, or refused with a cause
that is true; and the books are exact.
"""

import random
import resource
import signal
import threading
import time
from collections import Counter

import pytest

from tests.support import batches
from tests.support.client import chat_body, script
from tests.support.processes import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

ENGINES = {"a1": "a", "a2": "a", "b1": "b"}  # and the model of each
SMALL, LARGE, PROMPT = 1000, 9000, 5000  # contexts, and the tokens of a long prompt


class Lab:
    """`a1` always has the large context, whenever it is there."""

    def __init__(self, stack, chance):
        self.chance = chance
        self.engines = {
            name: stack.engine("--model", model, "--context", LARGE, record=False, pause=0.01)
            for name, model in ENGINES.items()
        }
        self.listed = list(ENGINES)
        self.server = stack.server(**self.config(), batches={}, default_model="a")
        self.server.wait_for_engines("up", "up", "up")

    def config(self):
        return {"engines": {name: {"url": self.engines[name].url} for name in self.listed}}

    def list_others(self):
        self.listed = self.chance.sample(list(ENGINES), self.chance.randint(1, 3))
        self.server.write(**self.config())

    def kill_an_engine(self):
        engine = self.engines[self.chance.choice(list(ENGINES))]
        engine.stop(signal.SIGKILL)
        time.sleep(self.chance.random())
        engine.start()

    def resize(self):
        (engine := self.engines["a2"]).stop(signal.SIGKILL)
        engine.arguments[3] = LARGE if engine.arguments[3] == SMALL else SMALL
        engine.start()

    def fill_the_disk(self):
        (web,) = self.server.web_processes()
        web.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        time.sleep(1 + self.chance.random())
        web.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def is_true(error, tokens, model):
    """Only a long prompt for `a` can be too long, when `a1` is out of the config."""
    if error["code"] == "context_length_exceeded":
        return tokens == PROMPT and model != "b"
    return error["code"] in ("engine_unavailable", "engine_error")


@pytest.mark.parametrize("seed", [1, 2])
def test_nothing_is_lost_or_answered_by_another_model(stack, member, background, seed):
    lab, over = Lab(stack, chance := random.Random(seed)), threading.Event()

    def ask(client, own_chance):
        used, answered = Counter(), 0
        while not over.is_set():
            model, tokens = own_chance.choice(["", "a", "b"]), own_chance.choice([9, PROMPT])
            reply = client.chat(script(prompt_tokens=tokens), model=model).json()
            if "error" in reply:
                assert is_true(reply["error"], tokens, model), reply
                time.sleep(0.1)
            else:
                assert reply["model"] == (model or "a")
                used.update(prompt=tokens, completion=reply["usage"]["completion_tokens"])
                answered += 1
        assert answered
        return used["prompt"], used["completion"]

    models = [chance.choice(["", "a", "b"]) for _ in range(1500)]
    rows = (
        batches.line(at, chat_body(script(pause=0.15), model=one)) for at, one in enumerate(models)
    )
    owner = member(lab.server, "owner")
    batch = batches.start(owner, "\n".join(rows))
    askers = {
        name: background.submit(ask, member(lab.server, name), random.Random(name)) for name in "xy"
    }
    try:
        for fault in chance.sample(
            [lab.list_others, lab.kill_an_engine, lab.resize, lab.fill_the_disk] * 3, 12
        ):
            fault()
            time.sleep(0.5 + chance.random())
    finally:
        over.set()
    lab.listed = list(ENGINES)
    lab.server.write(**lab.config())
    output, errors = batches.results(owner, batches.ended(owner, batch, 120))
    assert all(
        one["response"]["body"]["model"] == (models[one["custom_id"]] or "a") for one in output
    )
    assert not errors
    for name, used in (
        {"owner": batches.used(output)} | {n: a.result() for n, a in askers.items()}
    ).items():
        wait_for(lambda name=name, used=used: batches.charged(lab.server, name) == used)
