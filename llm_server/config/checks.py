"""What the schema cannot say: addresses, files, and names that refer to each other.

The checks also put values into their one form: absolute paths, bare URLs, template text.
"""

import json
import os
import re
from ipaddress import ip_network
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from jinja2 import TemplateSyntaxError

from llm_server.config.cost_checks import check_costs
from llm_server.config.engine_settings import MOST_DEFAULT_SLOTS, has_version
from llm_server.config.gpu_checks import check_gpus, check_placing
from llm_server.config.problems import Place, Problems, nearest
from llm_server.config.reader import parse_number
from llm_server.config.settings import MIB, Document
from llm_server.config.templates import compile_template
from llm_server.config.text import NAME_RULE, NotTextError, decode, tidy_name

_REDIS_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_REDIS_OPTIONS = ("db", "username", "password", "sentinel_password", "client_name")
_OWN_FORMAT = frozenset({"opening", "closing", "system", "user", "assistant", "tool"})
# What each kind needs, and may have. Anyone can get an account at some OpenID providers, so for
# those the operator must say who is let in.
_PROVIDER_KEYS = {
    "oidc": (("issuer", "tiers"), ("groups_claim", "scopes")),
    "discord": (("guild",), ("tiers", "url")),
    "github": (("org",), ("tiers", "url")),
}


class Checker:
    """Checks one config document, whose relative paths start at `folder`."""

    def __init__(self, folder: Path, problems: Problems) -> None:
        self._folder = folder
        self._fail = problems.add
        self.files: list[Path] = []

    def check(self, document: Document) -> None:
        document["data_dir"] = str(self._path(document.get("data_dir", "data")))
        self._addresses(document)
        check_gpus(document, self._fail)
        urls: dict[str, str] = {}
        for name, engine in document.get("engines", {}).items():
            self._engine(name, engine)
            if "url" in engine and urls.setdefault(engine["url"], name) != name:
                self._fail(("engines", name, "url"), f"'{urls[engine['url']]}' has this URL too")
        self._models(document.get("models", {}))
        check_costs(document, self._fail)
        self._tier_names(document)
        self._webhooks(document.get("alerts", {}).get("webhooks", []))
        for name, provider in document.get("sign_in", {}).items():
            self._sign_in(provider, ("sign_in", name))

    def _sign_in(self, provider: Document, place: Place) -> None:
        needed, optional = _PROVIDER_KEYS[provider["kind"]]
        others = {key for pair in _PROVIDER_KEYS.values() for key in (*pair[0], *pair[1])}
        for key in needed:
            if key not in provider:
                self._fail(place, f"`kind: {provider['kind']}` needs `{key}`")
        for key in provider.keys() & others - {*needed, *optional}:
            self._fail((*place, key), f"does not go with `kind: {provider['kind']}`")
        for key in provider.keys() & {"issuer", "url"}:
            provider[key] = provider[key].strip().partition("/.well-known/")[0]
            if not re.match(r"https://\w|http://(127\.0\.0\.1|localhost)([:/]|$)", provider[key]):
                self._fail((*place, key), "expected a URL that starts with https://")

    def _webhooks(self, webhooks: list[str | Document]) -> None:
        for index, given in enumerate(webhooks):
            webhook = webhooks[index] = {"url": given} if isinstance(given, str) else given
            webhook["url"] = webhook["url"].strip()
            if not re.fullmatch(r"https?://[^\s/?#]+[!-~]*", webhook["url"]):
                self._fail(
                    ("alerts", "webhooks", index), "expected a URL that starts with https://"
                )

    def _path(self, text: str) -> Path:
        return (self._folder / os.path.expanduser(text)).resolve()

    def _addresses(self, document: Document) -> None:
        if "listen" in document:
            found = re.fullmatch(r"(?:(\[[\da-fA-F:.]+\]|[\w.-]*):)?(\d{1,5})", document["listen"])
            if found and 0 < int(found[2]) < 65536:
                document["listen"] = f"{found[1] or '127.0.0.1'}:{found[2]}"
            else:
                self._fail(("listen",), "expected HOST:PORT, such as 127.0.0.1:5000")
        if "redis" in document:
            self._redis(document["redis"])
        if "public_url" in document:
            document["public_url"] = self._url(document["public_url"], ("public_url",))
        for index, network in enumerate(document.get("trusted_proxies", [])):
            try:
                ip_network(network, strict=False)
            except ValueError:
                self._fail(("trusted_proxies", index), f"'{network}' is no IP address or network")

    def _redis(self, url: str) -> None:
        scheme = url.partition("://")[0]
        hosts = r"(?:[^/]*@)?(?:(?:\[[\da-fA-F:]+\]|[\w.-]+)(?::\d{1,5})?,?)"
        if scheme not in _REDIS_SCHEMES:
            self._fail(("redis",), "expected a URL such as redis://127.0.0.1:6379/0")
        elif "#" in url or re.search(r"://[^@]*:[^@]*[/?][^@=]*@", url):
            self._fail(("redis",), "in a password, write # as %23, / as %2F and ? as %3F")
        elif any(int(port) > 65535 for port in re.findall(r":(\d+)(?=[,/?]|$)", url)):
            self._fail(("redis",), "a port is at most 65535")
        elif unknown := [
            name
            for name in parse_qs(url.partition("?")[2])
            if name not in _REDIS_OPTIONS and not (name.startswith("ssl_") and "rediss" in scheme)
        ]:
            self._fail(("redis",), f"unknown option '{unknown[0]}'; for TLS, start with rediss://")
        elif "sentinel" in scheme:
            if not re.fullmatch(rf"[^/]+//{hosts}++/[\w.-]+(/\d+)?(\?.*)?", url):
                self._fail(("redis",), f"expected {scheme}://HOST:PORT,HOST:PORT/SERVICE")
        elif scheme != "unix" and not re.fullmatch(rf"[^/]+//{hosts}(/\d*)?(\?.*)?", url):
            self._fail(("redis",), f"expected {scheme}://[:PASSWORD@]HOST[:PORT][/NUMBER]")

    def _url(self, text: str, place: Place, root: str = "/v1") -> str:
        """Without a route, and without the `root` that we add ourselves."""
        url = re.sub(r"(/chat/completions|/completions|/models)?/*$", "", text.strip())
        url = url if "://" in url else f"http://{url}"
        if not has_version(shorter := url.removesuffix(root).rstrip("/")):
            url = shorter
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not re.fullmatch(r"[!-~]+", url) or re.search(r"[?#@]", url):
            self._fail(place, "expected a URL such as http://127.0.0.1:8000")
        return url

    def _ram_cache(self, engine: Document, place: Place) -> None:
        wanted = str(engine.pop("ram_cache")).strip().lower()
        size = parse_number(wanted) or 0
        if wanted in ("auto", "true", "yes", "on"):
            engine["ram_cache"] = "auto"
        elif size >= MIB and engine.get("kind", "vllm") == "vllm":
            engine["ram_cache"] = int(size)
        elif size >= MIB:
            self._fail(place, "only vLLM can have a cache in RAM")
        elif wanted not in ("none", "false", "no", "off", "0"):
            self._fail(place, "expected auto, none, or a size with its unit, such as 64GiB")

    def _engine(self, name: str, engine: Document) -> None:
        place = ("engines", name)
        if ("url" in engine) == ("launch" in engine):
            self._fail(place, "give either `url` or `launch`")
        if "url" in engine:
            root = "/api/v1" if engine.get("kind") == "petals" else "/v1"
            engine["url"] = self._url(engine["url"], (*place, "url"), root)
        if not re.fullmatch(r"[ -~]*", engine.get("api_key", "")):
            self._fail((*place, "api_key"), "must be one line of ASCII")
        launch = engine.get("launch", {})
        if launch.get("model", "").startswith((".", "~")):
            launch["model"] = str(self._path(launch["model"]))
        if "/" in launch.get("python", ""):
            # Not resolved: a venv's interpreter is a link, and the link's place matters.
            launch["python"] = str(self._folder / os.path.expanduser(launch["python"]))
        for index, argument in enumerate(launch.get("args", [])):
            if argument.partition("=")[0] in ("--host", "--port", "--api-key", "--uds"):
                self._fail((*place, "launch", "args", index), f"llm-server sets {argument} itself")
        if engine.get("kind", "vllm") != "vllm":
            for key in engine.keys() & {"pacing", "chat_speed"}:
                self._fail((*place, key), "only vLLM can have the pacer")
        elif "chat_speed" in engine and engine.get("pacing") is False:
            self._fail((*place, "chat_speed"), "it needs the pacer; remove `pacing: false`")
        if "ram_cache" in engine:
            self._ram_cache(engine, (*place, "ram_cache"))
        if "run_by" in engine and not ("url" in engine and engine.get("models")):
            self._fail((*place, "run_by"), "give its `url`, and the `models` that it may serve")
        check_placing(engine, place, self._fail)
        if engine.get("reserved_slots", 0) >= engine.get("slots", MOST_DEFAULT_SLOTS):
            self._fail((*place, "reserved_slots"), "must be less than `slots`")
        if engine.get("kind") == "petals" and launch and not launch.get("command"):
            self._swarm(launch, (*place, "launch"))
            return
        for key in launch.keys() & {"initial_peers", "dht_prefix"}:
            self._fail((*place, "launch", key), "goes with `kind: petals`, and no `command`")
        if engine.get("kind") == "petals" and "models" not in engine:
            self._fail(place, "Petals does not list its models; name them in `models`")
        if engine.get("kind") == "lorax" and launch and not launch.get("command"):
            self._fail((*place, "launch"), "LoRAX needs a `command` that starts it")

    def _swarm(self, launch: Document, place: Place) -> None:
        peers = launch["initial_peers"] = [one.strip() for one in launch.get("initial_peers", ())]
        if not peers:
            choice = "your swarm's addresses, or `public`, whose peers can read every prompt"
            self._fail(place, f"Petals needs `initial_peers`: {choice}")
        for index, peer in enumerate(peers if peers != ["public"] else ()):
            if not re.fullmatch(r"(/[\w.:-]+){2,}/p2p/[A-Za-z0-9]{40,}", peer):
                expected = (
                    "an address such as /ip4/10.0.0.7/tcp/31337/p2p/PEER_ID, or only `public`"
                )
                self._fail((*place, "initial_peers", index), f"expected {expected}")
        if os.path.isabs(launch["model"]) and "dht_prefix" not in launch:
            self._fail(place, "a folder needs `dht_prefix`, the name that the swarm's servers use")

    def _models(self, models: Document) -> None:
        owners = {name: name for name in models}
        for name, model in models.items():
            place = ("models", name)
            for index, alias in enumerate(model.get("aliases", [])):
                if owners.setdefault(alias, name) != name:
                    self._fail((*place, "aliases", index), f"'{alias}' means '{owners[alias]}'")
            if isinstance(model.get("prompt_format"), str):
                model["prompt_format"] = {"name": model["prompt_format"]}
            if "prompt_format" in model:
                self._prompt_format(model["prompt_format"], (*place, "prompt_format"))
            if "adapter" in model:
                self._adapter(model["adapter"], models, (*place, "adapter"))
            if "tokenizer" in model:
                path = self._path(model["tokenizer"])
                if path.exists():
                    model["tokenizer"] = str(path / "tokenizer.json" if path.is_dir() else path)
                elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)", model["tokenizer"]):
                    self._fail((*place, "tokenizer"), f"{path} does not exist")
        for name, model in models.items():
            self._fallback(name, model, models.get(owners.get(model.get("fallback"), ""), {}))

    def _fallback(self, name: str, model: Document, target: Document) -> None:
        place = ("models", name, "fallback")
        if "fallback" not in model:
            if "fallback_after_seconds" in model:
                self._fail((*place[:2], "fallback_after_seconds"), "goes with `fallback`")
        elif target is model:
            self._fail(place, "a model cannot be its own fallback")
        elif "fallback" in target:
            self._fail(place, f"'{model['fallback']}' has a fallback too; chains are not followed")
        elif "adapter" in model or model.get("task", "generate") != "generate":
            self._fail(place, "only a model that writes text, and is no adapter, can have one")

    def _prompt_format(self, spec: Document, place: Place) -> None:
        if ("name" in spec) + ("template" in spec) + bool(_OWN_FORMAT & spec.keys()) != 1:
            self._fail(place, "give one of: `name`, `template`, or the text around each role")
        if "stop_at_any_hashes" in spec and spec.get("name") != "hashes":
            self._fail((*place, "stop_at_any_hashes"), "goes with `name: hashes`")
        if "template" in spec:
            path = self._path(spec["template"])
            self.files.append(path)
            try:
                spec["template"] = decode(path.read_bytes())
                compile_template(spec["template"])
            except (OSError, NotTextError) as error:
                self._fail((*place, "template"), f"cannot read {path}: {error}")
            except TemplateSyntaxError as error:
                self._fail((*place, "template"), f"{path}:{error.lineno}: {error.message}")

    def _adapter(self, adapter: Document, models: Document, place: Place) -> None:
        if ("path" in adapter) == ("hub" in adapter):
            self._fail(place, "give either `path` or `hub`")
        if "adapter" in models.get(adapter.get("base", ""), {}):
            self._fail((*place, "base"), "is an adapter itself")
        if "path" in adapter:
            adapter["path"] = str(folder := self._path(adapter["path"]))
            if not (folder / "adapter_config.json").is_file():
                self._fail((*place, "path"), f"there is no adapter_config.json in {folder}")
            if (file := folder / "tokenizer_config.json").is_file():
                try:
                    json.loads(file.read_bytes())
                except (OSError, ValueError) as error:
                    self._fail((*place, "path"), f"cannot read {file}: {error}")

    def _tier_names(self, document: Document) -> None:
        tiers = list(document.get("tiers") or ["default"])
        named: dict[Place, str | None] = {
            ("default_tier",): document.get("default_tier"),
            ("anonymous", "tier"): document.get("anonymous", {}).get("tier"),
        }
        for name, provider in document.get("sign_in", {}).items():
            for group, tier in provider.get("tiers", {}).items():
                named["sign_in", name, "tiers", group] = tier
        hashes: set[str] = set()
        for index, key in enumerate(document.get("keys", [])):
            named["keys", index, "tier"] = key.get("tier")
            key["sha256"] = key["sha256"].lower()
            if key.get("role") == "admin":
                key["admin"] = bool(key.pop("role"))
            if key["sha256"] in hashes:
                self._fail(("keys", index, "sha256"), "this key is declared twice")
            hashes.add(key["sha256"])
            key["user"] = tidy_name(key["user"])
            if key["user"] is None:
                self._fail(("keys", index, "user"), NAME_RULE)
        for place, tier in named.items():
            if tier is not None and tier not in tiers:
                self._fail(place, f"unknown tier '{tier}'; {nearest(tier, tiers)}")
