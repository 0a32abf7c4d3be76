"""Keeps the names of earlier releases working: import paths, classes, functions and attributes.

ALIASES is the one table. An import hook applies it to a module when that module is first imported,
so no other file has to know about old names, and nothing is imported early.
"""

import sys
from collections.abc import Sequence
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Module -> {old name: where it is now}. "*" is the module that took over the whole of it, and
# "Class.attribute" renames an attribute, along with the constructor's argument of that name.
ALIASES: dict[str, dict[str, str]] = {
    "protocol.events": {"Job": "protocol.job:Job"},
    "web.api": {"USAGE_DAYS": "admin.profiles:USAGE_DAYS"},
    "web.accounts_api": {"ROTATIONS_PER_HOUR": "web.member_api:ROTATIONS_PER_HOUR"},
    "web.bodies": {"Budget": "web.bodies:BodyBudget"},
    "web.callers": {"Gate": "web.callers:Authenticator"},
    "web.envelope": {
        "*": "web.middleware",
        "Envelope": "web.middleware:RequestMiddleware",
        "Visit": "web.middleware:RequestContext",
        "visit_of": "web.middleware:context_of",
    },
    "web.exchange": {"*": "web.job_handler", "Exchange": "web.job_handler:JobHandler"},
    "web.service": {"Service.gate": "authenticator", "Service.node": "_process"},
    "policy.catalog": {"Model.held": "stopped_engine"},
    "policy.costs": {"PROMPT_CHUNK": "standalone.pacer.contract:FIXED_CHUNK"},
    "policy.dialects.base": {"image_part": "policy.content:image_part"},
    "policy.plan": {
        "BYTES_PER_TOKEN": "policy.prompt_size:BYTES_PER_TOKEN",
        "IMAGE_TOKENS": "policy.prompt_size:IMAGE_TOKENS",
        "Plan.slots": "width",
    },
    "store.adapters": {"LOCK_SECONDS": "store.locks:LOCK_SECONDS"},
    "store.queue": {"TicketSpec.slots": "width"},
    "engines.base": {"SLOWEST_SECONDS_PER_TOKEN": "engines.watchdog:SLOWEST_SECONDS_PER_TOKEN"},
    "launch.engines": {"PYTHON_VARIABLE": "launch.vllm_command:PYTHON_VARIABLE"},
    "worker.run": {"ALL_THAT_FITS": "aliases:ALL_THAT_FITS"},
    "worker.counters": {"*": "telemetry.counters"},
    "worker.fleet": {"*": "fleet.fleet"},
    "fleet.fleet": {"Fleet.stations": "monitors"},
    "worker.logs": {"*": "telemetry.log", "crashed": "worker.crashes:crashed"},
    "worker.node": {"*": "runtime.process", "Node": "runtime.process:Process"},
    "worker.refusals": {"*": "scheduling.refusals"},
    "worker.relay_frames": {"*": "relay.frames"},
    "worker.relay_front": {"*": "relay.front"},
    "worker.relay_worker": {"*": "relay.worker"},
    "worker.reloading": {"*": "runtime.reloading"},
    "worker.room": {
        "*": "worker.context_fit",
        "check_room": "worker.context_fit:check_fit",
        "check_room_first": "worker.context_fit:check_fit_first",
    },
    "worker.shaping": {
        "*": "worker.choice_tracker",
        "Shaper": "worker.choice_tracker:ChoiceTracker",
    },
    "worker.station": {"*": "fleet.monitor", "Station": "fleet.monitor:EngineMonitor"},
    "worker.tickets": {"*": "scheduling.tickets"},
    "worker.turn": {"*": "scheduling.request", "Turn": "scheduling.request:QueuedRequest"},
}

_PACKAGE = "llm_server."
ALL_THAT_FITS = -1  # as a job's max_tokens, it meant what `fills_context` does now


def _with_dict_receipts(successor: Any) -> None:
    """`Turn.settle` took its receipt as a dict, and completed that dict."""
    from msgspec import convert, to_builtins

    settle, receipt_class = successor.settle, resolve_name(f"{_PACKAGE}protocol.receipt:Receipt")

    @wraps(settle)
    def settle_either(self: Any, error: Exception | None, receipt: Any) -> Any:
        if not isinstance(receipt, dict):
            return settle(self, error, receipt)
        blank = {"id": "", "time": 0, "route": "", "model": None, "status": 200, "outcome": "ok"}
        given = {**blank, "changed": {}, "queued_ms": 0, "charged_tokens": 0, **receipt}
        left = settle(self, error, convert(given, receipt_class))
        receipt.update(to_builtins(self.receipt))
        return left

    successor.settle = settle_either


def _rename_attribute(owner: Any, old: str, new: str) -> None:
    def write(self: object, value: object) -> None:
        setattr(self, new, value)

    setattr(owner, old, property(lambda self: getattr(self, new), write))
    construct = owner.__init__

    @wraps(construct)
    def with_old_argument(self: object, *values: object, **named: object) -> None:
        if old in named:
            named[new] = named.pop(old)
        construct(self, *values, **named)

    owner.__init__ = with_old_argument


def _apply(module: ModuleType) -> None:
    table = ALIASES[module.__name__.removeprefix(_PACKAGE)]
    for old, new in table.items():
        owner, _, attribute = old.rpartition(".")
        if owner:
            _rename_attribute(getattr(module, owner), attribute, new)

    if module.__name__ == f"{_PACKAGE}worker.turn":
        _with_dict_receipts(resolve_name(_PACKAGE + table["Turn"]))

    def look_up(name: str) -> Any:
        if name in table:
            return resolve_name(_PACKAGE + table[name])
        successor = resolve_name(_PACKAGE + table["*"]) if "*" in table else None
        if name == "__all__":  # for `from module import *`
            names = [*vars(successor or module), *table]
            return [one for one in names if one.isidentifier() and not one.startswith("_")]
        if successor is None or name.startswith("__"):
            raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
        return getattr(successor, name)

    vars(module)["__getattr__"] = look_up


class _MovedModule(Loader):
    """Loads a module that no longer has a file."""

    def exec_module(self, module: ModuleType) -> None:
        _apply(module)


class _ModuleWithAliases(SourceFileLoader):
    """Loads a module that still has its file, and adds its old names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _apply(module)


class _Finder(MetaPathFinder):
    """The import hook. It answers only for the modules in ALIASES."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE) or name.removeprefix(_PACKAGE) not in ALIASES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _MovedModule())
        spec.loader = _ModuleWithAliases(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
