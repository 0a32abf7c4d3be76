"""Sign-in providers on loopback.

OpenID Connect is the real `oidc-provider`. Discord and GitHub are stand-ins, from their docs.
"""

import base64
import hashlib
import json
import secrets
import shutil
import threading
from urllib.parse import urlencode

import requests
from flask import Flask, abort, redirect, request
from werkzeug.serving import make_server

from tests.support.client import Client
from tests.support.processes import ROOT, Process, free_port, wait_for
from tests.support.tools import npm_tool

CLIENT = {"client_id": "llm", "client_secret": "secret-of-the-client"}


class OpenIdProvider(Process):
    """Whoever `be` last named is signed in there, and agrees to all."""

    def __init__(self, folder, callback):
        modules = npm_tool("oidc", "oidc-provider@9.16.1").parent
        (folder / "node_modules").symlink_to(modules)
        program = shutil.copy(ROOT / "tests/support/oidc_provider.mjs", folder)
        port, self._people, self._file = free_port(), {}, folder / "people.json"
        self.url = f"http://127.0.0.1:{port}"
        self.settings = {"kind": "oidc", "issuer": self.url, **CLIENT}
        client = json.dumps(CLIENT | {"redirect_uris": [callback]})
        self.spawn(["node", program, port, client, self._file], folder / "oidc.log")
        wait_for(lambda: requests.get(f"{self.url}/.well-known/openid-configuration").ok, 30)

    def be(self, subject, **claims):
        self._people[subject] = claims
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps({"present": subject, "people": self._people}))
        draft.replace(self._file)


class StandIn:
    """Discord and GitHub at one address. A person is {id, name, groups}; None groups is outside."""

    def __init__(self):
        self.person, self.failing = None, False
        self._grants = {}
        app = Flask(__name__)
        for path in ("/oauth2/authorize", "/login/oauth/authorize"):
            app.add_url_rule(path, view_func=self._authorize)
        for path in ("/api/oauth2/token", "/login/oauth/access_token"):
            app.add_url_rule(path, view_func=self._token, methods=["POST"])
        app.add_url_rule("/api/<version>/<path:path>", view_func=self._api)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()

    def _issue(self, *grant):
        self._grants[secret := secrets.token_hex(8)] = grant
        return secret

    def _authorize(self):
        asked = request.args
        assert asked["scope"] in ("identify guilds.members.read", "read:org")
        assert asked["code_challenge_method"] == "S256"
        answer = {
            "code": self._issue(self.person, asked["code_challenge"]),
            "state": asked["state"],
        }
        return redirect(f"{asked['redirect_uri']}?{urlencode(answer)}")

    def _token(self):
        form, github = request.form, "login" in request.path
        person, challenge = self._grants.pop(
            form.get("code") or form["refresh_token"], (None, None)
        )
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        proven = challenge in (None, base64.urlsafe_b64encode(digest).decode().rstrip("="))
        if not person or not proven or form["client_secret"] != CLIENT["client_secret"]:
            return {"error": "invalid_grant"}, 200 if github else 400
        token = {"access_token": self._issue(person, None), "token_type": "bearer"}
        if github:  # an OAuth app's token never ends
            assert "json" in request.headers["Accept"]
            return token
        return token | {"expires_in": 604800, "refresh_token": self._issue(person, None)}

    def _api(self, version, path):
        person = self._grants[request.headers["Authorization"].removeprefix("Bearer ")][0]
        groups, self.user_agent = person["groups"], request.headers["User-Agent"]
        if self.failing:
            abort(503)
        if path in ("users/@me", "user"):
            return {"id": person["id"], "username": person["name"], "login": person["name"]}
        if "sso" in person:
            return {"message": "SAML"}, 403, {"X-GitHub-SSO": f"required; url={person['sso']}"}
        if groups is None or path not in (
            "users/@me/guilds/42/member",
            "user/memberships/orgs/lab",
            "user/teams",
        ):
            abort(404)
        if path == "user/teams":
            elsewhere = [{"slug": "777", "organization": {"login": "other"}}] * 100
            teams = elsewhere + [{"slug": one, "organization": {"login": "Lab"}} for one in groups]
            return teams[100 * (int(request.args["page"]) - 1) :][:100]
        return {
            "roles": groups,
            "pending": False,
            "state": "active",
            "flags": person.get("flags", 0),
        }


def sign_in(server, provider, link_key=None, confirmed=False):
    """As a browser does it. Returns a client of the session, or the refusal or question."""
    with requests.Session() as browser:
        way = provider + "?confirmed" * confirmed
        url = f"{server.url}/member/sign-in/{way}"
        if link_key:
            key = {"Authorization": f"Bearer {link_key}"}
            url = browser.post(f"{server.url}/member/api/link/{way}", headers=key).json()["url"]
        landed = browser.get(url)
        assert landed.url == f"{server.url}/member", landed.text
        outcome = browser.post(f"{server.url}/member/api/session").json()
        assert browser.post(f"{server.url}/member/api/session").json() == {}
    if "key" in outcome:
        return Client(server.url, outcome["key"])
    return outcome.get("question") or outcome["problem"]
