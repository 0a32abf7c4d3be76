import pytest

from llm_server.admin.tables import as_csv
from llm_server.admin.user_csv import read_user_rows
from llm_server.protocol.errors import ApiError


@pytest.mark.parametrize(
    "text",
    [
        "user,tier\nZoë,chat",
        "```csv\nuser,tier\nZoë,chat\n```\n",
        "\ufeffUser;Tier\r\nZoë;chat\r\n;\r\n",
        "Members\n\ntier\tname\tphone\nchat\t Zoë \t1",
        '"user", "tier"\n"Zoë", "chat"\nuser,tier\n',
    ],
)
def test_lists_as_spreadsheets_save_them(text):
    assert [row for _, row in read_user_rows(text)] == [{"user": "Zoë", "tier": "chat"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ann\nbob", "needs a header row"),
        ("user\n", "has 0 users"),
        ("user,tier\nann,a\nANN,b", "line 3: this user is on line 2 too"),
        ("user,tier\nLee, Ann,chat", "line 2: there are more cells"),
    ],
)
def test_a_bad_list_names_the_cause(text, cause):
    with pytest.raises(ApiError, match=cause):
        read_user_rows(text)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@x"])
def test_a_name_is_never_a_formula(name):
    assert as_csv([{"user": name, "n": 1}]).splitlines()[1] == f"'{name},1"
