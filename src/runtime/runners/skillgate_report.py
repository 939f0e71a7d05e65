"""The worker's slow paths: values that are not plain JSON, exceptions and unusual signatures."""

from __future__ import annotations

import binascii
import dataclasses
import datetime
import decimal
import enum
import inspect
import math
import os
import sys
import traceback
import uuid
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, Set, ValuesView
from types import FrameType
from typing import Any

# Stops the recursion into a value that contains itself. It is above any `limits.nesting`, which the gateway checks.
MAX_DEPTH = 128
MAX_MESSAGE_CHARS = 4000
# These bound the report of an exception's causes: their number, and the functions and message of each.
MAX_CAUSES = 1000
MAX_CAUSE_FUNCTIONS = 30
MAX_CAUSE_CHARS = 120


class UnusableError(Exception):
    """Raised for a value with no JSON form. `path` holds the keys that lead to the value, innermost first."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []

    def describe(self) -> str:
        pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in self.path[::-1][:8])
        return f"`{pointer}` {self}" if pointer else f"it {self}"


def text(value: str) -> str:
    """Joins surrogate pairs and replaces lone halves with U+FFFD."""
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain(value: Any, depth: int = 0) -> Any:
    """Converts `value` to plain JSON types, by the table under "Results" in docs/writing-skills.md."""
    if depth > MAX_DEPTH:
        raise UnusableError("contains itself, or is nested deeper than `limits.nesting`")
    if isinstance(value, enum.Enum):
        return plain(value.value, depth + 1)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return text(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise UnusableError(f"is {'NaN' if math.isnan(value) else 'infinite'}, which JSON cannot hold")
        return value
    if isinstance(value, decimal.Decimal):
        return str(value) if value.is_finite() else plain(math.nan if value.is_nan() else math.inf)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return binascii.b2a_base64(value, newline=False).decode()
    if isinstance(value, (uuid.UUID, os.PathLike)):
        return text(str(value))
    if isinstance(value, Mapping):
        return members(value, depth)
    if isinstance(value, (Sequence, KeysView, ValuesView, ItemsView, Iterator)):
        return [inner(item, index, depth) for index, item in enumerate(value)]
    if isinstance(value, Set):
        items = [inner(item, index, depth) for index, item in enumerate(value)]
        try:
            return sorted(items)
        except TypeError:
            return sorted(items, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return members({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
    for method in "model_dump", "tolist":
        if hasattr(type(value), method):
            return plain(getattr(value, method)(), depth + 1)
    raise UnusableError(f"is a `{type(value).__name__}`, which has no JSON form")


def inner(value: object, key: object, depth: int) -> Any:
    """Converts one member of a container, and adds its key to the path of any error."""
    try:
        return plain(value, depth + 1)
    except UnusableError as error:
        error.path.append(str(key))
        raise


def members(mapping: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
    converted = {}
    for key, value in mapping.items():
        name = inner(key, key, depth)
        if isinstance(name, (list, dict)):
            raise UnusableError(f"has a `{type(key).__name__}` as a key, where JSON needs text")
        converted[name] = inner(value, key, depth)
    return converted


def fault(error: BaseException, root: str, log: Callable[[bytes], None]) -> dict[str, Any]:
    """Logs the traceback, and says what went wrong and where in the skill."""
    frames = error.__traceback__
    # The traceback starts after the worker's own frames.
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__):
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames)).replace(root + os.sep, "")
    log(text(trace).encode())

    locations: list[tuple[str, int | None]] = [(at.f_code.co_filename, line) for at, line in traceback.walk_tb(frames)]
    if isinstance(error, SyntaxError):
        locations.append((error.filename or "", error.lineno))
    in_skill = [(os.path.relpath(file, root), line) for file, line in locations if file.startswith(root + os.sep)]
    file, line = in_skill[-1] if in_skill else (None, None)
    return {
        "message": text(message_of(error).replace(root + os.sep, "")[:MAX_MESSAGE_CHARS]),
        "exception": type(error).__name__,
        "module": error.name if isinstance(error, ModuleNotFoundError) else None,
        "file": file,
        "line": line,
    }


def chains(escaped: BaseException) -> list[list[dict[str, Any]]]:
    """Lists an exception with those that led to it, for output/exception.rs. A group's members start new chains."""
    found = []
    seen: set[int] = set()
    starts: list[BaseException | None] = [escaped]
    while starts:
        error, chain = starts.pop(), []
        while error is not None and id(error) not in seen and len(seen) < MAX_CAUSES:
            seen.add(id(error))
            chain.append(summarize(error))
            members = getattr(error, "exceptions", None)
            if isinstance(members, (list, tuple)):
                starts += [member for member in members if isinstance(member, BaseException)]
            # `raise ... from None` only hides the context from a traceback. It still says what happened.
            starts.append(error.__context__)
            error = error.__context__ if error.__cause__ is None else error.__cause__
        if chain:
            found.append(chain)
    return found


def summarize(error: BaseException) -> dict[str, Any]:
    """Describes one exception, in the form of `Exception` in output/exception.rs."""
    classes = [kind for kind in type(error).__mro__ if kind not in Exception.__mro__]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return {
        "names": [f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.") for kind in classes],
        "message": text(message_of(error)[:MAX_CAUSE_CHARS]),
        "functions": [frame.f_code.co_name for frame in frames[-MAX_CAUSE_FUNCTIONS:]],
        "after_redirect": any(map(is_following_redirect, frames)),
    }


def is_following_redirect(frame: FrameType) -> bool:
    """Whether the frame is that of an HTTP client which is following a redirect.

    These clients send each request from one function, so only its variables show that an earlier one arrived.
    """
    function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if function == ("aiohttp.client", "_request"):
        return bool(frame.f_locals.get("history"))
    if function == ("httpx._client", "_send_handling_redirects"):
        # Its history also has the replies of an authentication flow.
        return any(response.is_redirect for response in frame.f_locals.get("history", ()))
    return function == ("urllib3.poolmanager", "urlopen") and bool(frame.f_locals.get("redirect_location"))


def message_of(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, str) else f"the skill called exit({error.code or 0})"
    if isinstance(error, MemoryError):
        return "the skill ran out of memory (the `sandbox.memory` setting)"
    try:
        return str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:
        print("The exception could not be turned into text.", file=sys.stderr)
        return ""


def arity(run: Callable[..., Any]) -> int | None:
    """Returns how many arguments to call `run` with, or None if it can take neither one nor two."""
    signature = inspect.signature(run)
    second = list(signature.parameters.values())[1:2]
    # In `run(params, retries=3)` the second parameter is the skill's own.
    is_own = any(it.default is not it.empty and it.name.strip("_") not in ("context", "ctx") for it in second)
    for count in (1,) if is_own else (2, 1):
        try:
            signature.bind(*[None] * count)
        except TypeError:
            continue
        return count
    return None
