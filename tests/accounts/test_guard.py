"""Every admin operation says whom it affects, and one guard reads that."""

import pytest

from llm_server.accounts.roles import MODERATOR
from llm_server.admin.table import OPERATIONS
from llm_server.policy.catalog import Catalog
from llm_server.policy.changes import Changes
from llm_server.protocol.errors import ApiError
from llm_server.store import archive

CHANGING = [row for row in OPERATIONS.values() if row.audit]
OF_ENGINES = [row for row in CHANGING if any(one.name == "engine" for one in row.arguments)]
OF_ACCOUNTS = [row for row in CHANGING if row not in OF_ENGINES]


@pytest.fixture
def aimed(office):
    """Gives each operation's arguments, aimed as hard as can be at the only admin."""
    tiers = {"default": {"tokens_per_day": 10}, "agent": {}}
    office.configure(tiers=tiers, groups={"lab": {}}, gpus=[2**35])
    invite = office.do("invites/create", uses=9)[0]["code"]
    office.do("redeem", invite=invite, user="root")
    key = office.do("keys/create", user="root", admin=True)["key"]
    front_end = office.do("keys/create", user="webui", front_end=True)["key"]
    office.caller(front_end, "troll")
    office.do("users/ban", user="webui/troll")
    root = office.caller(key)
    fields = {"input_file_id": office.upload(root, "a"), "endpoint": "/v1/embeddings"}
    usual = {
        "user": "root",
        "key": key,
        "person": "webui/troll",
        "tier": "agent",
        "group": "lab",
        "name": "boss",
        "invite": invite,
        "with_members": True,
        "leaked": True,
        "expires": "1h",
        "batch": office.library(root).create_batch(
            fields, Catalog(office.config, [], {}), Changes()
        )["id"],
        "csv": "user,tier\nroot,agent",
        "merge": True,
        "gpu": 0,
    }
    special = {
        "batches/move_here": {},
        "users/move": {"tier": "default", "to": "agent"},
        "users/boost": {"user": "root", "limits": {"tokens_per_day": 99}, "until": "1d"},
        "redeem": {"invite": invite, "user": "new"},
    }
    return lambda row: (
        special.get(row.name)
        or {one.name: usual[one.name] for one in row.arguments if one.name in usual}
    )


def accounts_of(office):
    exported, found = archive.export_accounts(office.store), {}
    for user in exported["users"]:
        keys = [key for key in exported["keys"] if key["user"] == user["id"]]
        on_disk = sorted(map(str, office.folder.glob(f"batches/{user['id']}/*")))
        found[user["id"]] = user, keys, on_disk
    return found


@pytest.mark.parametrize("row", OF_ACCOUNTS, ids=lambda row: row.name)
def test_an_operation_changes_no_member_but_those_whom_it_names(office, aimed, row):
    before, named = accounts_of(office), row.affects(office.parts, aimed(row)).accounts
    office.do(row.name, **aimed(row))
    after = accounts_of(office)
    changed = {one for one, was in before.items() if after.get(one) != was}
    assert {one for one in changed if not before[one][0].get("front_end")} <= set(named)


@pytest.mark.parametrize("row", OF_ACCOUNTS, ids=lambda row: row.name)
def test_a_moderator_can_do_nothing_to_an_admin_or_for_themselves(office, aimed, row):
    before = accounts_of(office)
    with pytest.raises(ApiError) as caught:
        office.do(row.name, as_role=MODERATOR, **aimed(row))
    assert caught.value.status == 403 and accounts_of(office) == before


@pytest.mark.parametrize("row", OF_ACCOUNTS, ids=lambda row: row.name)
def test_no_operation_leaves_the_site_without_an_admin(office, aimed, row):
    try:
        office.do(row.name, as_role="admin", **aimed(row))
    except ApiError as error:
        assert error.code == "last_admin"
    office.now += 86400
    owners = [office.parts.accounts.user(key.user)[0] for key in office.parts.keys.of_admins()]
    assert any(not owner.banned for owner in owners)


def test_only_admins_touch_engines():
    assert OF_ENGINES and {row.role for row in OF_ENGINES} == {"admin"}


def test_a_moderator_invites_to_the_tiers_that_allow_it(office):
    office.configure(tiers={"default": {}, "guest": {"moderators_invite": True}, "agent": {}})
    for tier in ("default", "guest"):
        assert office.do("invites/create", as_role=MODERATOR, tier=tier)
    with pytest.raises(ApiError, match="moderators_invite"):
        office.do("invites/create", as_role=MODERATOR, tier="agent")


def test_a_join_that_bans_a_member_says_so_and_unlinking_frees_neither(office):
    front_end = office.do("keys/create", user="webui", front_end=True)["key"]
    key = office.do("keys/create", user="ann")["key"]
    office.caller(front_end, "troll")
    office.do("users/ban", user="webui/troll")
    assert (
        "so now ann is too" in office.do("users/join", person="webui/troll", user="ann")["notice"]
    )
    office.do("users/unlink", user="webui/troll")
    assert not office.caller(front_end, "troll") and not office.caller(key)


def test_a_moderators_places_go_only_to_invites_that_are_made(office):
    key = office.parts.keys.find(office.do("keys/create", user="mod", role="moderator")["key"])
    with pytest.raises(ApiError, match="expires"):
        office.do("invites/create", as_role="moderator", count=120, expires="2001-01-01")
    office.admin.asked_by(key, seed="a retry has the same")
    first, again = (office.do("invites/create", as_role="moderator", count=120) for _ in range(2))
    assert first == again
