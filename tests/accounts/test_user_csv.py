import pytest

from llm_server.accounts.user_csv import read_user_file, read_user_rows
from llm_server.accounts.values import parse_time, time_text
from llm_server.protocol.errors import ApiError
from llm_server.reports.tables import as_csv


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


def test_an_address_names_the_user_and_other_columns_are_read_or_named():
    text = "id,name,email,role,Expiry\n1,Ann A,ann@lab.example,user,30d\n"
    assert read_user_file(text) == (
        [(2, {"user": "ann@lab.example", "email": "ann@lab.example", "expires": "30d"})],
        ["These columns were not read: id, name, role."],
    )


@pytest.mark.parametrize(
    "text",
    [
        'user,label\nann,"open\nbob,b\ncai,c\n',
        'user,notes\nann,"open\nbob,b\n',
        'user\n"ann\nbob\n',
    ],
)
def test_an_open_quote_swallows_no_row(text):
    with pytest.raises(ApiError, match="line 2: a quote is not closed"):
        read_user_rows(text)


def test_a_cell_may_have_several_lines():
    rows, notices = read_user_file('user,label\nann,"one,\ntwo, three"\nbob,\n')
    assert len(rows) == 2 and notices[0].startswith("line 2: a cell has several lines")


def test_different_people_never_become_one():
    rows = read_user_rows("token,user_email,user_id\na,NULL,u1\nb,NULL,u2\nc,,u2\n")
    assert [row["user"] for _, row in rows] == ["u1", "u2", "u2"]
    with pytest.raises(ApiError, match="on line 2 too"):
        read_user_rows("name,api_key\nJohn Smith,a\nJohn Smith,b\n")


@pytest.mark.parametrize(
    "text",
    ["2031/01/30", "30.1.2031", "1/30/2031", "30/01/2031 00:00", "30 Jan 2031", "January 30, 2031"],
)
def test_dates_as_spreadsheets_write_them(text):
    assert time_text(parse_time(text, "expires", now=0)) == "2031-01-30T00:00:00Z"


@pytest.mark.parametrize("text", ["02/03/2031", "1/30/31", "47878"])
def test_a_date_that_could_mean_two_days_is_refused(text):
    with pytest.raises(ApiError, match="2030-01-31"):
        parse_time(text, "expires", now=0)
