"""Serves one Python skill to the gateway, one call at a time, over descriptor 3.

worker/protocol.rs describes the protocol. For a quick start, `json`, `typing` and `asyncio` are imported only when
needed.
"""

from __future__ import annotations

import _json
import _thread
import os
import sys
from fcntl import ioctl
from termios import FIONREAD
from time import CLOCK_MONOTONIC, clock_gettime_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Awaitable, Callable, Generator, Mapping
    from types import ModuleType
    from typing import Any, BinaryIO, NoReturn

CHANNEL = 3
RUNNERS = os.path.dirname(__file__)
# The flag of a code object whose function takes `*args`.
CO_VARARGS = 0x04
# A result that is longer than this ends its group of calls.
MAX_GROUPED_RESULT_BYTES = 16384
# A C `int` of zero, which is what `FIONREAD` answers for an empty pipe.
ZERO_INT = bytes(4)
RUN_HINT = "define `run(params)` or `run(params, context)`"


class Fields(dict):  # type: ignore[type-arg]
    """A mapping whose keys also read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            kind = type(self).__name__.lower()
            raise AttributeError(f"the {kind} has no `{name}`; it has {', '.join(self)}") from None


class Envelope(Fields):
    """What `context.call` returns. Async code may also await or gather it."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __await__(self) -> Generator[None, None, Envelope]:
        yield from ()
        return self


class Context(Fields):
    # This is the second argument of a skill's `run`. Its class attributes are the state of the whole worker.
    channel: BinaryIO
    # The context of the call in progress.
    live: Context | None = None
    # A skill's threads take turns with the channel under this lock.
    lock = _thread.allocate_lock()
    # Whether a nested call has been made since the current group of calls began.
    has_called = False

    def call(self, skill: str, arguments: Mapping[str, Any] | None = None) -> Envelope:
        request = {"skill": skill, "arguments": arguments}
        try:
            payload = encode(request)
        except (TypeError, ValueError, RecursionError):
            report = reporting()
            try:
                payload = encode(report.plain(request))
            except report.UnusableError as error:
                raise TypeError(f"context.call: {error.describe()}") from None
        with Context.lock:
            if Context.live is not self:
                raise RuntimeError("context.call works only until `run` returns")
            Context.has_called = True
            send(b"call", payload)
            return Envelope(scan(Context.channel.readline().decode(), len("reply "))[0]["envelope"])


class ScannerOptions:
    """The options that the C scanner reads from a `json.JSONDecoder`."""

    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_float = parse_constant = float
    parse_int = int


def refuse(_value: object) -> NoReturn:
    """The C encoder calls this for a value that is not plain JSON, which sends the caller to the slow path."""
    raise TypeError


# The C half of `json` is used directly, because importing `json` itself would slow every start.
c_json: Any = _json
scan = c_json.make_scanner(ScannerOptions)
chunks = c_json.make_encoder(None, refuse, c_json.encode_basestring, None, ":", ",", False, False, False)


def encode(value: object) -> bytes:
    return "".join(chunks(value, 0)).encode()


def send(kind: bytes, payload: bytes, micros: int = 0) -> None:
    message = b"%b %d %b\n" % (kind, micros, payload)
    sent = os.write(CHANNEL, message)
    while sent < len(message):
        sent += os.write(CHANNEL, memoryview(message)[sent:])


def reporting() -> Any:
    """Imports the slow paths, out of reach of a skill's own `traceback.py` or `enum.py`."""
    if "skillgate_report" in sys.modules:
        return sys.modules["skillgate_report"]
    path, sys.path = sys.path, [RUNNERS, *SYSTEM_PATH]
    own = {name: module for name, module in list(sys.modules.items()) if is_top_level_of_skill(module)}
    for name in own:
        del sys.modules[name]
    try:
        return __import__("skillgate_report")
    finally:
        sys.path = path
        sys.modules.update(own)


def is_top_level_of_skill(module: ModuleType) -> bool:
    return str(getattr(module, "__dict__", {}).get("__file__")).startswith(ROOT + os.sep)


def load(entry: str) -> Callable[..., Any]:
    """Imports the skill's entry file and returns its `run`."""
    path = os.path.join(ROOT, entry)
    folder = os.path.dirname(path)
    sys.path[:0] = dict.fromkeys([folder, ROOT])
    sys.argv = [path]
    name = os.path.splitext(os.path.basename(path))[0]
    if name in sys.modules:
        name = "skill_" + name
    # The package lets the entry say `from . import helper` as well as `import helper`.
    package = sys.modules["skillgate_skill"] = type(sys)("skillgate_skill")
    package.__path__ = [folder]
    module = sys.modules[name] = type(sys)(name)
    module.__file__, module.__package__ = path, package.__name__
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, module.__dict__)
    run: Callable[..., Any] | None = module.__dict__.get("run")
    if not callable(run):
        exit_broken({"message": "it defines no function `run`", "hint": RUN_HINT})
    return run


def takes_context(run: Callable[..., Any]) -> bool:
    # A plain function is judged by its code object, which avoids importing `inspect`.
    if type(run) is type(load) and not hasattr(run, "__wrapped__"):
        code = run.__code__
        is_unusual = code.co_kwonlyargcount or code.co_flags & CO_VARARGS or run.__defaults__
        if code.co_argcount in (1, 2) and not is_unusual:
            return code.co_argcount == 2
    count = reporting().arity(run)
    if count is None:
        exit_broken({"message": "`run` has other parameters", "hint": RUN_HINT})
    return bool(count == 2)


def exit_broken(fault: dict[str, Any]) -> NoReturn:
    """Tells the gateway that the skill cannot be loaded, and exits."""
    send(b"broken", encode(fault))
    os._exit(1)


class Loop:
    """One event loop for the worker's life, so that a skill's async clients survive between calls."""

    loop: AbstractEventLoop | None = None

    @classmethod
    def finish(cls, pending: Awaitable[object]) -> object:
        if cls.loop is None:
            import asyncio

            cls.loop = asyncio.new_event_loop()
            asyncio.set_event_loop(cls.loop)
        return cls.loop.run_until_complete(pending)


def answer(run: Callable[..., Any], call: dict[str, Any]) -> tuple[bytes, bytes]:
    """Runs one call, and returns the kind and the payload of the message that answers it."""
    try:
        if "context" in call:
            Context.live = Context(call["context"])
            value = run(call["arguments"], Context.live)
        else:
            value = run(call["arguments"])
        kind = type(value)
        if kind is not dict and kind is not Envelope and hasattr(kind, "__await__"):
            value = Loop.finish(value)
        try:
            return b"result", encode(value)
        except (TypeError, ValueError, RecursionError):
            pass
        report = reporting()
        try:
            return b"result", encode(report.plain(value))
        except report.UnusableError as error:
            return b"unusable", encode({"message": report.text(error.describe())})
    except BaseException as error:  # `sys.exit` in a skill ends the call, not the worker.
        report = reporting()
        return b"raised", encode({**report.fault(error, ROOT), "chains": report.chains(error)})
    finally:
        if Context.live is not None:
            with Context.lock:
                Context.live = None
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
            flush()


def flush() -> None:
    """Flushes the standard streams. They are unbuffered unless the skill has replaced them."""
    for stream in sys.stdout, sys.stderr:
        try:  # noqa: SIM105 - `contextlib` is slow to import
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass


def micros_since(started: int) -> int:
    return (clock_gettime_ns(CLOCK_MONOTONIC) - started) // 1000


def answer_group(run: Callable[..., Any], message: str, logs: int) -> None:
    """Answers a group's calls in order, until one of the conditions in worker/group.rs ends the group."""
    head, *calls = message.split("\t")
    deadline, remaining, Context.has_called = int(head[len("group ") :]), len(calls), False
    for call in calls:
        started, remaining = clock_gettime_ns(CLOCK_MONOTONIC), remaining - 1
        if started >= deadline:
            send(b"skipped", b"null")
            return
        kind, payload = answer(run, scan(call, 0)[0])
        is_plain = kind == b"result" and len(payload) <= MAX_GROUPED_RESULT_BYTES and not Context.has_called
        if not (remaining and is_plain and ioctl(logs, FIONREAD, ZERO_INT) == ZERO_INT):
            send(kind, payload, micros_since(started))
            return
        send(b"more", payload, micros_since(started))


def detach_channel() -> None:
    """Takes the channel away from a forked copy of the worker, which must not answer or read the next call."""
    os.dup2(0, CHANNEL, inheritable=False)


def main() -> None:
    os.set_inheritable(CHANNEL, False)
    logs = os.dup(1)
    os.register_at_fork(after_in_child=detach_channel)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    try:
        run = load(sys.argv[1])
        ready = {"context": takes_context(run)}
    except BaseException as error:
        exit_broken(reporting().fault(error, ROOT))
    flush()
    send(b"ready", encode(ready))
    with open(CHANNEL, "rb", 65536) as channel:
        Context.channel = channel
        for line in channel:
            if not line.endswith(b"\n"):
                break
            if line.startswith(b"group "):
                answer_group(run, line.decode(), logs)
            else:
                started = clock_gettime_ns(CLOCK_MONOTONIC)
                kind, payload = answer(run, scan(line.decode(), len("call "))[0])
                send(kind, payload, micros_since(started))
    os._exit(0)


ROOT = os.getcwd()
SYSTEM_PATH = sys.path[:] = [entry for entry in sys.path if entry != RUNNERS]
