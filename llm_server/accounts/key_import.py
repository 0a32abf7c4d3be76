"""Makes or takes over a key for each row of a CSV file."""

import base64
import re
from dataclasses import replace
from datetime import date, timedelta
from typing import NamedTuple

from llm_server.accounts.arguments import MAY_BE_ZERO
from llm_server.accounts.keys import Keys, made_before, new_key
from llm_server.accounts.user_csv import is_blank, read_user_file
from llm_server.accounts.users import declared_keys
from llm_server.accounts.values import (
    Clock,
    Rows,
    clean_name,
    future_time,
    known_group,
    known_tier,
    parse_time,
    time_text,
)
from llm_server.config.limits import NUMERIC_LIMITS
from llm_server.config.reader import parse_number
from llm_server.config.settings import Config
from llm_server.config.text import NotTextError, decode
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Key, hash_secret, name_key

MAX_NOTICES = 20
_EXCELS_FIRST_DAY = date(1899, 12, 30)
_TRUTHS = {"true": True, "t": True, "yes": True, "1": True}
_TRUTHS |= {"false": False, "f": False, "no": False, "0": False, "": False}
# In new-api, 1 is enabled, 2 disabled, 3 expired and 4 exhausted.
_WORKING = ("", "1", "active", "enabled")
_NOT_WORKING = (
    *("0", "2", "3", "4", "inactive", "disabled", "expired", "exhausted"),
    *("revoked", "blocked", "banned", "suspended", "deleted", "pending"),
)


class _Checked(NamedTuple):
    """A row that is ready to be stored."""

    line: int
    name: str
    tier: str | None
    group: str | None
    secret: str  # of a new key
    key: Key
    is_stored: bool = False  # by an earlier try of the same request


class KeyImport:
    """One run of `keys import`. All rows are checked before any is stored."""

    def __init__(self, keys: Keys, accounts: Accounts, config: Config, clock: Clock) -> None:
        self._keys = keys
        self._accounts = accounts
        self._config = config
        self._now = clock()
        self._notices: list[str] = []
        self._lines_of_keys: dict[str, int] = {}
        self._first_rows: dict[str, tuple[int, Json]] = {}  # by the key of their name

    def run(
        self,
        csv: str | None = None,
        file: str | None = None,
        encoding: str | None = None,
        tier: str | None = None,
        merge: bool = False,
        exactly: bool = False,
    ) -> Rows:
        """The list comes as text in `csv`, or as the base64 of a file's bytes in `file`."""
        if (csv is None) == (file is None):
            raise invalid("csv", "give either the list's text, or a file")
        rows, self._notices = read_user_file(_text_of(file, encoding) if file else csv or "")
        checked, made, notices = [], [], self._notices
        for line, row in rows:
            try:
                checked.append(self._check(line, row, tier, merge, exactly))
            except ApiError as error:
                raise ApiError(400, None, f"line {line}: {error.message}", "csv") from None
        for one in filter(None, checked):
            owner = self._accounts.named(one.name) if one.is_stored else None
            owner = owner or self._keys.add(one.name, one.tier, one.key, one.group)
            expires = time_text(one.key.expires)
            made.append(
                {"user": owner.name, "tier": owner.tier, "expires": expires, "key": one.secret}
            )
            if notice := self._keys.described(one.key, owner).get("notice"):
                notices.append(f"line {one.line}: {notice}")
        if len(notices) > MAX_NOTICES:
            notices[MAX_NOTICES:] = [f"And {len(notices) - MAX_NOTICES} more like these."]
        return Rows(made, notices=notices)

    def _check(
        self, line: int, row: Json, tier: str | None, merge: bool, exactly: bool
    ) -> _Checked | None:
        """Returns None for a key that is here already."""
        if not row["user"] and (row.get("sha256") or row.get("key")):
            row["user"] = _name_for_key(row)
            self._notices.append(f"line {line}: this key has no user, so it gets {row['user']}.")
        name = clean_name(row["user"])
        member = self._accounts.named(name)
        secret, key = _key_of(row, self._keys.seeded_secret(line), self._now)
        if secret and made_before(self._accounts, secret, now=self._now):
            return _Checked(line, name, None, None, secret, key, is_stored=True)
        if self._lines_of_keys.setdefault(key.id, line) != line:
            raise invalid("key", f"this key is on line {self._lines_of_keys[key.id]} too")
        stored = None if secret else self._accounts.key(key.id)
        if (stored and stored.user != (member and member.id)) or key.hash in self._config.keys:
            raise invalid("key", "this key belongs to another user, or to the config file")
        own_tier = known_tier(row.get("tier") or tier, self._config)
        if stored:
            self._notices.append(f"line {line}: this key is here already, and stays as it is.")
            return None
        if not (secret or key.revoked or exactly) and self._accounts.has_ended(key.id):
            raise invalid("key", "this key was ended here. Remove its row, or give --exactly")
        if member and member.front_end:
            raise invalid("user", f"'{name}' is a person behind a front end, who can have no key")
        if not merge:
            self._refuse_to_merge(line, row, name, is_member=member is not None)
        try:
            group = known_group(row.get("group") or None, self._config)
        except ApiError as error:  # a spreadsheet may mean something else by that word
            group = None
            self._notices.append(f"line {line}: they are put in no group: {error.message}")
        return _Checked(line, name, own_tier, group, secret, key)

    def _refuse_to_merge(self, line: int, row: Json, name: str, is_member: bool) -> None:
        """One account has one set of files, so two people must never get the same by accident."""
        advice = "If that is the same person, give --merge; else change the name"
        if is_member or declared_keys(self._config, name):
            raise invalid("user", f"there is a member '{name}' already. {advice}")
        first_line, first = self._first_rows.setdefault(name_key(name), (line, row))
        if any(first.get(field) != row.get(field) for field in ("user", "user_id", "email")):
            cause = f"line {first_line} has this name too, with another spelling, user_id or e-mail"
            raise invalid("user", f"{cause}. {advice}")
        if first_line != line and "team" in row:
            cause = f"this key and the one on line {first_line} have a team, but no user"
            raise invalid("user", f"{cause}. If they may share files, give --merge; else add users")


def _text_of(file: str, encoding: str | None) -> str:
    try:
        return decode(base64.b64decode(file), encoding)
    except NotTextError as error:
        advice = "Save the file as CSV UTF-8, or name its encoding, such as windows-1252"
        cause = f"line {error.line}: this is not text in {encoding or 'UTF-8'}. {advice}"
        raise invalid("encoding", cause) from None
    except (LookupError, UnicodeError):
        raise invalid("encoding", "the file cannot be read in this encoding") from None
    except ValueError:
        raise invalid("file", "this must be base64") from None


def _name_for_key(row: Json) -> str:
    """Makes up a user name from the key's hash, for an imported key that has no user.

    The key's label is not used, because keys of two different people may have the same one.
    """
    return f"key-{(row.get('sha256') or hash_secret(row['key']))[:12].lower()}"


def _expiry(text: str) -> str:
    """Databases give a time as seconds or milliseconds since 1970, and `never` as -1 or 0."""
    if text.removesuffix(".0") in ("-1", "0"):
        return "never"
    if found := re.fullmatch(r"([0-9]{9,10})([0-9]{3}|\.[0-9]+)?", text):
        return time_text(int(found[1])) or ""
    if found := re.fullmatch(
        r"([3-7][0-9]{4})([.,][0-9]+)?", text
    ):  # a spreadsheet's count of days
        return str(_EXCELS_FIRST_DAY + timedelta(days=int(found[1])))
    if re.fullmatch(r"(?i)[0-9]+ ?(m|mo|months?)", text):
        raise invalid(
            "expires", f"'{text}' could be minutes or months; write hours or days, as in 180d"
        )
    return text


def _is_deleted(text: str) -> bool:
    """The column holds a time, or else true or false. Go writes "no time" as the year 1."""
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if not re.search("[0-9]", text):
        raise invalid("deleted_at", f"'{shorten(text, 40)}' is neither a time nor true or false")
    return not text.startswith(("0001-01-01", "0000-00-00")) and text != "0.0"


def _is_switched_off(row: Json) -> bool:
    if (blocked := _TRUTHS.get(row.get("blocked", "").lower())) is None:
        raise invalid("blocked", "expected true or false")
    if (status := row.get("status", "").lower().removesuffix(".0")) not in (
        *_WORKING,
        *_NOT_WORKING,
    ):
        cause = f"'{shorten(status, 40)}' does not say whether the key works"
        raise invalid("status", f"{cause}; write active or disabled, or remove the column")
    return blocked or status in _NOT_WORKING or _is_deleted(row.get("deleted_at", ""))


def _key_of(row: Json, seeded: str | None, now: float) -> tuple[str, Key]:
    """The key's secret if it is a new one, and its record."""
    label = "" if row.get("label", "") in ("NULL", "\\N") else row.get("label", "")
    row = {name: "" if is_blank(cell) else cell for name, cell in row.items()}
    row["expires"] = _expiry(row.get("expires", ""))
    digest, plain = row.get("sha256", "").lower(), row.get("key", "")
    if digest and not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise invalid("sha256", "expected 64 hex digits: the key's hash, not the key")
    if plain and not digest and re.fullmatch(r"[0-9a-fA-F]{64}|.*(\.\.\.|\*\*\*).*|.{,11}", plain):
        raise invalid("key", "this is no whole key; if it is a hash, name its column sha256")
    if digest or plain:
        # An existing key is imported. A past expiry date is allowed, and the key stays expired.
        secret, expires = "", parse_time(row.get("expires"), "expires", now=now)
        key = Key(digest or hash_secret(plain), "", int(now), hint=plain[-4:])
    else:
        (secret, key), expires = (
            new_key("", seeded, now=now),
            future_time(row.get("expires"), "expires", now=now),
        )
    blocked = _is_switched_off(row)
    if len(label) > 200:
        raise invalid("label", "a label has 200 characters at most")
    return secret, replace(key, label=label, expires=expires, revoked=blocked, limits=_limits(row))


def _limits(row: Json) -> Json:
    limits: Json = {}
    for name in filter(row.get, NUMERIC_LIMITS):
        text = row[name]
        if re.fullmatch(r"\d{1,3}([,. \xa0'])\d{3}(\1\d{3})*", text):  # thousands, in any country
            text = re.sub(r"\D", "", text)
        number, least = parse_number(text), name not in MAY_BE_ZERO
        if not isinstance(number, int) or not least <= number <= 10**12:
            raise invalid(name, f"'{shorten(row[name])}' is not a whole number from {least:d} up")
        limits[name] = number
    models = re.findall(r"[^\s,;\[\]{}\"']+", row.get("models", ""))
    # LiteLLM's words for no limit.
    if models and not {"all-proxy-models", "all-team-models"} & set(models):
        limits["models"] = models[:256]
    return limits
