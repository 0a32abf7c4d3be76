"""Other gateways' exports: no key that was switched off there may work here."""

import pytest

from llm_server.protocol.errors import ApiError
from llm_server.store.accounts import hash_secret

NEW_API = "id,user_id,key,status,name,expired_time,deleted_at,model_limits_enabled,model_limits"


def test_new_apis_export(office):
    now = int(office.now)
    rows = [
        "1,default,-1,,0,a",
        "2,default,-1,,0,",
        "3,b,-1,,0,",
        "4,c,-1,,0,",
        f"1,d,{now - 9},,0,",
        f"1,e,{now + 99},,1,tiny",
        "1,f,-1,2026-01-01 10:00:00,0,",
    ]
    text = "\n".join(
        [NEW_API, *(f"{at},{at % 2},{str(at) * 48},{row}" for at, row in enumerate(rows))]
    )
    made = office.do("keys/import", csv=text)
    assert {row["user"] for row in made} == {"0", "1"}
    keys = [office.parts.accounts.sign_in(hash_secret(f"sk-{str(at) * 48}"))[0] for at in range(7)]
    assert [key.revoked for key in keys] == [False, True, True, True, False, False, True]
    assert [key.expires for key in keys] == [None] * 4 + [now - 9, now + 99, None]
    assert (keys[0].label, keys[0].limits, keys[5].limits) == ("default", {}, {"models": ["tiny"]})


@pytest.mark.parametrize("column", ["is_active", "Disabled", "revoked_at", "valid until", "status"])
def test_a_column_that_may_switch_a_key_off_stops_the_import(office, column):
    with pytest.raises(ApiError, match=column):
        office.do("keys/import", csv=f"user,{column}\nann,perhaps")
    assert not office.do("users/list")
    assert office.do("keys/import", csv=f"user,{column},last_active_at\nann,,1700000000")


def test_a_key_without_a_user_and_a_total(office):
    text = f"user_id,token,spend\nann,{'a' * 64},1\n,{'b' * 64},2\n,{'c' * 64},2\nTotal,,5"
    made = office.do("keys/import", csv=text)
    assert [row["user"] for row in made] == ["ann", f"key-{'b' * 12}", f"key-{'c' * 12}"]
    assert "line 5: this row is taken for a sum, and skipped." in made.notices


@pytest.mark.parametrize("nothing", ["N/A", "-", "\\N", "NULL"])
def test_rows_with_a_placeholder_for_an_address_stay_apart(office, nothing):
    made = office.do("keys/import", csv=f"user_id,user_email\nu1,{nothing}\nu2,{nothing}")
    assert [row["user"] for row in made] == ["u1", "u2"]


@pytest.mark.parametrize(
    "rows", [["Maria,"], ["José,", "Jose\u0301,"], ["Lee,u1", "Lee,u2"], ["lee,", "Lee,"]]
)
def test_two_people_are_merged_only_on_request(office, rows):
    office.do("keys/create", user="maria")
    text = "user,user_id,sha256" + "".join(f"\n{row},{str(at) * 64}" for at, row in enumerate(rows))
    with pytest.raises(ApiError, match="--merge"):
        office.do("keys/import", csv=text)
    assert len(office.do("keys/list")) == 1
    assert len(office.do("keys/import", csv=text, merge=True)) == len(rows)


@pytest.mark.parametrize(
    ("deleted_at", "works"), [("false", True), ("\\N", True), ("0", True), ("2026-01-01", False)]
)
def test_what_deleted_at_means(office, deleted_at, works):
    office.do("keys/import", csv=f"user,key,deleted_at\nann,sk-0123456789abcdef,{deleted_at}")
    assert bool(office.caller("sk-0123456789abcdef")) == works


def test_dates_and_footers_as_spreadsheets_save_them(office):
    office.now = 1_800_000_000
    (made,) = office.do("keys/import", csv="user,expires\nann,47514\n\nExported on 2026-12-01,")
    assert made["expires"].startswith("2030-01-31")
    with pytest.raises(ApiError, match=r"line 2: .*minutes or months"):
        office.do("keys/import", csv="user,expires\nbob,6m")


def test_an_ended_key_is_not_imported_again_unless_exactly(office):
    text = "user,key\nann,sk-0123456789abcdef"
    office.do("keys/import", csv=text)
    office.do("users/delete", user="ann")
    with pytest.raises(ApiError, match="--exactly"):
        office.do("keys/import", csv=text)
    assert office.do("keys/import", csv=text, exactly=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("username,email,key\nmaria,a@x.org,sk-{0}\nmaria,b@y.org,sk-{1}", "or e-mail"),
        ("key,user_id,team_id\nsk-{0},,t1\nsk-{1},,t1", "a team, but no user"),
    ],
)
def test_two_people_get_one_account_only_by_merge(office, text, cause):
    text = text.format("a" * 20, "b" * 20)
    with pytest.raises(ApiError, match=f"line 3: .*{cause}"):
        office.do("keys/import", csv=text)
    assert len({row["user"] for row in office.do("keys/import", csv=text, merge=True)}) == 1
