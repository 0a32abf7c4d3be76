"""Names, times and tiers, as people type them."""

import re
import time
from datetime import UTC, datetime

from llm_server.config.problems import nearest
from llm_server.config.settings import Config
from llm_server.config.text import NAME_RULE, tidy_name
from llm_server.protocol.errors import ApiError, invalid, shorten

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def clean_name(text: str) -> str:
    if (name := tidy_name(text)) is None:
        raise invalid("user", f"a name {NAME_RULE}")
    return name


def known_tier(tier: str | None, config: Config) -> str | None:
    if tier is not None and tier not in config.tiers:
        raise invalid("tier", f"unknown tier '{shorten(tier)}'; {nearest(tier, config.tiers)}")
    return tier


def future_time(text: str | None, field: str) -> int | None:
    """`30d`, an ISO date or time (UTC by default), or `never`."""
    text = (text or "").strip()
    if text.lower() in ("", "never"):
        return None
    if found := re.fullmatch(r"([0-9]{1,7}) ?([smhdw])", text):
        moment = time.time() + int(found[1]) * _SECONDS[found[2]]
    else:
        try:
            parsed = datetime.fromisoformat(text)
            moment = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            raise invalid(
                field, f"'{text}' is neither a duration (30d) nor a date (2030-01-31)"
            ) from None
    if not time.time() < moment < 253402214400:
        raise invalid(field, f"'{text}' is not between now and the year 9999")
    return round(moment)


def time_text(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if seconds else None


def missing(what: str) -> ApiError:
    return ApiError(404, "not_found", f"There is no {what}.")
