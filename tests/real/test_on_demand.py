"""Two real engines on the CPU, which the config's one card cannot hold together."""

import pytest

from tests.support.launched import statuses
from tests.support.processes import wait_for
from tests.support.real_engines import BASE_MODEL, CHAT_MODEL, START_SECONDS, launch_of

pytestmark = pytest.mark.timeout(START_SECONDS + 300)


def test_two_real_engines_take_turns_by_their_estimated_memory(stack, member):
    engines = {
        name: {"launch": launch_of(model, "--max-model-len", 512), "on_demand": True}
        for name, model in (("chat", CHAT_MODEL), ("base", BASE_MODEL))
    }
    engines["chat"]["min_stay_seconds"] = 1
    server = stack.server(engines=engines, gpus=["4GiB"])
    client = member(server)
    for name, model, other in (("chat", CHAT_MODEL, "base"), ("base", BASE_MODEL, "chat")):
        reply = client.complete(model=model, stream=True)
        assert reply.ok and "[DONE]" in reply.text and '"error"' not in reply.text
        wait_for(lambda: statuses(server) == {name: "up", other: "asleep"})  # noqa: B023
        assert len(server.children("key_guard.KeyGuard")) == 1
    server.cli("gpus", "lend", "0")
    wait_for(lambda: not server.children("vllm"), 30)
