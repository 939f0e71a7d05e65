"""Imports a collection's module, finds its functions, and passes each call to the one that it names."""

from __future__ import annotations

import datetime
import functools
import importlib
import inspect
import os
import sys
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pydantic
import typing_extensions

if pydantic.VERSION.startswith("1."):
    raise ImportError(f"a collection needs pydantic 2, and this one has {pydantic.VERSION}")

import skillgate_source
from skillgate_arguments import UndescribableError
from skillgate_call import ROOT
from skillgate_function import Function


class Collection:
    def __init__(self, entry: str, import_file: Callable[[str], ModuleType]) -> None:
        """`entry` is a file of the skill, or the name of a module."""
        if sys.version_info < (3, 12):
            # pydantic refuses the standard library's `TypedDict` before Python 3.12, and takes this one.
            vars(typing).update(TypedDict=typing_extensions.TypedDict, is_typeddict=typing_extensions.is_typeddict)
        name = name_in_package(entry) if entry.endswith(".py") else entry
        self.module = importlib.import_module(name) if name else import_file(entry)
        self.functions: dict[str, Function] = {}

    def function(self, name: str) -> Function:
        if name not in self.functions:
            self.functions[name] = Function(getattr(self.module, name))
        return self.functions[name]

    def run(self, name: str, sent: dict[str, Any], message: bytes, context: object = None) -> object:
        return self.function(name).call(sent, message, context)

    def describe(self, named: list[str]) -> list[dict[str, Any]]:
        """Describes the module's public functions, and any others that `expose` names exactly."""
        module = self.module
        public = getattr(module, "__all__", None) or [name for name, it in vars(module).items() if self.owns(name, it)]
        names = [name for name in dict.fromkeys([*public, *named]) if is_function(getattr(module, name, None))]
        return [{"name": name, "is_public": name in public, **self.describe_function(name)} for name in names]

    def owns(self, name: str, value: object) -> bool:
        """A function that the module has only imported is not its own. A package owns those of its modules."""
        if name.startswith("_") or not is_function(value):
            return False
        owner = getattr(skillgate_source.original(value), "__module__", None) or ""
        # A decorator without `functools.wraps` leaves a function that belongs to the decorator's module.
        is_defined_here = name in skillgate_source.defined_names(str(getattr(self.module, "__file__", None)))
        return is_defined_here or (owner + ".").startswith(self.module.__name__ + ".")

    def describe_function(self, name: str) -> dict[str, Any]:
        file, line = skillgate_source.location(self.module, name)
        try:
            return {"file": file, "line": line, **self.function(name).describe()}
        except UndescribableError as error:
            return {"file": file, "line": line, "problem": str(error), "hint": error.hint}
        except Exception as error:
            return {"file": file, "line": line, "problem": f"{type(error).__name__}: {error}".splitlines()[0]}


def is_function(value: object) -> bool:
    if not callable(value) or isinstance(value, type):
        return False
    try:
        return isinstance(value, functools.partial) or inspect.isroutine(inspect.unwrap(value))
    except Exception:
        # A proxy, such as a web framework's current request, may raise anything when it is looked at.
        return False


def name_in_package(file: str) -> str | None:
    """The dotted name of a file that is in a package, whose parent is then put on the import path.

    Under any other name, a module that the rest of its package imports too would exist twice, connections and all.
    """
    folder, name = os.path.split(file.removesuffix(".py"))
    parts = []
    while folder and os.path.exists(os.path.join(ROOT, folder, "__init__.py")):
        folder, package = os.path.split(folder)
        parts.append(package)
    if not parts:
        return None
    # Some packages' modules import each other by their bare names.
    sys.path.append(os.path.join(ROOT, os.path.dirname(file)))
    sys.path.insert(0, os.path.normpath(os.path.join(ROOT, folder)))
    return ".".join([*reversed(parts), name]).removesuffix(".__init__")


def warm_up(day: datetime.date, names: list[str]) -> datetime.date:
    """pydantic imports most of itself on first use. That must happen now, while no file of the skill can shadow a
    standard module.
    """
    return day


Function(warm_up).describe()
Function(warm_up).call({"day": "2000-01-01", "names": []}, b"", None)
