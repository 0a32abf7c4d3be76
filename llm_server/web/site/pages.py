"""The three pages, and the documents for machines."""

import json
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress

from flask import Blueprint, Response, render_template, request
from prometheus_client import CONTENT_TYPE_LATEST

from llm_server.config.limits import Limits
from llm_server.config.settings import ModelSettings
from llm_server.policy.costs import cost_text
from llm_server.policy.model import Model, generates
from llm_server.protocol.events import Json
from llm_server.protocol.words import clock_text, duration_text
from llm_server.store.connection import StoreUnavailableError
from llm_server.web.server.service import Service
from llm_server.web.site.openapi import openapi_document

_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def page_routes(service: Service) -> Blueprint:
    routes = Blueprint("pages", __name__)

    def page(name: str, **values: object) -> Response:
        html = render_template(
            f"{name}.html", config=service.config, page=name, duration=duration_text, **values
        )
        return Response(html, headers=_PAGE_HEADERS, mimetype="text/html")

    @routes.get("/")
    def home() -> Response:
        service.pace_stranger(request.environ)
        # The example must work for a newcomer.
        tier, base = service.config.tiers[service.config.default_tier], base_url(service)
        usable = (one.id for one in service.catalog.listed([tier]) if _chats(one, tier.may_swap))
        snippets = _snippets(base, next(usable, ""))
        notes = {"fallbacks": _fallbacks(service), "borrowed": _borrowed(service)}
        return page("home", models=model_statuses(service), base=base, snippets=snippets, **notes)

    @routes.get("/member")
    def member() -> Response:
        return page("member")

    @routes.get("/admin")
    @routes.get("/staff")
    def admin() -> Response:
        return page("admin")

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics(), content_type=CONTENT_TYPE_LATEST)

    @routes.get("/openapi.json")
    def openapi() -> Response:
        service.pace_stranger(request.environ)
        return Response(openapi_document(), mimetype="application/json")

    return routes


def site_url(service: Service) -> str:
    return service.config.public_url or request.host_url.rstrip("/")


def base_url(service: Service) -> str:
    return f"{site_url(service)}/v1"


def model_statuses(
    service: Service, limits: Sequence[Limits] = (), may_swap: bool = True
) -> list[Json]:
    pools = None
    with suppress(StoreUnavailableError):
        pools = service.queue.snapshot()["pools"]
    models = service.catalog.listed(limits)
    return [_status(model, pools) | {"chat": _chats(model, may_swap)} for model in models]


def _fallbacks(service: Service) -> list[Json]:
    """Only of an engine that we launch ourselves do we know that it is here."""
    return [
        {
            "model": name,
            "fallback": settings.fallback,
            "is_here": bool(other and other.launch),
            "cost": _cost_text(other.settings) if other else "",
        }
        for name, settings in service.config.models.items()
        if settings.fallback
        for other in [service.catalog.find(settings.fallback, ())]
    ]


def _chats(model: Model, may_swap: bool) -> bool:
    """Whether a chat with it would be answered now."""
    available = model.serving or (model.coming and (may_swap or not model.needs_swap))
    return available and generates(model.task)


def _status(model: Model, pools: Json | None) -> Json:
    up = model.serving and pools is not None
    pool = (pools or {}).get(model.pool, {})
    return {
        "id": model.id,
        "aliases": model.settings.aliases,
        "cost": _cost_text(model.settings),
        "context": model.lasting.context,
        "task": {"embed": "Embeddings", "rerank": "Reranking", "speech": "Speech to text"}.get(
            model.task or "", "Text"
        ),
        "status": _word_for(model) if pools is not None else "down",
        "message": _absence_text(model),
        "wait": math.ceil(pool.get("wait_seconds", 0)) if up else None,
        "long_wait": math.ceil(pool.get("long_wait_seconds", 0)) if up else None,
        "load": min((one.launch.load_seconds for one in model.engines if one.launch), default=0)
        if model.coming
        else None,
        "waiting": pool.get("waiting", 0),
    }


def _cost_text(settings: ModelSettings) -> str:
    words = [cost_text(settings.cost)] if settings.cost else []
    if price := settings.price:
        each = f"{price.input:g} for a million tokens read, and {price.output:g} written"
        each = f"{price.minute:g} for a minute of speech" if price.minute else each
        words.append(f"It costs the operator money: {each}.")
    return " ".join(words)


def _borrowed(service: Service) -> list[Json]:
    """Who can read which prompts. The config tells that also of a computer that is off."""
    engines = {(card.run_by, tuple(card.models)) for card in service.catalog.cards if card.models}
    engines |= {(one.run_by, tuple(one.models)) for one in service.config.engines.values()}
    borrowed = sorted(one for one in engines if one[0])
    return [{"name": name, "models": models} for name, models in borrowed]


def _absence_text(model: Model) -> str:
    """Its present absence, or else its next one."""
    is_away = bool(model.absence) and not (model.serving or model.coming)
    if not (absence := model.absence if is_away else model.next_absence):
        return ""
    until = f" until {clock_text(absence.end)}" if absence.end else ""
    if is_away:
        when = until and f"It is away{until}."
    else:
        when = f"It will be away from {clock_text(absence.start)}{until}."
    fallback = when and model.settings.fallback and f"{model.settings.fallback} answers meanwhile."
    return " ".join(filter(None, [when, fallback, absence.message]))


def _word_for(model: Model) -> str:
    if model.serving:
        on_demand = any(one.launch and one.launch.on_demand for one in model.engines)
        return "loaded" if on_demand else "up"
    if model.coming:
        return "on demand" if all(one.asleep for one in model.engines if one.coming) else "loading"
    return "paused" if model.absence else "down"


def _snippets(base: str, model: str) -> dict[str, str]:
    messages = [{"role": "user", "content": "Hello!"}]
    return {
        "curl": (
            "KEY=YOUR_KEY\n"
            f"curl {shlex.quote(f'{base}/chat/completions')} \\\n"
            '  -H "Authorization: Bearer $KEY" \\\n'
            f"  -d {shlex.quote(json.dumps({'model': model, 'messages': messages}))}"
        ),
        "Python": (
            "from openai import OpenAI\n\n"
            f'client = OpenAI(base_url={json.dumps(base)}, api_key="YOUR_KEY")\n'
            "reply = client.chat.completions.create(\n"
            f"    model={json.dumps(model)},\n"
            f"    messages={json.dumps(messages)},\n"
            ")\n"
            "print(reply.choices[0].message.content)"
        ),
    }
