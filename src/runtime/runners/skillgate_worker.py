"""Imports one Python skill or collection. It serves one call at a time, and has skillgate_shared serve many at once.

worker/protocol.rs describes the protocol. For a quick start, `json`, `typing` and `asyncio` are imported only when
needed.
"""

from __future__ import annotations

import _thread
import os
import sys

import skillgate_files  # noqa: F401 - `context.attach` finds it among the loaded modules
import skillgate_ownership
from skillgate_call import (
    CURRENT,
    FROM_GATEWAY,
    LIBRARIES,
    LOCK,
    ROOT,
    SETUP,
    SYSTEM_PATH,
    TO_GATEWAY,
    Call,
    Envelope,
    decode,
    encode,
    encode_result,
    import_runner,
    needs_await,
    read_reply,
    send,
    write_all,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Awaitable, Callable
    from concurrent.futures import Future, ThreadPoolExecutor
    from types import ModuleType
    from typing import Any, BinaryIO, NoReturn

# The flag of a code object whose function takes `*args`.
CO_VARARGS = 0x04
REPLY_POLL_SECONDS = 0.01
RUN_HINT = "define `run(params)` or `run(params, context)`"


def import_file(entry: str) -> ModuleType:
    path = os.path.join(ROOT, entry)
    folder = os.path.dirname(path)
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
    return module


def load_run(entry: str) -> Callable[..., Any]:
    run: Callable[..., Any] | None = import_file(entry).__dict__.get("run")
    if not callable(run):
        exit_broken({"message": "it defines no function `run`", "hint": RUN_HINT})
    return run


def load_collection(entry: str, support: str) -> Any:
    """`support` is the virtual environment with the libraries that describe functions, unless the skill has them."""
    if support:
        packages = os.path.join(support, "lib", "python{}.{}".format(*sys.version_info), "site-packages")
        has_pydantic = any(os.path.isdir(os.path.join(folder, "pydantic")) for folder in SYSTEM_PATH)
        # The skill's own pydantic made its models, so it wins. Ours needs its own helpers, not the skill's older ones.
        at = len(SYSTEM_PATH) if has_pydantic else 0
        sys.path.insert(len(sys.path) - len(SYSTEM_PATH) + at, packages)
        SYSTEM_PATH.insert(at, packages)
    return import_runner("skillgate_collection").Collection(entry, import_file)


def takes_context(run: Callable[..., Any]) -> bool:
    # A plain function is judged by its code object, which avoids importing `inspect`.
    if type(run) is type(load_run) and not hasattr(run, "__wrapped__"):
        code = run.__code__
        is_unusual = code.co_kwonlyargcount or code.co_flags & CO_VARARGS or run.__defaults__
        if code.co_argcount in (1, 2) and not is_unusual:
            return code.co_argcount == 2
    count = import_runner("skillgate_report").arity(run)
    if count is None:
        exit_broken({"message": "`run` has other parameters", "hint": RUN_HINT})
    return bool(count == 2)


def exit_broken(fault: dict[str, Any]) -> NoReturn:
    """Tells the gateway that the skill cannot be loaded, and exits."""
    send(b"broken", b"0", 0, encode(fault))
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
            skillgate_ownership.own_tasks(cls.loop)
        return cls.loop.run_until_complete(pending)


class LoneCall(Call):
    """A call that has the worker to itself."""

    from_gateway: BinaryIO
    # The call's threads take turns to make a nested call or attach a file. Only completions run side by side.
    nested_lock = _thread.allocate_lock()
    # Whichever thread has this reads the next reply, and leaves it in `replies` if it is another's.
    reading_lock = _thread.allocate_lock()
    asked_count = 0
    replies: dict[int, Envelope]

    def write_output(self, data: bytes, descriptor: int) -> None:
        write_all(descriptor, data)

    def call_skill(self, payload: bytes) -> Envelope:
        with self.nested_lock:
            return self.ask(b"call", payload)

    def store_copy(self, payload: bytes) -> Envelope:
        with self.nested_lock:
            return self.ask(b"attach", payload)

    def start_completion(self, payload: bytes) -> Future[Envelope]:
        pool: ThreadPoolExecutor = import_runner("skillgate_completion").pool_of(self)
        return pool.submit(self.ask, b"complete", payload)

    def ask(self, kind: bytes, payload: bytes) -> Envelope:
        with LOCK:
            self.require_live(kind)
            if not self.asked_count:
                self.replies = {}
            number = self.asked_count = self.asked_count + 1
            send(kind, self.id, number, payload)
        while number not in self.replies:
            # A thread whose reply another has read must not wait for that one's own.
            if self.reading_lock.acquire(timeout=REPLY_POLL_SECONDS):
                try:
                    if number not in self.replies:
                        reply = read_reply(self.from_gateway.readline().split(b" ", 2)[2])
                        self.replies[reply.number] = reply
                finally:
                    self.reading_lock.release()
        return self.replies.pop(number)

    def answer(self, run: Callable[..., Any]) -> None:
        CURRENT.set(self)
        try:
            value = run(*self.take_arguments())
            kind, payload = encode_result(Loop.finish(value) if needs_await(value) else value)
        except BaseException as error:  # `sys.exit` in a skill ends the call, not the worker.
            kind, payload = self.encode_exception(error)
        self.close_figures()
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
            flush()
        with self.nested_lock:
            with LOCK:
                self.is_live = False
            # No thread may still be reading when the next call arrives.
            if self.completion_pool:
                self.completion_pool.shutdown(cancel_futures=True)
            self.send_answer(kind, payload)


def flush() -> None:
    """Flushes the standard streams. They are unbuffered unless the skill has replaced them."""
    for stream in sys.stdout, sys.stderr:
        try:  # noqa: SIM105 - `contextlib` is slow to import
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass


def serve_one_at_a_time(run: Callable[..., Any]) -> NoReturn:
    with open(FROM_GATEWAY, "rb", 65536) as from_gateway:
        LoneCall.from_gateway = from_gateway
        for line in from_gateway:
            if not line.endswith(b"\n"):
                break
            kind, call_id, message = line.split(b" ", 2)
            # A reply is left over if an exception, as from a signal handler, has interrupted the wait for it.
            if kind == b"alone":
                LoneCall(call_id, message).answer(run)
    os._exit(0)


def serve_many_at_once(shared: Any, run: Callable[..., Any]) -> NoReturn:
    """A collection's worker may also get calls that have it to themselves. Those run on the main thread, where the
    module has made its connections.
    """
    Loop.loop = shared.loop
    with open(FROM_GATEWAY, "rb", 65536) as LoneCall.from_gateway:
        while True:
            LoneCall(*shared.serve_until_lone_call()).answer(run)


def detach_pipes() -> None:
    """Takes the pipes away from a forked copy of the worker, which must not answer or read the next call."""
    for descriptor in TO_GATEWAY, FROM_GATEWAY:
        os.dup2(0, descriptor, inheritable=False)


def main() -> None:
    setup = decode(sys.argv[1].encode())
    SETUP.update(setup)
    entry, path = setup["entry"], os.path.join(ROOT, setup["entry"])
    sys.argv = [path]
    folder = os.path.dirname(path)
    if setup["is_collection"] and os.path.exists(os.path.join(folder, "__init__.py")):
        # A package's own `types.py` must not take the place of the standard module.
        folder = ROOT
    sys.path[:] = [*dict.fromkeys([folder, ROOT, *LIBRARIES]), *SYSTEM_PATH]
    for descriptor in TO_GATEWAY, FROM_GATEWAY:
        os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=detach_pipes)
    skillgate_ownership.install()
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    try:
        if setup["is_collection"]:
            collection = load_collection(entry, setup["support"])
            run, ready = collection.run, {}
            if setup["describe"] is not None:
                ready["functions"] = import_runner("skillgate_report").plain(collection.describe(setup["describe"]))
        else:
            run = load_run(entry)
            ready = {"takes_context": takes_context(run)}
        shared = None
        if setup["places"] > 1:
            shared = import_runner("skillgate_shared").SharedWorker(run, setup["places"])
            ready["is_async"] = shared.is_async
    except BaseException as error:
        exit_broken(import_runner("skillgate_report").fault(error, ROOT, lambda trace: write_all(2, trace)))
    flush()
    send(b"ready", b"0", 0, encode(ready))
    if shared:
        serve_many_at_once(shared, run)
    serve_one_at_a_time(run)
