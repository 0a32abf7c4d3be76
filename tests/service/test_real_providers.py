"""Where real sign-in providers differ from the standard's plain case."""

import pytest

from tests.support.odd_issuer import OddIssuer
from tests.support.providers import CLIENT, StandIn, sign_in

pytestmark = pytest.mark.slow

STAFF = {"groups": ["staff"]}


@pytest.fixture(scope="module")
def issuer(module_stack):
    return module_stack.enter_context(OddIssuer())


@pytest.fixture(scope="module")
def clubs(module_stack):
    return module_stack.enter_context(StandIn())


@pytest.fixture(scope="module")
def server(module_stack, issuer, clubs):
    names = {one: one for one in ("entra", "authelia", "keycloak", "authentik")} | {
        "google": "accounts.google.com"
    }
    providers = {
        name: {
            "kind": "oidc",
            "issuer": f"{issuer.url}/{path}",
            "tiers": {"staff": "default"},
            **CLIENT,
        }
        for name, path in names.items()
    }
    providers["roles"] = providers["keycloak"] | {"groups_claim": "realm_access.roles"}
    providers["google"] |= {"groups_claim": "hd", "tiers": {"uni.example": "default"}}
    shared = {"url": clubs.url, "tiers": {"*": "default"}, **CLIENT}
    providers["discord"] = {"kind": "discord", "guild": "42", **shared}
    providers["github"] = {"kind": "github", "org": "lab", **shared}
    return module_stack.server(module_stack.engine(), sign_in=providers)


def test_entra_is_not_asked_for_consent_and_its_overage_is_named(server, issuer):
    issuer.behave(STAFF, refuse=lambda asked: "prompt" in asked and {"error": "consent_required"})
    assert sign_in(server, "entra").chat().ok
    issuer.behave({"_claim_names": {"groups": "src1"}})
    assert "app roles" in sign_in(server, "entra")
    assert not server.admin("users/list", status="left")


def test_authelia_refuses_a_scope_that_it_lists(server, issuer):
    issuer.behave(
        STAFF, refuse=lambda asked: "offline" in asked["scope"] and {"error": "invalid_scope"}
    )
    assert sign_in(server, "authelia").chat().ok
    issuer.behave(refuse=lambda _: {"error": "invalid_scope", "error_description": "No profile"})
    assert "No profile" in sign_in(server, "authelia") and len(issuer.asked) == 2


def test_google_is_asked_for_a_refresh_token_and_a_domain_keeps_others_out(server, issuer):
    issuer.behave({"hd": "uni.example"})
    assert sign_in(server, "google").chat().ok and issuer.asked[0]["access_type"] == "offline"
    issuer.behave({"sub": "private"})
    assert "sent no `hd`" in sign_in(server, "google")


def test_keycloaks_group_paths_and_its_roles_in_the_access_token(server, issuer):
    issuer.behave({"groups": ["/staff"]})
    assert sign_in(server, "keycloak").chat().ok
    issuer.behave(access_claims={"realm_access": {"roles": ["staff"]}})
    assert sign_in(server, "roles").chat().ok


def test_authentik_signs_with_the_clients_secret(server, issuer):
    issuer.behave(STAFF)
    assert sign_in(server, "authentik").chat().ok
    for wrong in ({"aud": "other"}, {"nonce": "replayed"}, {"exp": 1}):
        issuer.behave(STAFF | wrong)
        assert "no usable answer" in sign_in(server, "authentik")


def test_discords_guests_and_githubs_single_sign_on(server, clubs):
    clubs.person = {"id": 1, "name": "guest", "groups": [], "flags": 16}
    assert "not in the group" in sign_in(server, "discord")
    assert clubs.user_agent.startswith("DiscordBot (")
    clubs.person = {"id": 2, "name": "ann", "groups": [], "sso": "https://sso.invalid/lab"}
    assert "https://sso.invalid/lab" in sign_in(server, "github")


def test_the_check_says_when_the_whole_world_is_let_in(stack):
    google = {"kind": "oidc", "issuer": "https://accounts.google.com", "tiers": {"*": "default"}}
    server = stack.server(sign_in={"google": google | CLIENT}, options={"start": False})
    report = server.cli("config", "check", check=False)
    assert "whole world" in report.stdout + report.stderr
