"""The process that `llm-server worker` runs."""

from gevent import monkey

monkey.patch_all()

import signal  # noqa: E402

import gevent  # noqa: E402
from gevent.event import Event  # noqa: E402

from llm_server.config.source import source_from_environment  # noqa: E402
from llm_server.worker.logs import set_up_logging  # noqa: E402
from llm_server.worker.node import Node  # noqa: E402


def main() -> None:
    set_up_logging()
    stop = Event()
    gevent.signal_handler(signal.SIGTERM, stop.set)
    node = Node(source_from_environment())
    node.start(serves_clients=False)
    stop.wait()
    node.drain()


if __name__ == "__main__":
    main()
