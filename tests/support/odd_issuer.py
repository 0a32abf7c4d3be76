"""An OpenID provider with the habits of real ones, as their docs and source describe them."""

import time
from urllib.parse import urlencode

from flask import Flask, redirect, request
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey
from werkzeug.serving import make_server

from tests.support.providers import CLIENT, StandIn

KEY = RSAKey.generate_key(2048, {"kid": "one"})


class OddIssuer(StandIn):
    """`behave` sets its habits. `asked` has the parameters of each authorization request."""

    def __init__(self):
        app = Flask(__name__)
        app.add_url_rule("/<name>/.well-known/openid-configuration", view_func=self._discovery)
        app.add_url_rule("/authorize", view_func=self._authorize)
        app.add_url_rule("/token", view_func=self._token, methods=["POST"])
        app.add_url_rule("/keys", view_func=self._keys)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.behave()

    def behave(self, claims=(), access_claims=(), refuse=lambda asked: None):
        self._claims, self._access_claims, self._refuse = dict(claims), dict(access_claims), refuse
        self.asked = []

    def _discovery(self, name):
        return {
            "issuer": f"{self.url}/{name}",
            "authorization_endpoint": f"{self.url}/authorize?as={name}",
            "token_endpoint": f"{self.url}/token?as={name}",
            "jwks_uri": f"{self.url}/keys?as={name}",
            "scopes_supported": ["openid", "profile", "offline_access"],
            "id_token_signing_alg_values_supported": ["HS256" if name == "authentik" else "RS256"],
        } | ({"msgraph_host": "graph.invalid"} if name == "entra" else {})

    def _keys(self):
        return {} if request.args["as"] == "authentik" else {"keys": [KEY.as_dict(private=False)]}

    def _authorize(self):
        self.asked.append(asked := request.args.to_dict())
        answer = (self._refuse(asked) or {"code": "a"}) | {"state": asked["state"]}
        return redirect(f"{asked['redirect_uri']}?{urlencode(answer)}")

    def _token(self):
        name, now = request.args["as"], int(time.time())
        claims = {
            "iss": f"{self.url}/{name}",
            "aud": "llm",
            "sub": name,
            "iat": now,
            "exp": now + 99,
        }
        claims |= {"nonce": self.asked[-1]["nonce"], **self._claims}
        header, key = {"alg": "RS256", "kid": "one"}, KEY
        if name == "authentik":
            header, key = {"alg": "HS256"}, OctKey.import_key(CLIENT["client_secret"])
        tokens = {"id_token": claims, "access_token": self._access_claims}
        return {
            "token_type": "Bearer",
            **{one: jwt.encode(header, of, key) for one, of in tokens.items()},
        }
