"""The worker's slow paths: values that are not plain JSON, exceptions and unusual signatures."""

from __future__ import annotations

import binascii
import dataclasses
import datetime
import decimal
import enum
import inspect
import json
import math
import opcode
import os
import sys
import traceback
import uuid
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, Set, ValuesView
from types import FrameType
from typing import Any

import skillgate_files
import skillgate_pydantic
import skillgate_scientific

# Stops the recursion into a value that contains itself. It is above any `limits.nesting`, which the gateway checks.
MAX_DEPTH = 128
MAX_MESSAGE_CHARS = 4000
# These bound the report of an exception's causes: their number, and the functions and message of each.
MAX_CAUSES = 1000
MAX_CAUSE_FUNCTIONS = 30
MAX_CAUSE_CHARS = 120
# The most members of an exception group that a message lists.
MAX_LISTED_MEMBERS = 10
# The messages that libraries give to their groups start with these, and say nothing of what went wrong.
STOCK_GROUP_MESSAGES = ("unhandled errors in a TaskGroup", "Exceptions from Trio nursery", "multiple connection")
# The file at the top of a snapshot that has libraries beside its skill. catalog/layout.rs writes it.
LAYOUT_FILE = "..layout.json"
BUILT_IN_TYPES = frozenset({type(None), bool, int, float, str, list, tuple, dict})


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
    """Converts `value` to plain JSON types, by the table under "Results" in docs/reference/skills/code.md."""
    if depth > MAX_DEPTH:
        raise UnusableError("contains itself, or is nested deeper than `limits.nesting`")
    if type(value) not in BUILT_IN_TYPES:
        # This comes first because some of these values pose as built-in ones: pandas' NaT is a `datetime`.
        simpler = value.value if isinstance(value, enum.Enum) else guarded(value, lambda: from_library(value, depth))
        if simpler is not value:
            return plain(simpler, depth + 1)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return text(value)
    if isinstance(value, float):
        if math.isnan(value) and skillgate_scientific.nan_is_missing():
            return None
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
    if isinstance(value, (Sequence, KeysView, ValuesView, ItemsView)):
        return [inner(item, index, depth) for index, item in enumerate(value)]
    if isinstance(value, Iterator):
        return [yielded(item, index, depth) for index, item in enumerate(value)]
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
            return plain(guarded(value, getattr(value, method)), depth + 1)
    raise UnusableError(f"is a `{type(value).__name__}`, which has no JSON form")


def from_library(value: Any, depth: int) -> Any:
    """A simpler form of a file, or of a value of pydantic or of a scientific library. Any other is returned as is."""
    if (file := skillgate_files.attach_if_file(value)) is not value:
        return dict(file)
    simpler = skillgate_pydantic.simplify(value, lambda field: plain(field, depth + 1))
    return skillgate_scientific.simplify(value) if simpler is value else simpler


def guarded(value: object, convert: Callable[[], Any]) -> Any:
    """Runs a conversion that calls the code of a library, which may raise anything."""
    try:
        return convert()
    except skillgate_scientific.NoJsonFormError as error:
        raise UnusableError(str(error)) from None
    except Exception as error:
        # The skill has done its work by now, so this must not be reported as an exception of its own.
        reason = message_of(error)[:MAX_MESSAGE_CHARS]
        raise UnusableError(f"is a `{type(value).__name__}` that could not be converted: {reason}") from None


def inner(value: object, key: object, depth: int) -> Any:
    """Converts one member of a container, and adds its key to the path of any error."""
    try:
        return plain(value, depth + 1)
    except UnusableError as error:
        error.path.append(str(key))
        raise


def yielded(item: object, index: int, depth: int) -> Any:
    skillgate_files.forget_objects()
    return inner(item, index, depth)


def members(mapping: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
    converted = {}
    for key, value in mapping.items():
        name = inner(key, key, depth)
        if isinstance(name, (list, dict)):
            raise UnusableError(f"has a `{type(key).__name__}` as a key, where JSON needs text")
        name = name if isinstance(name, str) else json.dumps(name)
        if name in converted:
            raise UnusableError(f"has two keys that are both `{name[:80]}` as text, and JSON can hold only one")
        converted[name] = inner(value, key, depth)
    return converted


def fault(error: BaseException, root: str, log: Callable[[bytes], None]) -> dict[str, Any]:
    """Logs the traceback, and says what went wrong and where in the skill."""
    frames = error.__traceback__
    # The traceback starts after the worker's own frames.
    while frames and os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__):
        frames = frames.tb_next
    log(text(relative("".join(traceback.format_exception(type(error), error, frames)), root)).encode())

    causes = causes_in(error)
    first = causes[0]
    locations: list[tuple[str, int | None]] = [
        (at.f_code.co_filename, line)
        for start in (frames, first.__traceback__)
        for at, line in traceback.walk_tb(start)
    ]
    if isinstance(first, SyntaxError):
        locations.append((first.filename or "", first.lineno))
    top = snapshot_of(root) + os.sep
    in_skill = [(os.path.relpath(file, root), line) for file, line in locations if file.startswith(top)]
    file, line = in_skill[-1] if in_skill else (None, None)
    named = first if len(causes) == 1 else error
    return {
        "message": text(relative(explain(error), root)[:MAX_MESSAGE_CHARS]),
        "exception": type(named).__name__,
        "module": named.name if isinstance(named, ModuleNotFoundError) else None,
        "file": file,
        "line": line,
        "is_deliberate": all(is_raised_on_purpose(cause, top) for cause in causes),
    }


def is_raised_on_purpose(error: BaseException, top: str) -> bool:
    """Whether the exception comes from a `raise` statement in a file below `top`, and not from a bug or a library."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error, AssertionError):
        return False
    code = last.tb_frame.f_code
    return code.co_filename.startswith(top) and code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


def snapshot_of(root: str) -> str:
    """The directory that holds the skill in `root` together with its libraries."""
    top = root
    while not os.path.exists(os.path.join(top, LAYOUT_FILE)):
        if top == os.path.dirname(top):
            return root
        top = os.path.dirname(top)
    return top


def relative(message: str, root: str) -> str:
    """Writes the paths of the skill and of its libraries as their author knows them."""
    top = snapshot_of(root)
    return message.replace(root + os.sep, "").replace(top + os.sep, os.path.relpath(top, root) + os.sep)


def is_group(error: BaseException | None) -> bool:
    """Goes by the class's name, since anyio and the `exceptiongroup` package have groups of their own."""
    has_members = isinstance(getattr(error, "exceptions", None), (list, tuple))
    return has_members and any(kind.__name__.endswith("ExceptionGroup") for kind in type(error).__mro__)


def causes_in(error: BaseException) -> list[BaseException]:
    """The distinct exceptions in a group, at any depth. An exception that is no group is its own cause."""
    causes: dict[tuple[type, str], BaseException] = {}
    pending: list[Any] = [error]
    while pending and len(causes) < MAX_CAUSES:
        member = pending.pop()
        if is_group(member):
            pending += reversed(member.exceptions)
        else:
            causes.setdefault((type(member), message_of(member)), member)
    return list(causes.values()) or [error]


def explain(error: BaseException) -> str:
    """The message for a model. A group's own says only how many members it has, so theirs take its place."""
    if not is_group(error):
        # `raise RuntimeError(f"the sync failed: {group}")` quotes a group's message.
        cause = error.__cause__ or error.__context__
        quoted = message_of(cause) if cause is not None and is_group(cause) else ""
        return message_of(error).replace(quoted, explain(cause)) if cause and quoted else message_of(error)
    causes = causes_in(error)
    if len(causes) == 1:
        listed = message_of(causes[0])
    else:
        shown = [f"{type(cause).__name__}: {message_of(cause)}" for cause in causes[:MAX_LISTED_MEMBERS]]
        # Each member gets an equal part of the message, so that a long one hides no other.
        shown = [line.removesuffix(": ")[: MAX_MESSAGE_CHARS // (len(shown) + 1)] for line in shown]
        listed = f"{len(causes)} errors: " + "; ".join(shown + ["..."] * (len(causes) > len(shown)))
    own = str(getattr(error, "message", ""))
    return f"{own}: {listed}" if own and not own.startswith(STOCK_GROUP_MESSAGES) else listed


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
    names = [f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.") for kind in classes]
    if "skillgate_call.ModelError" in names:
        names.append(str(getattr(error, "reason", "")))
    return {
        "names": names,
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
