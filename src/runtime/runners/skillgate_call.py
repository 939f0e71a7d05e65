"""One call inside a Python worker: its context, its output and its answer."""

from __future__ import annotations

import _json
import _thread
import os
import sys
from _contextvars import ContextVar
from time import monotonic_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Mapping, Sequence
    from concurrent.futures import Future, ThreadPoolExecutor
    from types import ModuleType
    from typing import Any, NoReturn

# The descriptors of the protocol's pipes.
TO_GATEWAY = 3
FROM_GATEWAY = 4
# The gateway cuts a progress message shorter still. This keeps its line within what the gateway accepts for any.
MAX_PROGRESS_CHARS = 2000
ROOT = os.getcwd()
# The worker starts with `-I`, which ignores PYTHONPATH, so that no library can shadow the runner's own imports.
LIBRARIES = [it for it in os.environ.get("PYTHONPATH", "").split(os.pathsep) if it]
# The directories of the skill's own modules: its own, and those of its libraries.
OWN_FOLDERS = tuple(it + os.sep for it in [ROOT, *LIBRARIES])
RUNNERS = os.path.dirname(__file__)
SYSTEM_PATH = [entry for entry in sys.path if entry != RUNNERS]

# What `Setup` in worker/start.rs has told the worker.
SETUP: dict[str, Any] = {}

# The call that the running code belongs to. Tasks inherit it by themselves, and threads through skillgate_ownership.
CURRENT: ContextVar[Call | None] = ContextVar("skillgate_call", default=None)
# Keeps messages whole, and a call's output ahead of its answer. A signal handler may print while its thread holds it.
LOCK = _thread.RLock()


class InvalidArgumentsError(Exception):
    """The arguments do not fit a function's declared types, so it was not called. Each violation has a path."""

    def __init__(self, violations: list[tuple[list[str], str]]) -> None:
        self.violations = violations


class ModelError(Exception):
    """What `context.complete` raises. `number` lets the gateway find its own copy of the error."""

    def __init__(self, error: dict[str, Any], number: int) -> None:
        super().__init__(error, number)
        self.message, self.code, self.retryable = error["message"], error["code"], error["retryable"]
        self.details, self.number = error["details"], number
        self.reason = self.details.get("reason", self.code)

    def __str__(self) -> str:
        return str(self.message)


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

    # The number of the message that it answers.
    number = 0
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __await__(self) -> Generator[None, None, Envelope]:
        yield from ()
        return self


class File(Envelope):
    """A stored file, as `context.attach` returns it."""


def read_reply(message: bytes) -> Envelope:
    reply = decode(message)
    envelope = Envelope(reply["envelope"])
    envelope.number = reply["number"]
    return envelope


class FilesByPath(dict):  # type: ignore[type-arg]
    """This is `context.files`, which a function may look its `Path` up in."""

    def __missing__(self, path: object) -> Any:
        if isinstance(path, os.PathLike):
            return self[os.fspath(path)]
        raise KeyError(path)


class Context(Fields):
    # This is the second argument of a skill's `run`.
    _owner: Call | None = None
    ModelError = ModelError

    def __getstate__(self) -> None:
        """A copy of the context, as for another process, has its fields but cannot make calls."""

    def call(self, skill: str, arguments: Mapping[str, Any] | None = None) -> Any:
        request = {"skill": skill, "arguments": arguments}
        try:
            payload = encode(request)
        except (TypeError, ValueError, RecursionError):
            report = import_runner("skillgate_report")
            # Only a result's images are attached, so these are converted as if outside the call.
            token = CURRENT.set(None)
            try:
                payload = encode(report.plain(request))
            except report.UnusableError as error:
                raise TypeError(f"context.call: {error.describe()}") from None
            finally:
                CURRENT.reset(token)
        if self._owner is None:
            raise RuntimeError("context.call works only on the context that `run` was given")
        return self._owner.call_skill(payload)

    def complete(self, prompt: str, schema: Any = None, model: str | None = None) -> Any:
        if self._owner is None:
            raise RuntimeError("context.complete works only on the context that `run` was given")
        # Another thread must not get the module while it is still being imported.
        with LOCK:
            completion = import_runner("skillgate_completion")
        return completion.complete(self._owner, prompt, schema, model)

    def attach(self, content: Any, name: str | None = None, media_type: str | None = None) -> Any:
        if self._owner is None:
            raise RuntimeError("context.attach works only on the context that `run` was given")
        return import_runner("skillgate_files").attach(self._owner, content, name, media_type)

    def progress(self, progress: float, total: float | None = None, message: object = None) -> Envelope:
        """Async code may await this. A report from a copy of the context, or after the call, is dropped."""
        try:
            numbers = {"progress": float(progress), "total": None if total is None else float(total)}
        except (TypeError, ValueError):
            raise TypeError("context.progress takes a number, and then a total and a message") from None
        # Subtracting a number from itself gives zero for all but the infinities and NaN, which JSON does not have.
        report: dict[str, object] = {name: it for name, it in numbers.items() if it is not None and it - it == 0}
        if message is not None:
            report["message"] = str(message)[:MAX_PROGRESS_CHARS].encode(errors="replace").decode()
        with LOCK:
            if self._owner is not None and self._owner.is_live:
                send(b"progress", self._owner.id, 0, encode(report))
        return Envelope()


class Call:
    """The part of a call that is the same however many calls its worker serves."""

    completion_pool: ThreadPoolExecutor | None = None

    def __init__(self, call_id: bytes, message: bytes) -> None:
        self.id = call_id
        self.started = monotonic_ns()
        # Once this is false, what the call's threads and tasks still print is dropped.
        self.is_live = True
        # The threads, tasks and pool jobs that the call has started, until each ends.
        self.work: set[object] = set()
        fields = decode(message)
        self.arguments: tuple[Any, ...] = (fields["arguments"],)
        # Only the call of a collection's function has these two.
        self.is_async: bool | None = fields.get("is_async")
        self.is_of_collection = "function" in fields
        self.files = FilesByPath()
        for path, file in fields.get("files", {}).items():
            self.files[path] = File(file)
        # The files that the result's images have become, by their bytes.
        self.attached: dict[object, File] = {}
        # The files that the result's figures and open files have become, for as long as those cannot have changed.
        self.attached_objects: dict[object, File] = {}
        # The figures of matplotlib that have been saved as files.
        self.figures: set[object] = set()
        if self.is_of_collection:
            self.arguments = (fields["function"], fields["arguments"], message)
        # The context's secrets, and the names of those among them that are for this call alone.
        self.secrets: dict[str, str] = fields["context"]["secrets"] if "context" in fields else {}
        self.per_call: Sequence[str] = fields.get("per_call", ())
        if "context" in fields:
            context = Context(fields["context"], files=self.files)
            context._owner = self
            self.arguments += (context,)

    def write_output(self, data: bytes, descriptor: int) -> None:
        """Adds what was written to stdout or stderr to the call's logs. The caller holds `LOCK`."""
        raise NotImplementedError

    def call_skill(self, payload: bytes) -> Any:
        raise NotImplementedError

    def store_copy(self, payload: bytes) -> Envelope:
        """Sends an `attach` message, and waits for its reply."""
        raise NotImplementedError

    def start_completion(self, payload: bytes) -> Future[Envelope]:
        raise NotImplementedError

    def log(self, data: bytes, descriptor: int = 2) -> None:
        with LOCK:
            if self.is_live:
                self.write_output(data, descriptor)

    def require_live(self, method: bytes) -> None:
        if not self.is_live:
            raise RuntimeError(f"context.{method.decode()} works only until `run` returns")

    def take_arguments(self) -> tuple[Any, ...]:
        """The context refers to this call, so keeping it here would leave every call to the garbage collector."""
        arguments, self.arguments = self.arguments, ()
        return arguments

    def encode_exception(self, error: BaseException) -> tuple[bytes, bytes]:
        """Logs the traceback, and returns the kind and the payload of the answer."""
        if isinstance(error, InvalidArgumentsError):
            return b"invalid", encode(error.violations)
        report = import_runner("skillgate_report")
        first = report.causes_in(error)[0]
        causes = {"chains": report.chains(error), "completion": first.number if isinstance(first, ModelError) else None}
        return b"raised", encode({**report.fault(error, ROOT, self.log), **causes})

    def close_figures(self) -> None:
        """pyplot would keep them for the worker's life, and draw the next caller's plot on one."""
        while self.figures and (pyplot := sys.modules.get("matplotlib.pyplot")):
            pyplot.close(self.figures.pop())

    def forget_credentials(self) -> None:
        """A task or a global may keep the context, and must not keep this call's credentials with it."""
        for name in self.per_call:
            self.secrets.pop(name, None)

    def send_answer(self, kind: bytes, payload: bytes) -> None:
        self.forget_credentials()
        with LOCK:
            self.is_live = False
            send(kind, self.id, (monotonic_ns() - self.started) // 1000, payload)


def encode_result(value: object) -> tuple[bytes, bytes]:
    """Returns the kind and the payload of the answer to a call that has returned this value."""
    if (payload := encode_if_plain(value)) is not None:
        return b"result", payload
    report = import_runner("skillgate_report")
    try:
        return b"result", encode(report.plain(value))
    except report.UnusableError as error:
        return b"unusable", encode({"message": report.text(error.describe())})


def encode_if_plain(value: object) -> bytes | None:
    # SciPy's sparse matrices and results pose as dictionaries and tuples, which the quick way would write wrongly.
    try:
        return None if "scipy" in sys.modules else encode(value)
    except (TypeError, ValueError, RecursionError):
        return None


def needs_await(value: object) -> bool:
    kind = type(value)
    return kind is not dict and not issubclass(kind, Envelope) and hasattr(kind, "__await__")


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


def decode(message: bytes) -> Any:
    return scan(message.decode(), 0)[0]


def send(kind: bytes, call_id: bytes, number: int, payload: bytes) -> None:
    """The caller holds `LOCK`, unless the worker has no call yet."""
    write_all(TO_GATEWAY, b"%b %b %d %b\n" % (kind, call_id, number, payload))


def write_all(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def import_runner(name: str) -> Any:
    """Imports another file of the runner, out of reach of a skill's own `traceback.py` or `enum.py`."""
    if name in sys.modules:
        return sys.modules[name]
    path, sys.path = sys.path, [RUNNERS, *SYSTEM_PATH]
    own = {name: module for name, module in list(sys.modules.items()) if is_top_level_of_skill(module)}
    for own_name in own:
        del sys.modules[own_name]
    loaded = set(sys.modules)
    try:
        return __import__(name)
    finally:
        sys.path = path
        # The skill must still get its own `queue.py` if it imports that only later.
        folders = [folder for folder in path if f"{folder}{os.sep}".startswith(OWN_FOLDERS)]
        for new in sys.modules.keys() - loaded:
            if any(os.path.exists(os.path.join(folder, new + ".py")) for folder in folders):
                del sys.modules[new]
        sys.modules.update(own)


def is_top_level_of_skill(module: ModuleType) -> bool:
    return str(getattr(module, "__dict__", {}).get("__file__")).startswith(OWN_FOLDERS)
