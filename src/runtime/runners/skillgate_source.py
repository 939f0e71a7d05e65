"""Reads from a function's source file what the function object does not know."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
import os
import sys
import typing
from collections import Counter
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


def has_constant_default(function: Callable[..., Any], name: str) -> bool:
    """Whether a parameter's default is written out, and so is the same in every worker and on every day."""
    code = getattr(original(function), "__code__", None)
    if code is None or isinstance(inspect.unwrap(function), functools.partial):
        return False
    node = default_nodes(code.co_filename).get((code.co_firstlineno, name))
    return node is not None and is_constant(node, original(function).__globals__, code.co_filename)


def is_constant(node: ast.expr, namespace: dict[str, Any], file: str) -> bool:
    if isinstance(node, ast.UnaryOp):
        return is_constant(node.operand, namespace, file)
    if isinstance(node, ast.Name):
        value = sole_assignments(file).get(node.id)
        return value is not None and not isinstance(value, ast.Name) and is_constant(value, namespace, file)
    if isinstance(node, ast.Attribute):
        return isinstance(node.value, ast.Name) and isinstance(namespace.get(node.value.id), enum.EnumMeta)
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("Decimal", "Field"):
        given = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "default")]
        return all(is_constant(value, namespace, file) for value in given)
    return isinstance(node, ast.Constant)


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
def default_nodes(file: str) -> dict[tuple[int, str], ast.expr | None]:
    """The default of each parameter, by its name and the line on which its function's code object starts."""
    found = {}
    for node in ast.walk(syntax_tree(file)):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            line, parameters = min([node.lineno, *(it.lineno for it in node.decorator_list)]), node.args
            positional = zip(reversed(parameters.posonlyargs + parameters.args), reversed(parameters.defaults))
            for parameter, default in [*positional, *zip(parameters.kwonlyargs, parameters.kw_defaults)]:
                found[line, parameter.arg] = default
    return found


@functools.cache
def sole_assignments(file: str) -> dict[str, ast.expr | None]:
    """The value of each top-level name that nothing else in the file assigns to."""
    tree = syntax_tree(file)
    stores = Counter(it.id for it in ast.walk(tree) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
    assigned: list[tuple[ast.expr, ast.expr | None]] = []
    for node in tree.body:
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            assigned.append((node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value))
    return {name.id: value for name, value in assigned if isinstance(name, ast.Name) and stores[name.id] == 1}


@functools.cache
def defined_names(file: str) -> dict[str, int]:
    """The line of each `def` at the top level of a file, by the function's name."""
    nodes = syntax_tree(file).body
    return {node.name: node.lineno for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))}
