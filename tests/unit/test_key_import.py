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
