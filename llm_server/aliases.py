"""Keeps the names of earlier releases working: import paths, classes, functions and attributes.

An import hook applies the table in old_names.py to a module when that module is first imported. So
no other file has to know about old names, and nothing is imported early.
"""

import sys
import time
from collections.abc import Sequence
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from inspect import isfunction
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from llm_server.old_names import ALIASES

_PACKAGE = "llm_server."
_OLD_ARGUMENTS: dict[Any, dict[str, str]] = {}  # for each wrapper: old name -> new name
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


def _with_old_argument(function: Any, old: str, new: str) -> Any:
    """A function gets one wrapper for all its old names, since some are called for each request."""
    if function in _OLD_ARGUMENTS:
        _OLD_ARGUMENTS[function][old] = new
        return function

    @wraps(function)
    def call(*values: object, **named: object) -> Any:
        for name in successors:
            if name in named:
                named[successors[name]] = named.pop(name)
        return function(*values, **named)

    successors = _OLD_ARGUMENTS[call] = {old: new}
    return call


def _rename_argument(module: ModuleType, name: str, old: str, new: str) -> None:
    found = getattr(module, name)
    owner, name = (module, name) if isfunction(found) else (found, "__init__")
    setattr(owner, name, _with_old_argument(getattr(owner, name), old, new))


def _add_attribute(owner: Any, old: str, new: str) -> None:
    def write(self: object, value: object) -> None:
        setattr(self, new, value)

    def call(*values: object, **named: object) -> Any:
        return resolve_name(_PACKAGE + new)(*values, **named)

    if ":" in new:
        setattr(owner, old, call)
    elif isfunction(getattr(owner, new, None)):
        setattr(owner, old, getattr(owner, new))
    else:
        setattr(owner, old, property(lambda self: getattr(self, new), write))
        owner.__init__ = _with_old_argument(owner.__init__, old, new)


def _reading_the_clock(found: Any) -> Any:
    """A function that now takes the time as the keyword `now` used to read it itself."""
    code = found.__code__ if isfunction(found) else None
    if not code or "now" not in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]:
        return found
    return wraps(found)(lambda *values, **named: found(*values, **{"now": time.time(), **named}))


def _apply(module: ModuleType) -> None:
    table = ALIASES[module.__name__.removeprefix(_PACKAGE)]
    for old, new in table.items():
        if "(" in old:
            name, _, argument = old.removesuffix(")").partition("(")
            _rename_argument(module, name, argument, new)
        elif "." in old:
            name, _, attribute = old.partition(".")
            _add_attribute(getattr(module, name), attribute, new)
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
        return _reading_the_clock(getattr(successor, name))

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
