"""A restore brings back what was lost, and nothing that was ended."""

import json
from dataclasses import replace
from functools import partial

import pytest

from llm_server.accounts.users import change_existing
from llm_server.protocol.errors import ApiError


@pytest.fixture
def later(office):
    """Makes a backup, and then ends one thing of each kind."""
    keys = {
        name: office.do("keys/create", user=name, admin=name.startswith("admin"))["key"]
        for name in ("admin", "admin 2", "banned", "leaky", "deleted")
    }
    invite = office.do("invites/create")[0]["code"]
    backup = office.backup()
    office.do("users/ban", user="banned")
    office.do("keys/rotate", key=keys["leaky"], leaked=True)
    office.do("keys/revoke", key=keys["admin 2"])
    office.do("users/delete", user="deleted")
    office.do("redeem", invite=invite, user="newcomer")
    return backup, keys, invite


def working(office, keys):
    return {name for name, key in keys.items() if office.caller(key)}


def test_what_was_ended_stays_ended_and_is_listed(office, later):
    backup, keys, invite = later
    done = office.restore(backup)
    assert working(office, keys) == {"admin"}
    with pytest.raises(ApiError):
        office.do("redeem", invite=invite, user="another")
    listed = " ".join(done.kept_ended)
    assert all(one in listed for one in ("of banned", "of leaky", "of admin 2", "the invite"))
    assert done.brought_back == ["deleted"]
    assert "banned banned" in [entry["text"] for entry in office.do("audit")]
    assert "newcomer" in [user["name"] for user in json.loads(done.saved.read_text())["users"]]


def test_exactly_undoes_it_all(office, later):
    backup, keys, invite = later
    office.restore(backup, exactly=True)
    assert working(office, keys) == keys.keys()
    assert office.do("redeem", invite=invite, user="another")


def test_a_key_stays_ended_through_a_backup_that_lacks_it(office):
    office.do("keys/create", user="admin", admin=True)
    early, key = office.backup(), office.do("keys/create", user="ann")["key"]
    late = office.backup()
    office.do("keys/revoke", key=key)
    for backup in (early, late):
        office.restore(backup)
        assert not office.caller(key)


def test_the_admin_who_replaced_the_backups_own_is_kept(office):
    old = office.do("keys/create", user="old", admin=True)["key"]
    backup, new = office.backup(), office.do("keys/create", user="new", admin=True)["key"]
    office.do("keys/revoke", key=old)
    assert "of new" in office.restore(backup).kept_admins[0]
    assert office.caller(new).admin and not office.caller(old)


def test_a_namesake_of_somebody_whom_a_restore_removed_gets_none_of_their_files(office):
    office.do("keys/create", user="admin", admin=True)
    backup = office.backup()
    office.upload(office.caller(office.do("keys/create", user="sam")["key"]), "secret")
    office.restore(backup)
    for name in ("Sam", "sam"):
        assert not office.files(office.caller(office.do("keys/create", user=name)["key"]))


def test_a_member_who_has_since_refused_borrowed_engines_still_does(office):
    key = office.do("keys/create", user="ada")["key"]
    backup, ada = office.backup(), office.caller(key).who.payer
    change_existing(office.parts.accounts, ada, partial(replace, avoids_borrowed=True))
    office.restore(backup)
    assert office.caller(key).avoids_borrowed
