"""The doctor's checks of engines: that they answer, and have what we need of them."""

import shlex
from collections.abc import Iterator
from importlib.util import find_spec

import requests

from llm_server import standalone
from llm_server.config.engine_settings import EngineSettings
from llm_server.config.settings import GIB, Config
from llm_server.diagnostics import vllm_flags
from llm_server.diagnostics.findings import Finding, judge
from llm_server.diagnostics.replies import check_reasoning, check_tools
from llm_server.engines import KINDS
from llm_server.engines.base import Engine, Vitals
from llm_server.engines.vllm import PACER_FLAGS, SCHEDULING_FLAGS, is_too_old
from llm_server.fleet.capacity import capacity
from llm_server.launch.engines.ram_cache import flags_for
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import PACER, RAM_CACHE, LaunchStatus, Phase
from llm_server.policy.model import generates
from llm_server.protocol.words import fault_text

_PACER_REMEDY = (
    "report this, with its log and vLLM's version; `llm-server engines restart {}` tries it again"
)


def check_launches(cards: list[EngineCard]) -> Iterator[Finding]:
    for card in cards:
        if not (launch := card.launch):
            continue
        name = f"engine {card.name}"
        cause, _, remedy = launch.failure.partition("\nTo mend: ")
        if card.phase is Phase.FAILED:
            yield Finding("FAIL", f"{name} does not start: {cause}", remedy or "see its log")
        elif card.phase is Phase.WAITING:
            yield Finding("warn", f"{name} is not started. {cause}", "end that program, or wait")
        elif cause:
            yield Finding("warn", f"{name} last failed with: {cause}", remedy)
        if launch.short_of_memory:
            text = f"{name} has less cache than planned, and perhaps a shorter context."
            remedy = "end that program; the engine then starts again by itself"
            yield Finding("warn", f"{text} {launch.short_of_memory}", remedy)
        if card.phase is Phase.STOPPED:
            yield Finding("ok", f"{name} is {'stopped' if card.hold else 'away: its card is lent'}")
        elif card.asleep:
            group = f", in swap group {launch.swap_group}" if launch.swap_group else ""
            yield Finding("ok", f"{name} starts on demand{group}")
        elif card.coming:
            yield Finding("warn", f"{name} is loading", "run this again when it is up")
        for guess, failure in launch.given_up.items():
            remedy = (
                _PACER_REMEDY.format(card.name)
                if guess in (PACER, RAM_CACHE)
                else "set its flags in `launch.args`"
            )
            yield Finding("warn", f"{name} was started again without {guess}: {failure}", remedy)
        if launch.pending:
            text = f"{name} has pending changes: {', '.join(launch.pending)}"
            yield Finding("warn", text, f"run `llm-server engines restart {card.name}`")


def check_engine(
    settings: EngineSettings, config: Config, launch: LaunchStatus | None = None
) -> Iterator[Finding]:
    name = f"engine {settings.name}"
    if not settings.url:
        yield Finding("warn", f"{name} is launched by `serve`, which is not running", "start it")
        return
    if settings.protocol == "petals" and find_spec("tokenizers") is None:
        yield Finding(
            "FAIL", f"{name} needs a tokenizer", "install llm-server's `tokenizers` extra"
        )
    engine = KINDS[settings.protocol](settings)
    try:
        engine.check_health()
        models, task = engine.discover()
        yield Finding("ok", f"{name} serves {', '.join(models)}")
        if models and generates(task) and engine.abilities.takes("tools"):
            yield check_tools(engine, name, next(iter(models)), launch.tools if launch else None)
            yield from check_reasoning(engine, name, next(iter(models)))
        if settings.kind == "vllm" and not settings.launch:
            yield from _check_version(engine, name)
        if models and generates(task) and settings.kind == "vllm":
            yield from _check_scheduling(engine, name, next(iter(models)), launch)
        if settings.kind == "vllm" and any(model.adapter for model in config.models.values()):
            yield judge(
                engine.request("GET", "/v1/load_lora_adapter").status_code != 404,
                f"{name} loads adapters",
                "warn",
                f"{name} cannot load adapters",
                "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
            )
    except (requests.RequestException, LookupError, TypeError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = "set its `api_key`" if status in (401, 403) else "start it, or correct its `url`"
        cause = f"status {status}" if status else fault_text(error)
        cause = str(error) if type(error) is ValueError else cause
        level = "warn" if settings.optional else "FAIL"
        yield Finding(level, f"{name} does not answer at {settings.url} ({cause})", remedy)


def _check_scheduling(
    engine: Engine, name: str, model: str, launch: LaunchStatus | None
) -> Iterator[Finding]:
    engine.observe()
    vitals = engine.vitals or Vitals((), None, None)
    size = capacity(engine.settings, vitals.kv_tokens, vitals.blocks, launch)
    if not size.kv_tokens:
        text = f"{name} is scheduled by its {size.slots} slots alone, so long prompts can slow chat"
        remedy = "let us reach its /metrics, or set its `kv_tokens`"
        yield judge(engine.settings.kv_tokens == 0, text, "warn", text, remedy)
        return
    yield Finding("ok", f"{name} has {size.kv_tokens:,} tokens of KV cache, and {size.slots} slots")
    is_ours = bool(engine.settings.launch and not engine.settings.launch.command)
    yield _check_pacer(engine, name, is_ours)
    if not (launch and RAM_CACHE in launch.given_up):  # check_launches tells of that
        yield _check_ram(engine.settings, vitals, name, launch if is_ours else None)
    if is_ours:
        return
    policy, threshold, budget = (" ".join(pair) for pair in SCHEDULING_FLAGS.items())
    trials = [
        (
            vllm_flags.reports_cached_tokens,
            "report cached tokens",
            "--enable-prompt-tokens-details",
        ),
        (vllm_flags.reads_in_chunks, "read long prompts in chunks", f"{threshold} {budget}"),
        (vllm_flags.honours_priority, "put chat first", f"{policy} {budget}"),
    ]
    # The last two trials check flags that stand in for the pacer. They are run only if the operator
    # has switched the pacer off.
    for trial, does, flags in trials if engine.settings.pacing is False else trials[:1]:
        found = trial(engine, model)
        trouble = f"{name} {'could not be shown to' if found is None else 'does not'} {does}"
        yield judge(found, f"{name} does {does}", "warn", trouble, f"start vLLM with {flags}")


def _check_pacer(engine: Engine, name: str, is_ours: bool) -> Finding:
    settings, reported = engine.settings, engine.vitals and engine.vitals.pacer
    if reported == "on":
        return Finding("ok", f"{name} has the pacer, which keeps chat fast")
    if reported == "unsuited":
        return Finding("ok", f"{name} leaves its steps to vLLM: the pacer does not suit its set-up")
    if reported == "failed":
        text = f"{name}'s pacer has failed, so it reads prompts in chunks of a fixed size"
        remedy = _PACER_REMEDY.format(settings.name) if is_ours else "report this, and restart it"
        return Finding("warn", text, remedy)
    if settings.pacing is False:
        return Finding("ok", f"{name} has no pacer, as its `pacing: false` says")
    text = f"{name} has no pacer, so long prompts slow chat and chat slows scripts"
    if is_ours:
        remedy = f"`llm-server engines restart {settings.name}` adds it, unless `launch.args` has "
        return Finding("warn", text, remedy + "another --scheduler-cls or --scheduling-policy")
    if settings.pacing:
        text = f"{name} has `pacing: true`, but its /metrics show no pacer"
    folder, flags = standalone.__path__[0], " ".join(map(" ".join, PACER_FLAGS.items()))
    remedy = (
        "start vLLM like this, without --long-prefill-token-threshold and --max-num-batched-tokens "
        "(on another host, copy that folder first):\n"
        f'  export PYTHONPATH={shlex.quote(folder)} PROMETHEUS_MULTIPROC_DIR="$(mktemp -d)"\n'
        f"  vllm serve MODEL {flags} --enable-prompt-tokens-details"
    )
    return Finding("warn", text, remedy)


def _check_ram(
    settings: EngineSettings, vitals: Vitals, name: str, launch: LaunchStatus | None
) -> Finding:
    """`launch` is given if we make the engine's flags."""
    if vitals.ram_tokens:
        text = f"{name} has {vitals.ram_tokens:,} tokens of cache in RAM"
        trouble = f"{text}, which is less than on its GPU, and so gains nothing"
        is_larger = vitals.ram_tokens >= (vitals.kv_tokens or 0)
        return judge(is_larger, text, "warn", trouble, "raise its --kv-offloading-size")
    if launch and launch.ram_off_because:
        text = f"{name} has no cache in RAM, because {launch.ram_off_because}"
        return Finding("warn" if settings.ram_cache_bytes else "ok", text)
    text = f"{name} has no cache in RAM, so agents' conversations must fit in its GPU's"
    if launch:
        return Finding("ok", f"{text}; `ram_cache: auto` adds one")
    flags = shlex.join(flags_for(settings.ram_cache_bytes or 64 * GIB))
    remedy = (
        "add these flags to vLLM's. The size is in GiB: more than the GPU's cache, and at most "
        f"half of its host's RAM. /dev/shm must hold it.\n  {flags}"
    )
    return (
        Finding("warn", text, remedy) if settings.ram_cache else Finding("ok", f"{text}; {remedy}")
    )


def _check_version(engine: Engine, name: str) -> Iterator[Finding]:
    answer = engine.request("GET", "/version")
    if answer.ok and is_too_old(version := str(answer.json()["version"])):
        text = f"{name} is vLLM {version}, which does not bound /tokenize and image decoding"
        yield Finding("warn", text, "upgrade to 0.35 or later")
