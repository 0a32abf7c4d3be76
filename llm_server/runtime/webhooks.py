"""Posts a message to Discord, Slack, ntfy or any receiver of JSON."""

import html
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlsplit

import requests

from llm_server.config.settings import Webhook
from llm_server.protocol.words import fault_text

TIMEOUT_SECONDS = 10.0
RETRY_PAUSES = (5, 60)
MAX_CHARACTERS = 1800  # Discord takes 2,000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Alert:
    """One message for the operator."""

    site: str
    event: str  # engine, redis, config, disk, waits or test
    status: str  # firing, resolved or test
    text: str


def host_of(webhook: Webhook) -> str:
    """The webhook's host name. Only this may be shown, since the rest of the URL is a secret."""
    return urlsplit(webhook.url).hostname or ""


def kind_of(webhook: Webhook) -> str:
    host, path = host_of(webhook), urlsplit(webhook.url).path
    if webhook.kind:
        return webhook.kind
    if host.startswith("hooks.slack") or path.startswith("/services/") or path.endswith("/slack"):
        return "slack"
    if path.startswith("/api/") and "/webhooks/" in path:
        return "discord"
    return "ntfy" if host.startswith("ntfy.") else "json"


def post(webhook: Webhook, alert: Alert) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        with requests.post(
            webhook.url,
            **_body(kind_of(webhook), alert),
            timeout=TIMEOUT_SECONDS,
            allow_redirects=False,
            stream=True,  # its answer's body is never read, so it cannot keep us waiting
        ) as answer:
            return None if answer.status_code < 300 else f"status {answer.status_code}"
    except (requests.RequestException, ValueError) as error:
        return fault_text(error)


def post_in_background(webhooks: Sequence[Webhook], alert: Alert) -> None:
    def deliver(webhook: Webhook) -> None:
        for pause in (0, *RETRY_PAUSES):
            time.sleep(pause)
            if not (problem := post(webhook, alert)):
                return
            _log.warning("an alert did not reach %s: %s", host_of(webhook), problem)

    for webhook in webhooks:
        threading.Thread(target=deliver, args=[webhook], daemon=True).start()


def _body(kind: str, alert: Alert) -> dict[str, Any]:
    if kind == "json":
        return {"json": asdict(alert) | {"time": int(time.time())}}
    # The invisible space keeps @everyone from calling anybody, also in Slack's imitators.
    text = f"{alert.site}: {alert.text}".replace("@", "@\u200b")[:MAX_CHARACTERS]
    if kind == "discord":
        return {"json": {"content": text, "allowed_mentions": {"parse": []}}}
    if kind == "slack":
        return {"json": {"text": html.escape(text, quote=False), "mrkdwn": False}}
    priority = "high" if alert.status == "firing" else "default"
    return {"data": text.encode(errors="replace"), "headers": {"Priority": priority}}
