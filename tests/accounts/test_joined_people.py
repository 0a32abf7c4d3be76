"""A front end's person who is also a member, through renames, deletions and restores."""

import pytest

from llm_server.protocol.errors import ApiError


@pytest.fixture
def front_end(office):
    """Its key. Its person p1 has been seen, and ada is a member."""
    key = office.do("keys/create", user="webui", front_end=True)["key"]
    office.do("keys/create", user="ada")
    assert office.caller(key, "p1")
    return key


def account_of(office, key):
    caller = office.caller(key, "p1")
    return caller and caller.account.name


def test_the_guard_knows_a_person_by_the_front_ends_new_name(office, front_end):
    office.do("keys/create", user="root", admin=True)
    office.do("users/join", person="webui/p1", user="root")
    office.do("users/rename", user="webui", name="chat")
    with pytest.raises(ApiError) as caught:
        office.do("users/ban", as_role="moderator", user="chat/p1")
    assert caught.value.status == 403


def test_a_front_end_whose_name_changes_only_its_case_keeps_its_people(office, front_end):
    before = office.caller(front_end, "p1").who.owner
    office.do("users/rename", user="webui", name="WebUI")
    assert office.caller(front_end, "p1").who.owner == before


def test_deleting_a_joined_person_does_not_delete_the_member(office, front_end):
    office.do("users/join", person="webui/p1", user="ada")
    with pytest.raises(ApiError, match="joined to the member ada"):
        office.do("users/delete", user="webui/p1")
    assert account_of(office, front_end) == "ada"


def test_a_restore_does_not_join_again_those_who_were_parted(office, front_end):
    office.do("users/join", person="webui/p1", user="ada")
    backup = office.backup()
    office.do("users/unlink", user="webui/p1")
    assert "the join of webui/p1" in " ".join(office.restore(backup).kept_ended)
    assert account_of(office, front_end) == "webui/p1"


def test_a_restore_keeps_the_ban_of_one_who_was_joined_since(office, front_end):
    backup = office.backup()
    office.do("users/join", person="webui/p1", user="ada")
    office.do("users/ban", user="webui/p1")
    office.restore(backup)
    assert account_of(office, front_end) is None
