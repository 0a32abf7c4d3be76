"""Makes or takes over a key for each row of a CSV file."""

import re
from dataclasses import replace

from llm_server.accounts.arguments import MAY_BE_ZERO
from llm_server.accounts.keys import Keys, new_key
from llm_server.accounts.user_csv import read_user_file
from llm_server.accounts.values import (
    Rows,
    clean_name,
    future_time,
    known_group,
    known_tier,
    parse_time,
    time_text,
)
from llm_server.config.reader import parse_number
from llm_server.config.settings import NUMERIC_LIMITS, Config
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Key, hash_secret

MAX_NOTICES = 20
_EMPTY = ("", "none", "null", "[]", "{}")  # as databases export it
_TRUTHS = {"true": True, "t": True, "yes": True, "1": True}
_TRUTHS |= {"false": False, "f": False, "no": False, "0": False, "": False}
# In new-api, 1 is enabled, 2 disabled, 3 expired and 4 exhausted.
_WORKING = ("", "1", "active", "enabled")
_NOT_WORKING = (
    *("0", "2", "3", "4", "inactive", "disabled", "expired", "exhausted"),
    *("revoked", "blocked", "banned", "suspended", "deleted", "pending"),
)


def import_keys(
    keys: Keys, accounts: Accounts, config: Config, text: str, tier: str | None, *, now: float
) -> Rows:
    rows, notices = read_user_file(text)
    checked, lines = [], dict[str, int]()
    for line, row in rows:  # all are checked before any is made
        try:
            if not row["user"] and (row.get("sha256") or row.get("key")):
                row["user"] = _name_for_key(row)
                notices.append(f"line {line}: this key has no user, so it gets {row['user']}.")
            name = clean_name(row["user"])
            secret, key = _key_of(row, accounts.id_of(name), now)
            if lines.setdefault(key.id, line) != line:
                raise invalid("key", f"this key is on line {lines[key.id]} too")
            stored = None if secret else accounts.key(key.id)
            if (stored and stored.user != key.user) or key.hash in config.keys:
                raise invalid("key", "this key belongs to another user, or to the config file")
            own_tier = known_tier(row.get("tier") or tier, config)
        except ApiError as error:
            raise ApiError(400, None, f"line {line}: {error.message}", "csv") from None
        try:
            group = known_group(row.get("group") or None, config)
        except ApiError as error:  # a spreadsheet may mean something else by that word
            group = None
            notices.append(f"line {line}: they are put in no group: {error.message}")
        if stored:
            notices.append(f"line {line}: this key is here already, and stays as it is.")
        else:
            checked.append((line, name, own_tier, group, secret, key))
    made = []
    for line, name, own_tier, group, secret, key in checked:
        owner = keys.add(name, own_tier, key, group)
        expires = time_text(key.expires)
        made.append({"user": owner.name, "tier": owner.tier, "expires": expires, "key": secret})
        if notice := keys.described(key, owner).get("notice"):
            notices.append(f"line {line}: {notice}")
    if len(notices) > MAX_NOTICES:
        notices[MAX_NOTICES:] = [f"And {len(notices) - MAX_NOTICES} more like these."]
    return Rows(made, notices=notices)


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
    return text


def _is_switched_off(row: Json) -> bool:
    if (blocked := _TRUTHS.get(row.get("blocked", "").lower())) is None:
        raise invalid("blocked", "expected true or false")
    if (status := row.get("status", "").lower().removesuffix(".0")) not in (
        *_WORKING,
        *_NOT_WORKING,
    ):
        cause = f"'{shorten(status, 40)}' does not say whether the key works"
        raise invalid("status", f"{cause}; write active or disabled, or remove the column")
    return blocked or status in _NOT_WORKING or row.get("deleted_at", "") not in ("", "0")


def _key_of(row: Json, owner: str, now: float) -> tuple[str, Key]:
    """The key's secret if it is a new one, and its record."""
    label = "" if row.get("label", "") == "NULL" else row.get("label", "")
    row = {name: "" if cell.lower() in _EMPTY else cell for name, cell in row.items()}
    row["expires"] = _expiry(row.get("expires", ""))
    digest, plain = row.get("sha256", "").lower(), row.get("key", "")
    if digest and not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise invalid("sha256", "expected 64 hex digits: the key's hash, not the key")
    if plain and not digest and re.fullmatch(r"[0-9a-fA-F]{64}|.*(\.\.\.|\*\*\*).*|.{,11}", plain):
        raise invalid("key", "this is no whole key; if it is a hash, name its column sha256")
    if digest or plain:
        # An existing key is imported. A past expiry date is allowed, and the key stays expired.
        secret, expires = "", parse_time(row.get("expires"), "expires", now=now)
        key = Key(digest or hash_secret(plain), owner, int(now), hint=plain[-4:])
    else:
        (secret, key), expires = (
            new_key(owner, now=now),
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
