"""Reads from a function's source file what the function object does not know."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import sys
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

from skillgate_call import ROOT


def original(function: Any) -> Any:
    """The function that its author wrote, inside any decorators, `functools.partial` and bound method."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return original(function.func)
    return original(function.__func__) if inspect.ismethod(function) else function


def location(module: ModuleType, name: str) -> tuple[str | None, int | None]:
    """The file and the line of a function's `def`. A file outside the skill is named as it is imported."""
    file = str(getattr(module, "__file__", None))
    line = defined_names(file).get(name)
    if line is None:
        code = getattr(original(getattr(module, name)), "__code__", None)
        if code is None:
            return None, None
        file, line = code.co_filename, code.co_firstlineno
    folders = [ROOT, *sorted(sys.path, key=len, reverse=True)]
    folder = next((folder for folder in folders if file.startswith(folder + os.sep)), None)
    return os.path.relpath(file, folder) if folder else os.path.basename(file), line


def is_written_out(value: object, function: Callable[..., Any]) -> bool:
    """Whether a value stands as a literal in the function's file, rather than being computed at import."""
    if value is None or isinstance(value, bool):
        return True
    code = getattr(original(function), "__code__", None)
    if code is None or not isinstance(value, (str, int, float)):
        return False
    return (value if isinstance(value, str) else abs(value)) in literals(code.co_filename)


def resolve(annotation: object, function: Callable[..., Any]) -> Any:
    """Evaluates one annotation. Taking them one by one lets a function serve although its return type is unknown."""
    namespace = getattr(original(function), "__globals__", {})

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    type_parameters = {it.__name__: it for it in getattr(original(function), "__type_params__", ())}
    return typing.get_type_hints(holder, namespace, type_parameters, include_extras=True)["value"]


def import_for_type_checkers(function: Callable[..., Any]) -> None:
    """Adds to the function's module the names that it defines only under `if TYPE_CHECKING:`."""
    namespace = getattr(original(function), "__globals__", {})
    file, scratch = str(namespace.get("__file__")), dict(namespace)
    for block in syntax_tree(file).body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for statement in block.body:
                # Such a block may well import what is not installed, or exists only as a stub.
                with contextlib.suppress(Exception):
                    exec(compile(ast.Module([statement], []), file, "exec"), scratch)
    namespace.update({name: value for name, value in scratch.items() if name not in namespace})


@functools.cache
def syntax_tree(file: str) -> ast.Module:
    try:
        with open(file, "rb") as source:
            return ast.parse(source.read())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


@functools.cache
def literals(file: str) -> set[object]:
    return {node.value for node in ast.walk(syntax_tree(file)) if isinstance(node, ast.Constant)}


@functools.cache
def defined_names(file: str) -> dict[str, int]:
    """The line of each `def` at the top level of a file, by the function's name."""
    nodes = syntax_tree(file).body
    return {node.name: node.lineno for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))}
