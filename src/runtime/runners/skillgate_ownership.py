"""Gives what is printed to the call whose code printed it, also from the threads and pool jobs that the call starts.

Code that belongs to no call, such as a thread that started at import, writes to the real descriptors.
"""

from __future__ import annotations

import _thread
import gc
import io
import os
import sys

from skillgate_call import CURRENT, LOCK, Call, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class CallOutput(io.RawIOBase):
    """Stands behind `sys.stdout` or `sys.stderr`."""

    mode = "wb"
    # The thread that is collecting garbage. Finalizers then run in the middle of one call, on the objects of any other,
    # and some print: asyncio reports there the exception of a task that nobody has awaited.
    collector: int | None = None

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.descriptor

    def write(self, data: Any) -> int:
        content = bytes(memoryview(data))
        call = CURRENT.get()
        if call is None:
            write_all(self.descriptor, content)
        elif CallOutput.collector != _thread.get_ident():
            call.log(content, self.descriptor)
        return len(content)


def note_collection(phase: str, _details: object) -> None:
    CallOutput.collector = _thread.get_ident() if phase == "start" else None


def own_threads(threading: Any) -> None:
    """Makes a thread belong to the call that starts it."""
    start = threading.Thread.start

    def start_for_current_call(thread: Any) -> None:
        call, run = CURRENT.get(), thread.run
        if call is None or thread.ident is not None:
            start(thread)
            return

        def run_for_call() -> None:
            del thread.run
            CURRENT.set(call)
            try:
                run()
            finally:
                call.work.discard(run_for_call)

        call.work.add(run_for_call)
        thread.run = run_for_call
        start(thread)

    threading.Thread.start = start_for_current_call


def own_pool_jobs(module: Any) -> None:
    """Makes a `ThreadPoolExecutor`'s job belong to the call that submits it, and its threads to none."""
    submit = module.ThreadPoolExecutor.submit

    def submit_for_current_call(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = CURRENT.get()
        # A job for another interpreter is pickled, which a call cannot be.
        if call is None or type(pool).__module__ == "concurrent.futures.interpreter":
            return submit(pool, job, *args, **kwargs)
        future = run_as(None, submit, pool, run_as, call, job, *args, **kwargs)
        track(call, future)
        return future

    module.ThreadPoolExecutor.submit = submit_for_current_call


def run_as(call: Call | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = CURRENT.set(call)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(token)


def track(call: Call, future: Any) -> None:
    """Counts a task or a job among a call's work until it is done."""
    call.work.add(future)
    future.add_done_callback(call.work.discard)


PATCHES: dict[str, Callable[[Any], None]] = {"threading": own_threads, "concurrent.futures.thread": own_pool_jobs}


class PatchOnImport:
    """Applies `PATCHES` to modules as they are imported, since importing them here would slow every start."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in PATCHES:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not FINDER)
        spec: Any = next(filter(None, specs), None)
        # A skill may have a module of its own under one of these names.
        if spec is not None and str(spec.origin).startswith(STANDARD_LIBRARY):
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


FINDER = PatchOnImport()
STANDARD_LIBRARY = os.path.dirname(os.__file__)


def leave_call_after_fork() -> None:
    """A forked copy of the worker is a child process like any other, and writes to the real descriptors."""
    CURRENT.set(None)
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]


def install() -> None:
    for name, descriptor in ("stdout", 1), ("stderr", 2):
        output: Any = CallOutput(descriptor, f"<{name}>")
        # With no buffer, one call's text can never be flushed by another.
        stream = io.TextIOWrapper(output, "utf-8", getattr(sys, name).errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    gc.callbacks.append(note_collection)
    os.register_at_fork(after_in_child=leave_call_after_fork)
    for name in PATCHES.keys() & sys.modules.keys():
        PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, FINDER)
