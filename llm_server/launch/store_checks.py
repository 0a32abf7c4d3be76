"""What a supervisor makes sure of in the store: before it serves, and before it applies an edit."""

import logging
import time

import gevent

from llm_server.accounts.orphans import orphans
from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.launch.children import LaunchError
from llm_server.store.accounts import Accounts
from llm_server.store.core import Store
from llm_server.store.health import ways_to_lose_data
from llm_server.store.queue import LEASE_SECONDS, OTHER_QUEUE, Queue

_log = logging.getLogger(__name__)


def check_store(store: Store, config: Config, is_reload: bool) -> None:
    store.check_format()
    if not (is_reload or config.redis_may_lose_data) and (ways := ways_to_lose_data(store)):
        causes = "".join(f"{way}. Set `{line}` in redis.conf.\n" for way, line in ways.items())
        raise LaunchError(
            f"{causes}Else bans and revocations can be undone. To serve all the same, "
            "set `redis_may_lose_data: true`."
        )
    _take_over_queue(Queue(store), is_reload)
    for text in orphans(Accounts(store), config, time.time()).values():
        _log.warning("%s. Until then, they get the tightest one.", text)


def refuse_new_orphans(store: Store, running: Config, edited: Config) -> None:
    removed = {("tier", name) for name in running.tiers.keys() - edited.tiers.keys()}
    removed |= {("group", name) for name in running.groups.keys() - edited.groups.keys()}
    found = orphans(Accounts(store), edited, time.time()) if removed else {}
    if texts := [text for which, text in found.items() if which in removed]:
        raise ConfigError(".\n".join(texts))


def _take_over_queue(queue: Queue, is_reload: bool) -> None:
    """Another version of the queue cannot share Redis with ours, so its processes must end."""
    deadline = time.monotonic() + LEASE_SECONDS + 1  # one that has just ended keeps its lease
    while not queue.take_over():
        if is_reload:
            raise LaunchError("The queue has changed in this release. Restart llm-server.")
        if time.monotonic() > deadline:
            raise LaunchError(OTHER_QUEUE)
        gevent.sleep(0.25)
