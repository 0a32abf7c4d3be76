"""gunicorn's settings. Its defaults, a sync worker and 1,000 connections, do not suit streams."""

import logging
import os
import resource
import sys
from contextlib import suppress
from typing import Any

from llm_server.config.problems import ConfigError
from llm_server.config.source import source_from_environment
from llm_server.runtime.supervised import LISTENER_VARIABLE, StopRequests
from llm_server.telemetry.log import TextHandler

try:
    _config = source_from_environment().load()
except ConfigError as error:
    sys.exit(str(error))

bind = _config.listen
workers = _config.processes  # gunicorn's word for what we call web processes
worker_class = "gevent"
worker_connections = 20_000
backlog = 4096
keepalive = 75  # longer than nginx keeps an idle connection; also the time to send headers
graceful_timeout = int(_config.shutdown_grace_seconds) + 5
control_socket_disable = True
forwarder_headers = ""  # else a header could change the path behind nginx's back
# This is safe: with no forwarder headers, a client can set only the scheme, which affects just the
# example URLs shown to that client.
forwarded_allow_ips = "*"
loglevel = "warning"
if LISTENER_VARIABLE in os.environ:
    # Under `serve`, the supervisor owns the listening socket and enforces the shutdown deadline.
    bind, graceful_timeout = f"fd://{os.environ[LISTENER_VARIABLE]}", 2**31


def on_starting(server: Any) -> None:
    if server.cfg.errorlog == "-":  # any client can make gunicorn log, with a malformed request
        handler = TextHandler()
        handler.setFormatter(logging.Formatter(server.log.error_fmt, server.log.datefmt))
        server.log.error_log.handlers = [handler]
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most < 0 else min(most, 65536), most))


def post_worker_init(process: Any) -> None:
    import gevent

    requests = StopRequests(lambda: setattr(process, "alive", False))

    def drain_when_told() -> None:
        while process.alive:
            gevent.sleep(0.1)
        process.wsgi.extensions["llm_server.drain"](requests.may_linger)

    def drain_and_exit() -> None:
        process.draining.join()
        sys.exit(0)  # gunicorn would wait for idle keep-alive connections too

    process.draining = gevent.spawn(drain_when_told)
    process.exiting = gevent.spawn(drain_and_exit)


def worker_exit(server: Any, process: Any) -> None:
    """Waits for the drain to finish before the process exits.

    gunicorn exits when its last connection closes, but this process may still be running jobs for
    requests that other web processes received.
    """
    if hasattr(process, "draining") and sys.exc_info()[0] is SystemExit and not process.alive:
        with suppress(SystemExit):
            process.exiting.join()
