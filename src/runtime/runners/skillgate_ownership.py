"""Gives what is printed to the call whose code printed it, also from the threads and pool jobs that the call starts.

Code that belongs to no call, such as a thread that started at import, writes to the real descriptors.
"""

from __future__ import annotations

import io
import os
import sys
from _contextvars import ContextVar

from skillgate_call import CURRENT, LOCK, Call, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class CallOutput(io.RawIOBase):
    """Stands behind `sys.stdout` or `sys.stderr`."""

    mode = "wb"

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name
        # What takes the text instead, while the running code is inside a `contextlib.redirect_stdout` of its own.
        self.redirection: ContextVar[Callable[[str], object] | None] = ContextVar(name, default=None)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.descriptor

    def write(self, data: Any) -> int:
        content = bytes(memoryview(data))
        call, redirection = CURRENT.get(), self.redirection.get()
        if redirection is not None:
            # The target may itself write to this stream.
            token = self.redirection.set(None)
            try:
                redirection(content.decode(errors="replace"))
            finally:
                self.redirection.reset(token)
        elif call is None:
            write_all(self.descriptor, content)
        else:
            call.log(content, self.descriptor)
        return len(content)


OUTPUTS = {"stdout": CallOutput(1, "<stdout>"), "stderr": CallOutput(2, "<stderr>")}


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


def own_tasks(loop: Any) -> None:
    """Makes the loop count each task among the work of its call, and report a task's exception to that call alone.

    asyncio reports an exception that nobody has awaited when the task is freed, which may be during any other call.
    """
    import asyncio

    def create_task(loop: Any, coroutine: Any, /, **options: Any) -> Any:
        task: Any = asyncio.Task(coroutine, loop=loop, **options)
        if call := CURRENT.get():
            task.skillgate_call = call
            track(call, task)
        return task

    def report(loop: Any, details: dict[str, Any]) -> None:
        owner = getattr(details.get("future") or details.get("task"), "skillgate_call", None)
        run_as(owner, loop.default_exception_handler, details)

    loop.set_task_factory(create_task)
    if loop.get_exception_handler() is None:
        loop.set_exception_handler(report)


def redirect_for_each_call() -> None:
    """Makes `contextlib.redirect_stdout` and `redirect_stderr` catch only the output of the code inside them.

    They would replace the stream of the whole process, and so catch the output of every call in a shared worker.
    """
    import contextlib

    def enter(manager: Any) -> Any:
        target, redirection = manager._new_target, OUTPUTS[manager._stream].redirection
        manager._old_targets.append(redirection.set(len if target is None else target.write))
        return target

    def leave(manager: Any, *_exception: object) -> None:
        OUTPUTS[manager._stream].redirection.reset(manager._old_targets.pop())

    for manager in contextlib.redirect_stdout, contextlib.redirect_stderr:
        manager.__enter__, manager.__exit__ = enter, leave  # type: ignore[method-assign]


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
    output: Any
    for name, output in OUTPUTS.items():
        # With no buffer, one call's text can never be flushed by another.
        stream = io.TextIOWrapper(output, "utf-8", getattr(sys, name).errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.register_at_fork(after_in_child=leave_call_after_fork)
    for name in PATCHES.keys() & sys.modules.keys():
        PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, FINDER)
