"""An admin's request that makes keys is sent again, because its reply was lost."""

import pytest

from tests.support.client import Client

pytestmark = pytest.mark.slow

AGAIN = {"Idempotency-Key": "0123456789abcdef"}


@pytest.fixture(scope="module")
def server(module_stack):
    return module_stack.server(module_stack.engine())


@pytest.mark.parametrize(
    ("operation", "arguments"),
    [
        ("keys/create", {"user": "new", "only": "new_user"}),
        ("keys/import", {"csv": "user\nann\nbob"}),
    ],
)
def test_it_gets_the_same_keys(server, member, operation, arguments):
    admin = member(server, admin=True)
    first = admin.post(f"/admin/api/{operation}", arguments, AGAIN).json()["data"]
    keys = server.admin("keys/list")
    assert admin.post(f"/admin/api/{operation}", arguments, AGAIN).json()["data"] == first
    assert server.admin("keys/list") == keys


def test_an_admin_who_replaces_their_own_key_still_gets_the_new_one(server, member):
    admin = member(server, admin=True)
    made = admin.post("/admin/api/keys/create", {"user": "other"}, AGAIN)
    first = admin.post("/admin/api/keys/rotate", {"key": admin.key}, AGAIN).json()["data"]
    again = admin.post("/admin/api/keys/rotate", {"key": admin.key}, AGAIN).json()["data"]
    assert again["key"] == first["key"] and Client(server.url, first["key"]).chat().ok
    assert (
        made.ok
        and admin.post("/admin/api/keys/create", {"user": "other"}, AGAIN).status_code == 401
    )
    assert admin.post("/admin/api/keys/rotate", {"key": admin.key}).status_code == 401
