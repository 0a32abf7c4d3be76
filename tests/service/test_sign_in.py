"""Signing in: OpenID Connect against a real provider, Discord and GitHub against stand-ins."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from tests.support import batches
from tests.support.client import Client, chat_body, error_of, script
from tests.support.processes import wait_for
from tests.support.providers import CLIENT, OpenIdProvider, StandIn, sign_in

pytestmark = pytest.mark.slow

TIERS = {"chat": {}, "agent": {}, "special": {}}


def new_key(session):
    return Client(session.url, session.post("/member/api/keys/create", {}).json()["key"])


@pytest.fixture(scope="module")
def uni(module_stack, need, tmp_path_factory):
    need("node")
    server = module_stack.server(
        module_stack.engine(), tiers=TIERS, batches={}, options={"start": False}
    )
    callback = f"{server.url}/member/callback/uni"
    provider = module_stack.enter_context(OpenIdProvider(tmp_path_factory.mktemp("oidc"), callback))
    mapping = {"tiers": {"staff": "agent", "students": "chat"}, "recheck_seconds": 1}
    server.write(processes=2, sign_in={"uni": provider.settings | mapping})
    server.start()
    return server, provider


def test_groups_give_the_tier_and_leaving_ends_access(uni):
    server, provider = uni
    ada = {"email": "ada@uni.example", "email_verified": True}
    provider.be("1", groups=["students", "staff"], **ada)
    client = new_key(sign_in(server, "uni"))
    assert client.chat().ok
    assert (client.usage()["user"], client.usage()["tier"]) == ("ada@uni.example", "agent")
    provider.be("1", groups=["students"], **ada)
    wait_for(lambda: client.usage()["tier"] == "chat")
    provider.be("1", groups=["alumni"], **ada)
    wait_for(lambda: not client.chat().ok)
    assert error_of(client.chat(), 403)["code"] == "access_ended"
    assert "not in the group" in sign_in(server, "uni")
    assert [row["user"] for row in server.admin("users/list", status="left")] == ["ada@uni.example"]
    provider.be("1", groups=["students"], **ada)
    wait_for(lambda: client.chat().ok)
    told = [entry["text"] for entry in server.admin("audit")]
    assert any(text.startswith("ended the access of ada@") for text in told)
    assert "/member/callback/uni" in server.cli("doctor", check=False).stdout


def test_an_identity_is_its_id_and_a_ban_holds_it(uni):
    server, provider = uni
    server.key("prof@uni.example"), server.key("prof")
    provider.be("2", groups=["students"], email="prof@uni.example", email_verified=False)
    assert sign_in(server, "uni").usage()["user"] == "prof 2"
    server.admin("users/ban", user="prof 2", reason="Spam")
    provider.be("2", groups=["students"], preferred_username="a new name")
    assert sign_in(server, "uni").endswith("suspended: Spam")
    assert "suspended" in sign_in(server, "uni", link_key=server.key())


def test_an_invited_member_links_and_recovers_a_lost_key(uni, tmp_path):
    server, provider = uni
    lost = server.admin("redeem", invite=server.admin("invites/create")[0]["code"], user="bob")
    provider.be("3", groups=["staff"], preferred_username="robert")
    assert sign_in(server, "uni", link_key=lost["key"]).usage()["user"] == "bob"
    assert "belongs to another member" in sign_in(server, "uni", link_key=server.key())
    server.admin("users/tier", user="bob", tier="special")
    server.cli("backup", tmp_path / "backup.json")
    assert not any(
        key.get("session") for key in json.loads((tmp_path / "backup.json").read_text())["keys"]
    )
    server.admin("users/delete", user="bob")
    server.cli("restore", tmp_path / "backup.json", "--replace", "--exactly")
    session = sign_in(server, "uni")
    found = Client(
        server.url, session.post("/member/api/keys/rotate", {"key": lost["id"]}).json()["key"]
    )
    assert (found.usage()["user"], found.usage()["tier"]) == ("bob", "special")
    assert Client(server.url, lost["key"]).chat().status_code == 401
    assert session.post("/member/api/sign-out", {}).ok and session.chat().status_code == 401


def test_linking_lifts_no_invites_terms_and_revoking_the_invite_frees_no_banned_identity(uni):
    server, provider = uni
    code = server.admin("invites/create", tier="special", keys_expire="30d")[0]["code"]
    made = server.admin("redeem", invite=code, user="pupil")
    provider.be("5", groups=["staff"])
    usage = new_key(sign_in(server, "uni", link_key=made["key"])).usage()
    assert (usage["tier"], usage["key"]["expires"]) == ("special", made["expires"])
    server.admin("users/ban", user="pupil")
    server.admin("invites/revoke", invite=code, with_members=True)
    assert "suspended" in sign_in(server, "uni")


@pytest.mark.parametrize(
    "kind", [{"limits": {"tokens_per_day": 1000}}, {"expires": "4s"}, {"role": "viewer"}]
)
def test_a_key_with_a_cap_an_end_or_a_role_may_not_link(uni, member, kind):
    reply = member(uni[0], **kind).post("/member/api/link/uni", {})
    assert error_of(reply, 403)["code"] == "not_allowed"


def test_a_link_keeps_a_set_tier_and_ends_with_the_leaked_key_that_made_it(uni):
    server, provider = uni
    key = server.key("set", tier="special")
    provider.be("6", groups=["staff"], preferred_username="thief")
    session = sign_in(server, "uni", link_key=key)
    made = new_key(session)
    assert made.usage()["tier"] == "special"
    batch = batches.start(session, batches.lines(99, chat_body(script(first=1))))
    owner = Client(server.url, server.admin("keys/rotate", key=key, leaked=True)["key"])
    assert [one.chat().status_code for one in (session, made)] == [401, 401]
    assert batches.ended(owner, batch)["status"] == "cancelled"
    assert "Or start another account" in sign_in(server, "uni")
    assert sign_in(server, "uni", confirmed=True).usage()["user"] != "set"


def test_a_member_whose_key_leaked_can_keep_their_own_sign_in(uni, member):
    server, provider = uni
    provider.be("10", groups=["staff"])
    sign_in(server, "uni", link_key=(client := member(server, "kim")).key)
    assert client.post("/member/api/rotate", {"leaked": True, "keep_sign_in": True}).ok
    assert sign_in(server, "uni").usage()["user"] == "kim"


def test_linking_asks_before_it_closes_a_used_account_and_brings_its_files(uni, member):
    server, provider = uni
    provider.be("11", groups=["staff"], preferred_username="by accident")
    own, second = member(server), new_key(sign_in(server, "uni"))
    file = batches.upload(second, "{}").json()["id"]
    assert "its 1 keys end" in sign_in(server, "uni", link_key=own.key) and second.chat().ok
    sign_in(server, "uni", link_key=own.key, confirmed=True)
    wait_for(lambda: own.get(f"/v1/files/{file}").ok)
    assert second.chat().status_code == 401


def test_a_member_who_signed_in_before_linking_can_still_link(uni):
    server, provider = uni
    key = server.key("early")
    provider.be("7", groups=["staff"], preferred_username="second")
    assert sign_in(server, "uni").usage()["user"] == "second"
    assert sign_in(server, "uni", link_key=key).usage()["user"] == "early"
    assert sign_in(server, "uni").usage()["user"] == "early"


def test_a_link_cannot_be_finished_after_signing_out(uni):
    server, provider = uni
    browser, key = requests.Session(), {"Authorization": f"Bearer {server.key('gone')}"}
    provider.be("8", groups=["staff"])
    url = browser.post(f"{server.url}/member/api/link/uni", headers=key).json()["url"]
    browser.post(f"{server.url}/member/api/sign-out", headers=key)
    browser.get(url)
    assert "not started here" in browser.post(f"{server.url}/member/api/session").json()["problem"]


def until_callback(browser, server):
    url = f"{server.url}/member/sign-in/uni"
    while "/member/callback/" not in url:
        url = requests.compat.urljoin(
            url, browser.get(url, allow_redirects=False).headers["Location"]
        )
    return url


def test_state_nonce_and_pkce_are_each_checked(uni):
    server, provider = uni
    provider.be("4", groups=["staff"])

    def problem(browser, url):
        browser.get(url)
        return browser.post(f"{server.url}/member/api/session").json()["problem"]

    def begun(browser):
        url = browser.get(f"{server.url}/member/sign-in/uni", allow_redirects=False).headers[
            "Location"
        ]
        return url, {name: value[0] for name, value in parse_qs(urlsplit(url).query).items()}

    victim = requests.Session()
    stolen = until_callback(requests.Session(), server)
    begun(victim)
    assert "not started here" in problem(victim, stolen)
    state = begun(victim)[1]["state"]
    code = parse_qs(urlsplit(stolen).query)["code"][0]
    assert "invalid_grant" in problem(
        victim, f"{stolen.partition('?')[0]}?code={code}&state={state}"
    )
    url, asked = begun(victim)
    assert "nonce" in problem(victim, url.replace(asked["nonce"], "replayed"))


@pytest.mark.parametrize(
    "where", [{"kind": "discord", "guild": "42"}, {"kind": "github", "org": "lab"}]
)
def test_discord_and_github(stack, where):
    provider = stack.enter_context(StandIn())
    settings = {"url": provider.url, "tiers": {"*": "chat", "777": "agent"}, "recheck_seconds": 1}
    settings |= CLIENT | where
    server = stack.server(stack.engine(), tiers=TIERS, sign_in={"club": settings})
    provider.person = cai = {"id": 7, "name": "cai", "groups": None}
    assert "not in the group" in sign_in(server, "club") and not server.admin("users/list")
    cai["groups"] = []
    client = new_key(sign_in(server, "club"))
    assert client.usage()["tier"] == "chat"
    cai["groups"] = ["777"]
    wait_for(lambda: client.usage()["tier"] == "agent")
    provider.person = {"id": 8, "name": "cai", "groups": []}  # someone has taken over the name
    assert sign_in(server, "club").usage()["user"] == "cai 2"

    provider.failing = True
    wait_for(lambda: "did not confirm" in server.log)
    assert client.chat().ok
    server.write(sign_in={"club": settings | {"trust_seconds": 5}})
    wait_for(lambda: not client.chat().ok)
    assert "Sign in at /member" in error_of(client.chat(), 403)["message"]
    provider.failing, provider.person = False, cai
    assert sign_in(server, "club") and client.chat().ok
    cai["groups"] = None
    wait_for(lambda: "no longer in the group" in client.chat().text)
    assert not any(secret in server.log for secret in (*provider._grants, CLIENT["client_secret"]))


def test_linking_and_unlinking_makes_no_new_quota_and_leaves_no_tier(uni):
    server, provider = uni
    key, names = server.key("loop"), set()
    provider.be("9", groups=["staff"], preferred_username="spare")
    for _ in range(2):
        assert sign_in(server, "uni", key, confirmed=True).usage()["tier"] == "agent"
        key = server.admin("keys/rotate", key=key, leaked=True)["key"]
        assert Client(server.url, key).usage()["tier"] == "chat"
        names.add(sign_in(server, "uni", confirmed=True).usage()["user"])
    assert names == {"spare"}
