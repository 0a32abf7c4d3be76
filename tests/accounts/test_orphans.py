"""A tier or a group that leaves the config must not lift anybody's limits."""

import pytest

from llm_server.config.problems import ConfigError
from llm_server.config.settings import from_document
from llm_server.launch.store_checks import refuse_new_orphans

TIERS = {"default": {"tokens_per_day": 5_000_000}, "guest": {"tokens_per_day": 900}}
BEFORE = {"tiers": TIERS | {"pupil": {"tokens_per_day": 500}}, "groups": {"class": {}, "lab": {}}}


@pytest.mark.parametrize(
    ("edited", "move"),
    [
        (BEFORE | {"tiers": TIERS}, {"tier": "pupil", "to": "guest"}),
        (BEFORE | {"groups": {"lab": {}}}, {"group": "class", "to": "lab"}),
    ],
)
def test_an_edit_that_orphans_members_is_refused_until_they_are_moved(office, edited, move):
    office.configure(**BEFORE)
    edited = from_document(edited | {"data_dir": "."})
    office.do("keys/create", user="ann", tier="pupil")
    office.do("users/group", user="ann", group="class")
    office.do("invites/create", tier="pupil", group="class")
    with pytest.raises(ConfigError, match="llm-server users move --"):
        refuse_new_orphans(office.store, office.config, edited)
    assert office.do("users/move", **move) == {"members": 1, "invites": 1}
    refuse_new_orphans(office.store, office.config, edited)


def test_an_orphan_gets_the_tightest_tier(office):
    office.configure(**BEFORE)
    key = office.do("keys/create", user="ann", tier="pupil")["key"]
    office.configure(tiers=TIERS)
    assert office.caller(key).tier.tokens_per_day == 900


def test_a_member_whose_group_has_left_the_config_is_shown_with_the_limit_that_holds(office):
    office.configure(groups={"old": {"tokens_per_day": 500}})
    office.do("keys/create", user="ada")
    office.do("users/group", user="ada", group="old")
    office.configure(groups={"new": {"tokens_per_day": 100}})
    budget = office.do("users/show", user="ada")["group_budget"]
    assert budget["remaining"]["tokens_per_day"]["remaining"] == 100
