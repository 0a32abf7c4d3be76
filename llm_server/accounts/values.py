"""Names, times and tiers, as people type them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import product

from llm_server.config.problems import nearest
from llm_server.config.settings import Config
from llm_server.config.text import NAME_RULE, tidy_name
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json

Clock = Callable[[], float]  # gives the seconds since 1970, as time.time does

_LATEST = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# As spreadsheets write them. Among numbers alone, a year of two digits could be a day.
_DATES = (
    *(
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%d.%m.%Y",
        "%m/%d/%Y",
        "%d/%m/%Y",
        "%m-%d-%Y",
        "%d-%m-%Y",
    ),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d %Y", "%B %d %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Rows(list[Json]):
    """A list of result rows, with extra facts for whoever asked for them.

    `total` is the number of rows on all pages, if this is one page. `notices` are remarks to show.
    """

    def __init__(
        self, rows: Iterable[Json], total: int | None = None, notices: Iterable[str] = ()
    ) -> None:
        super().__init__(rows)
        self.total = total
        self.notices = list(notices)


def clean_name(text: str) -> str:
    if (name := tidy_name(text)) is None:
        raise invalid("user", f"a name {NAME_RULE}")
    return name


def known_tier(tier: str | None, config: Config) -> str | None:
    """As the config spells it."""
    return _known("tier", tier, config.tiers)


def known_group(group: str | None, config: Config) -> str | None:
    return _known("group", group, config.groups)


def _known(what: str, name: str | None, names: Collection[str]) -> str | None:
    if name is None or name in names:
        return name
    alike = [one for one in names if one.casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise invalid(what, f"unknown {what} '{shorten(name)}'; {nearest(name, names)}")
    return alike[0]


def parse_time(text: str | None, field: str, *, now: float, is_local: bool = False) -> int | None:
    """`30d`, a date or time, or `never`. With no zone named, it is UTC, or else the host's."""
    text = (text or "").strip()
    if text.lower() in ("", "never"):
        return None
    if found := re.fullmatch(r"([0-9]{1,7}) ?([smhdw])", text):
        return round(now + int(found[1]) * _SECONDS[found[2]])
    readings = {
        one if one.tzinfo or is_local else one.replace(tzinfo=UTC) for one in _readings(text)
    }
    if len(readings) > 1:
        raise invalid(field, f"'{text}' has no clear day and month; write it as 2030-01-31")
    if not readings:
        clock = " nor a time of day (20:00)" if is_local else ""
        raise invalid(field, f"'{text}' is neither a duration (30d) nor a date (2030-01-31){clock}")
    return round(readings.pop().timestamp())


def _readings(text: str) -> Iterator[datetime]:
    with suppress(ValueError):
        yield datetime.fromisoformat(text)
        return
    for date, clock in product(_DATES, _CLOCKS):
        with suppress(ValueError):
            yield datetime.strptime(text.replace(",", ""), date + clock)


def future_time(text: str | None, field: str, *, now: float, is_local: bool = False) -> int | None:
    moment = parse_time(text, field, now=now, is_local=is_local)
    if moment is not None and moment <= now:
        raise invalid(field, f"'{text}' is in the past")
    if moment is not None and moment >= _LATEST:
        raise invalid(field, f"'{text}' is too far in the future")
    return moment


def on_the_clock(text: str, *, day_of: float) -> float | None:
    """A time such as `20:00` or `8 pm`, on that day in the host's zone. None for any other text."""
    text = re.sub(r"^24:00$", "0:00", text.replace(" ", ""))
    for clock in ("%H:%M", "%H.%M", "%H:%M:%S", "%I:%M%p", "%I%p"):
        with suppress(ValueError):
            time = datetime.strptime(text, clock).time()
            return datetime.combine(datetime.fromtimestamp(day_of), time).timestamp()
    return None


def next_local_time(text: str | None, field: str, *, after: float) -> float | None:
    """As `future_time`, in the host's zone. A bare `08:00` is the next time that it is eight."""
    if (moment := on_the_clock(text or "", day_of=after)) is None:
        return future_time(text, field, now=after, is_local=True)
    return moment if moment > after else (datetime.fromtimestamp(moment) + timedelta(1)).timestamp()


def time_text(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if seconds else None


def missing(what: str) -> ApiError:
    return ApiError(404, "not_found", f"There is no {what}.")


def name_of(label: str, ends_with: str) -> str:
    """Names a key in a way that its owner recognises: by its label and its last characters."""
    return f"'{label}' (...{ends_with})" if label else f"...{ends_with}"
