"""Whom a front end names. Two people must never become one."""

import base64
import json

import pytest

from llm_server.accounts.naming import person_named
from llm_server.protocol.errors import ApiError

JWT, END_USER, ID = "HTTP_X_OPENWEBUI_USER_JWT", "HTTP_X_END_USER", "HTTP_X_OPENWEBUI_USER_ID"


def token(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.x"


@pytest.mark.parametrize(
    ("environ", "body", "name"),
    [
        ({JWT: token(sub="a1", name="Zoë")}, {}, "a1"),
        ({END_USER: "Müller"}, {}, "Müller"),  # Latin-1, as from Python's requests
        ({END_USER: "Müller".encode().decode("latin-1")}, {}, "Müller"),
        ({}, {"user": 111}, "111"),
        ({}, {"user": {"id": "a1", "name": "Ann"}}, "a1"),
        ({}, {"metadata": {"user_id": "a1"}}, "a1"),
        ({"QUERY_STRING": "user=M%C3%B6ller"}, {}, "Möller"),
        ({ID: "a1"}, {"user": "whom the person claims to be"}, "a1"),
        ({ID: "a1", END_USER: "a1"}, {}, "a1"),
    ],
)
def test_a_name_is_read_without_loss(environ, body, name):
    assert person_named(environ, body).name == name


@pytest.mark.parametrize(
    ("environ", "body", "cause"),
    [
        ({ID: "banned", END_USER: "another"}, {}, "name different people"),
        ({JWT: token(sub="banned"), END_USER: "another"}, {}, "name different people"),
        ({"QUERY_STRING": "user=a"}, {"user": "b"}, "name different people"),
        ({JWT: token(name="Zoë")}, {}, "sub"),
        ({JWT: "nonsense"}, {}, "sub"),
        ({}, {"user": ["a"]}, "a text or a whole number"),
        ({}, {"user": "M\ufffdller"}, "damaged"),
        ({}, {"user": "a" * 257}, "256"),
    ],
)
def test_a_doubtful_name_is_refused(environ, body, cause):
    with pytest.raises(ApiError, match=cause):
        person_named(environ, body)
