"""gunicorn's settings. Its defaults, a sync worker and 1,000 connections, do not suit streams."""

import resource
import sys
from contextlib import suppress
from typing import Any

from llm_server.config.problems import ConfigError
from llm_server.config.source import source_from_environment

try:
    _config = source_from_environment().load()
except ConfigError as error:
    sys.exit(str(error))

bind = _config.listen
workers = _config.processes
worker_class = "gevent"
worker_connections = 20_000
backlog = 4096
keepalive = 75  # longer than nginx keeps an idle connection; also the time to send headers
graceful_timeout = int(_config.shutdown_grace_seconds) + 5
control_socket_disable = True
forwarder_headers = ""  # else a header could change the path behind nginx's back
forwarded_allow_ips = "*"  # all that this leaves to a header is the scheme in its own snippets
loglevel = "warning"


def on_starting(server: Any) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most < 0 else min(most, 65536), most))


def post_worker_init(worker: Any) -> None:
    import gevent

    def drain_when_told() -> None:
        while worker.alive:
            gevent.sleep(0.1)
        worker.wsgi.extensions["llm_server.drain"]()
        sys.exit(0)  # gunicorn would wait for idle keep-alive connections too

    gevent.spawn(drain_when_told)
