"""The settings and their defaults. schemas/config.json describes each one."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from llm_server.config.engine_settings import EngineSettings, Launch
from llm_server.config.limits import DEFAULT_TIER, Limits, Tier

Document = dict[str, Any]

MIB, GIB = 2**20, 2**30
_PUBLIC_ISSUERS = re.compile(
    r"//(accounts\.google\.com|gitlab\.com|huggingface\.co|codeberg\.org|orcid\.org|"
    r"appleid\.apple\.com|id\.twitch\.tv|slack\.com"
    r"|login\.microsoftonline\.com/(common|consumers|organizations|9188040d))"
)
PETALS_SLOTS = 2  # a peer's cache holds two sessions of full length by default
# A member's own PC cannot be trusted to say how much it can take, or that it is only busy.
BORROWED_DEFAULTS: Document = {"slots": 4, "optional": True, "first_token_timeout_seconds": 60}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter: its base model, and its folder or hub id."""

    base: str | None = None
    path: str | None = None
    hub: str | None = None


@dataclass(frozen=True)
class Rates:
    """What a prompt's token and a reply's token each count as. cost.lua has the same formula.

    A price for a million tokens is the same number as millionths of the money for one.
    """

    input: float = 1
    output: float = 1

    def of(self, prompt: float, output: float) -> int:
        # Rounded first, or 0.1 * 30 would count as 4.
        return math.ceil(round(prompt * self.input + output * self.output, 6))


@dataclass(frozen=True)
class Price(Rates):
    """The money that a provider takes for a million tokens, and for a minute of speech."""

    input: float = 0
    output: float = 0
    minute: float = 0

    def money(self, prompt: float, output: float, audio_seconds: float) -> int:
        """In millionths."""
        return self.of(prompt, output) + math.ceil(round(self.minute * audio_seconds / 60e-6, 6))


@dataclass(frozen=True)
class ModelSettings:
    """One entry of `models:`."""

    aliases: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    forced: Mapping[str, Any] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_sets: Sequence[str] = ()
    prompt_format: Document | None = None  # its `template` holds the file's text
    system_prompt: str | None = None
    hidden: bool = False
    context_length: int | None = None
    task: str | None = None
    tokenizer: str | None = None
    reasoning_field: str | None = None
    adapter: Adapter | None = None
    template_switches: Sequence[str] = ()
    fallback: str | None = None  # the model that answers while this one cannot
    fallback_after_seconds: float | None = None  # of waiting; None: only while it is down
    capabilities: Mapping[str, bool] = field(default_factory=dict)  # for the model list
    tokens_per_day: int | None = None  # of all members together
    cost: Rates | None = None  # in quotas; None counts each token once
    price: Price | None = None
    budget_per_month: float | None = None  # money, of all members together
    budget_per_member: float | None = None  # None: half of that
    fallback_only: bool = False  # members cannot ask for it by name


@dataclass(frozen=True)
class QueueSettings:
    """The section `queue:`."""

    max_wait_seconds: float = 600
    max_plain_wait_seconds: float = 80  # a CDN cuts a silent request at 100 s
    max_size: int = 10_000
    cached_token_weight: float = 0.1


@dataclass(frozen=True)
class HttpSettings:
    """The section `http:`."""

    max_body_bytes: int = 20 * MIB
    user_body_bytes: int = 48 * MIB
    process_body_bytes: int = 1024 * MIB
    read_timeout_seconds: float = 60
    write_timeout_seconds: float = 30
    failed_sign_ins_per_minute: int = 20
    invite_tries_per_hour: int = 100


@dataclass(frozen=True)
class ResponsesSettings:
    """The section `responses:`. The sizes are of compressed text."""

    keep_seconds: float = 0
    user_bytes: int = 16 * MIB
    total_bytes: int = 256 * MIB


@dataclass(frozen=True)
class BatchSettings:
    """The section `batches:`."""

    keep_days: float = 7
    user_bytes: int = 10**9
    total_bytes: int = 20 * 10**9


@dataclass(frozen=True)
class Webhook:
    """An address that alerts are posted to."""

    url: str = field(repr=False)
    kind: str | None = None  # None: as its address suggests


@dataclass(frozen=True)
class AlertSettings:
    """The section `alerts:`."""

    webhooks: Sequence[Webhook] = ()
    long_wait_seconds: float = 60
    min_free_disk_bytes: int = 2048 * MIB


@dataclass(frozen=True)
class Site:
    """The text on the pages."""

    name: str = "llm-server"
    notice: str = ""


@dataclass(frozen=True)
class SignIn:
    """One entry of `sign_in:`."""

    name: str
    kind: str
    client_id: str
    client_secret: str = field(repr=False)
    label: str = ""
    issuer: str = ""
    guild: str = ""
    org: str = ""
    url: str = ""  # of Discord or GitHub, if not their own
    tiers: Mapping[str, str] = field(default_factory=dict)  # by group, role or team, or "*"
    groups_claim: str = "groups"
    scopes: Sequence[str] = ()
    recheck_seconds: float = 3600
    trust_seconds: float = 7 * 86400
    params: Mapping[str, str] = field(default_factory=dict)  # of the request to sign in

    @property
    def admits_anyone(self) -> bool:
        """Whether everyone in the world can get an account that it lets in."""
        return "*" in self.tiers and bool(_PUBLIC_ISSUERS.search(self.issuer))

    @property
    def title(self) -> str:
        return self.label or {"discord": "Discord", "github": "GitHub"}.get(self.kind, self.name)


@dataclass(frozen=True)
class DeclaredKey:
    """A key that the config file declares by its hash."""

    user: str
    sha256: str
    tier: str | None = None
    admin: bool = False
    role: str | None = None


@dataclass(frozen=True)
class Config:
    """All settings, and the checked document that they were built from."""

    document: Document = field(repr=False)
    data_dir: str
    listen: str = "127.0.0.1:5000"
    processes: int = 2
    redis: str | None = field(default=None, repr=False)
    redis_prefix: str = "llm:"
    redis_may_lose_data: bool = False
    trusted_proxies: Sequence[str] = ()
    public_url: str | None = None
    site: Site = Site()
    gpus: Sequence[int] = ()  # each card's bytes; empty: as the driver tells
    engines: Mapping[str, EngineSettings] = field(default_factory=dict)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    default_model: str | None = None
    catch_all_model: str | None = None
    reasoning_field: str = "reasoning"
    tiers: Mapping[str, Tier] = field(default_factory=dict)
    default_tier: str = "default"
    anonymous_tier: str | None = None
    keys: Mapping[str, DeclaredKey] = field(default_factory=dict)  # by hash
    queue: QueueSettings = QueueSettings()
    http: HttpSettings = HttpSettings()
    out_of_range: Mapping[str, str] = field(default_factory=dict)
    shutdown_grace_seconds: float = 30
    usage_retention_days: int = 400
    responses: ResponsesSettings = ResponsesSettings()
    template_switches: Sequence[str] = ()
    alerts: AlertSettings = AlertSettings()
    groups: Mapping[str, Limits] = field(default_factory=dict)
    sign_in: Mapping[str, SignIn] = field(default_factory=dict)
    batches: BatchSettings | None = None  # None: no Files or Batch routes

    @cached_property
    def trusted_networks(self) -> tuple[IPv4Network | IPv6Network, ...]:
        return tuple(ip_network(text, strict=False) for text in self.trusted_proxies)


def from_document(document: Document) -> Config:
    """Build the settings from a document that the loader has checked."""
    values = dict(document)
    for name, section in (
        ("site", Site),
        ("queue", QueueSettings),
        ("http", HttpSettings),
        ("responses", ResponsesSettings),
    ):
        values[name] = section(**values.get(name, {}))
    values = _nested(values, "batches", BatchSettings)
    alerts = values.get("alerts", {})
    webhooks = [Webhook(**one) for one in alerts.get("webhooks", ())]
    values["alerts"] = AlertSettings(**alerts | {"webhooks": webhooks})
    values["engines"] = {
        # `serve` lists an engine that it is replacing as "NAME ID", beside its successor.
        key: engine_settings(key.partition(" ")[0], engine)
        for key, engine in values.get("engines", {}).items()
    }
    values["models"] = {
        name: _model_settings(model) for name, model in values.get("models", {}).items()
    }
    tiers = {name: _tier(tier) for name, tier in values.get("tiers", {}).items()}
    values["tiers"] = tiers = tiers or {"default": DEFAULT_TIER}
    values.setdefault("default_tier", "default" if "default" in tiers else next(iter(tiers)))
    values["groups"] = {name: Limits(**one) for name, one in values.get("groups", {}).items()}
    values["sign_in"] = {
        name: SignIn(name, **{"tiers": {"*": values["default_tier"]}, **one})
        for name, one in values.get("sign_in", {}).items()
    }
    values["anonymous_tier"] = values.pop("anonymous", {}).get("tier")
    values["keys"] = {key["sha256"]: DeclaredKey(**key) for key in values.get("keys", [])}
    return Config(document, **values)


def engine_settings(name: str, document: Document) -> EngineSettings:
    values = _nested(document, "launch", Launch)
    if document.get("launch", {}).get("initial_peers"):
        values.setdefault("slots", PETALS_SLOTS)
    if "run_by" in document:
        return EngineSettings(name, **BORROWED_DEFAULTS | values)
    return EngineSettings(name, **values, slots_follow_cache="slots" not in document)


def _model_settings(document: Document) -> ModelSettings:
    values = _nested(_nested(document, "cost", Rates), "price", Price)
    return ModelSettings(**_nested(values, "adapter", Adapter))


def _tier(document: Document) -> Tier:
    per_model = {name: Limits(**one) for name, one in document.get("per_model", {}).items()}
    values: Document = {**document, "per_model": per_model}
    return Tier(**values)


def _nested(values: Document, name: str, section: type) -> Document:
    return {**values, name: section(**values[name])} if name in values else values
