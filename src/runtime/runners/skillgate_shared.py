"""Serves many calls at once: each is a task if `run` is async, and has a thread if it is plain.

The event loop runs in the main thread, and reads the gateway's messages.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import io
import os
import queue
import resource
import select
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import skillgate_completion  # noqa: F401 - It is imported here for the same reason as the next.
import skillgate_report  # noqa: F401 - Importing it on demand changes `sys.path`, which other threads would see.
from skillgate_call import CURRENT, FROM_GATEWAY, LOCK, Call, Envelope, encode_result, needs_await, read_reply, send
from skillgate_ownership import own_tasks, redirect_for_each_call

# `MAX_NESTED_CALLS` in worker/protocol.rs.
MAX_NESTED_CALLS = 32
# Twice this, in hexadecimal, is within the length that the gateway accepts for any message.
LOG_CHUNK_BYTES = 8192
STOP_POLL_SECONDS = 0.002
MAX_STOP_POLL_SECONDS = 0.1
MIN_STACK_BYTES, MAX_STACK_BYTES = 1 << 20, 8 << 20


class PendingEnvelope:
    """What `context.call` returns on the event loop, where waiting for the envelope would hold up every other call."""

    def __init__(self, future: Future[Envelope]) -> None:
        self._future = future

    def __await__(self) -> Generator[Any, None, Envelope]:
        return asyncio.shield(asyncio.wrap_future(self._future)).__await__()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError("with `calls_per_worker` above 1, async code must write `await context.call(...)`")

    def __getitem__(self, name: str) -> NoReturn:
        self.__getattr__(name)


class SharedCall(Call):
    def __init__(self, worker: SharedWorker, call_id: bytes, message: bytes, is_write: bool) -> None:
        super().__init__(call_id, message)
        self.worker, self.is_write = worker, is_write
        self.task: asyncio.Task[None] | None = None
        # Whether a thread has been given the call and is not done with it.
        self.is_on_thread = False
        self.is_cancelled = False
        # The nested calls and files that have no reply yet, by their numbers. Those past the limit wait in `unsent`.
        self.nested: dict[int, Future[Envelope]] = {}
        self.unsent: list[tuple[bytes, bytes, int, bytes]] = []
        self.nested_count = 0
        # The answer is held here until the nested calls have ended, so that the gateway knows their effects.
        self.answer: tuple[bytes, bytes] | None = None

    def write_output(self, data: bytes, descriptor: int) -> None:
        for start in range(0, len(data), LOG_CHUNK_BYTES):
            send(b"log", self.id, 0, data[start : start + LOG_CHUNK_BYTES].hex().encode())

    def call_skill(self, payload: bytes) -> Envelope | PendingEnvelope:
        future = self.ask(b"call", payload)
        return PendingEnvelope(future) if threading.current_thread() is threading.main_thread() else future.result()

    def store_copy(self, payload: bytes) -> Envelope:
        future = self.ask(b"attach", payload)
        if threading.current_thread() is threading.main_thread():
            self.worker.block_until_done(self, future)
        return future.result()

    def start_completion(self, payload: bytes) -> Future[Envelope]:
        return self.ask(b"complete", payload)

    def ask(self, kind: bytes, payload: bytes) -> Future[Envelope]:
        future: Future[Envelope] = Future()
        with LOCK:
            self.require_live(kind)
            self.nested_count += 1
            self.nested[self.nested_count] = future
            if len(self.nested) > MAX_NESTED_CALLS:
                self.unsent.append((kind, self.id, self.nested_count, payload))
            else:
                send(kind, self.id, self.nested_count, payload)
        return future

    def receive_reply(self, reply: Envelope) -> None:
        with LOCK:
            future = self.nested.pop(reply.number)
            if self.unsent:
                send(*self.unsent.pop(0))
        future.set_result(reply)
        self.answer_if_due()

    def finish(self, answer: tuple[bytes, bytes]) -> None:
        self.close_figures()
        with LOCK:
            self.answer, self.is_live = answer, False
            # Nobody wants the completions that have not been sent yet, and they would cost tokens.
            for kind, _, number, _ in self.unsent:
                if kind == b"complete":
                    self.nested.pop(number).cancel()
            self.unsent = [message for message in self.unsent if message[0] != b"complete"]
            self.answer_if_due()

    def answer_if_due(self) -> None:
        with LOCK:
            if self.answer and not self.nested and not self.is_cancelled:
                del self.worker.calls[self.id]
                self.send_answer(*self.answer)
                self.answer = self.task = None

    def cancel(self) -> None:
        """Cancels the call's own task, and so what that awaits. Its other tasks may be serving other calls too."""
        self.is_cancelled, self.is_live = True, False
        for future in self.nested.values():
            future.cancel()
        if self.task:
            self.task.cancel()

    def has_stopped(self) -> bool:
        is_running = self.is_on_thread or bool(self.task and not self.task.done())
        return not (is_running or self.work or has_child_process())


class SharedWorker:
    def __init__(self, run: Callable[..., Any], calls_per_worker: int) -> None:
        self.run = run
        self.is_async = inspect.iscoroutinefunction(run) or inspect.iscoroutinefunction(type(run).__call__)
        self.calls: dict[bytes, SharedCall] = {}
        self.unread = bytearray()
        # The kind, the call's id and the JSON of each message that has been read and not yet handled.
        self.messages: deque[list[bytes]] = deque()
        # The id and the message of a call that is to have the worker to itself.
        self.lone_call: tuple[bytes, bytes] | None = None
        self.thread_jobs: queue.SimpleQueue[SharedCall] = queue.SimpleQueue()
        self.idle_threads = threading.Semaphore(0)
        # Each call starts from the variables as the import has left them.
        self.variables = contextvars.copy_context()
        self.loop = event_loop()
        own_tasks(self.loop)
        redirect_for_each_call()
        # The usual pool behind `asyncio.to_thread` has only a few threads more than there are cores.
        self.loop.set_default_executor(ThreadPoolExecutor(max(calls_per_worker, 32)))
        threading.stack_size(stack_bytes(calls_per_worker))
        for stream in sys.stdout, sys.stderr:
            # The skill may have put a stream of its own there, whose buffer would mix the calls' text.
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(write_through=True)

    def serve_until_lone_call(self) -> tuple[bytes, bytes]:
        """Returns the id and the message of that call, which then reads the gateway's replies by itself."""
        self.variables.copy().run(self.loop.add_reader, FROM_GATEWAY, self.read_messages)
        while self.lone_call is None:
            # These leave the loop when a task that a call has started raises them. The call still gets them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
        self.loop.remove_reader(FROM_GATEWAY)
        lone_call, self.lone_call = self.lone_call, None
        return lone_call

    def read_messages(self) -> None:
        self.read_chunk()
        self.handle_messages()

    def read_chunk(self) -> None:
        chunk = os.read(FROM_GATEWAY, 65536)
        if not chunk:
            os._exit(0)
        self.unread += chunk
        if b"\n" in chunk:
            *lines, rest = bytes(self.unread).split(b"\n")
            self.unread[:] = rest
            self.messages.extend(line.split(b" ", 2) for line in lines)

    def handle_messages(self) -> None:
        while self.messages:
            self.handle(*self.messages.popleft())

    def handle(self, kind: bytes, call_id: bytes, message: bytes) -> None:
        if kind in (b"read", b"write"):
            self.start(SharedCall(self, call_id, message, kind == b"write"))
        elif kind == b"alone":
            self.lone_call = call_id, message
            self.loop.stop()
        elif kind == b"cancel":
            self.cancel(call_id)
        elif call := self.calls.get(call_id):
            call.receive_reply(read_reply(message))

    def block_until_done(self, call: SharedCall, future: Future[Envelope]) -> None:
        """Waits for a reply from inside one of the loop's tasks, where the loop cannot read it.

        Other calls' messages are left to the loop, since a call that started here would count as this one's work.
        """
        try:
            while not future.done():
                if own := next((message for message in self.messages if message[1] == call.id), None):
                    self.messages.remove(own)
                    self.handle(*own)
                else:
                    select.select([FROM_GATEWAY], [], [])
                    self.read_chunk()
        finally:
            # Replacing the reader cancels a read that the loop may have scheduled for what has now been taken.
            self.variables.copy().run(self.loop.add_reader, FROM_GATEWAY, self.read_messages)
            self.loop.call_soon(self.handle_messages, context=self.variables.copy())

    def start(self, call: SharedCall) -> None:
        self.calls[call.id] = call
        if self.is_async or call.is_async:
            self.start_task(call, lambda: self.run(*call.take_arguments()))
            return
        try:
            if not self.idle_threads.acquire(blocking=False):
                threading.Thread(target=self.serve_on_thread, daemon=True).start()
        except RuntimeError:
            error = RuntimeError("the worker cannot start another thread; lower `calls_per_worker`")
            call.finish(call.encode_exception(error))
            return
        call.is_on_thread = True
        self.thread_jobs.put(call)

    def start_task(self, call: SharedCall, begin: Callable[[], Awaitable[object]]) -> None:
        async def run_call() -> None:
            CURRENT.set(call)
            try:
                value = await begin()
                answer = encode_result(await value if isinstance(value, PendingEnvelope) else value)
            except BaseException as error:  # `sys.exit` in a skill ends the call, not the worker.
                if call.is_cancelled:
                    call.close_figures()
                    return
                answer = call.encode_exception(error)
            call.finish(answer)

        call.task = self.loop.create_task(run_call())

    def serve_on_thread(self) -> None:
        while True:
            self.variables.copy().run(self.run_on_thread, self.thread_jobs.get())

    def run_on_thread(self, call: SharedCall) -> None:
        CURRENT.set(call)
        answer = None
        try:
            value: Any = None if call.is_cancelled else self.run(*call.take_arguments())
            if needs_await(value):
                self.loop.call_soon_threadsafe(self.await_on_loop, call, value, context=self.variables.copy())
            else:
                answer = encode_result(value)
        except BaseException as error:
            answer = call.encode_exception(error)
        # The thread counts as idle before it answers, since the answer lets the gateway send the next call.
        self.idle_threads.release()
        if answer:
            call.is_on_thread = False
            call.finish(answer)

    def await_on_loop(self, call: SharedCall, pending: Awaitable[object]) -> None:
        """Finishes a call whose plain `run` has returned something to await, as a wrapper of an async function does."""
        if not call.is_cancelled:
            self.start_task(call, lambda: pending)
        call.is_on_thread = False

    def cancel(self, call_id: bytes) -> None:
        with LOCK:
            call = self.calls.pop(call_id, None)
            if call is None:
                return
            call.cancel()
        self.loop.call_soon(self.report_when_stopped, call, STOP_POLL_SECONDS)

    def has_background_work(self) -> bool:
        """Whether a thread or a task is alive that may have taken over a part of a write, as a library's queue does.

        The threads of pools are left out, since their jobs are counted one by one.
        """
        pools = __name__, ThreadPoolExecutor.__module__
        threads = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
        if any(getattr(getattr(thread, "_target", None), "__module__", None) not in pools for thread in threads):
            return True
        with LOCK:
            of_other_calls = {task for call in self.calls.values() for task in (call.task, *call.work)}
        return not asyncio.all_tasks(self.loop) <= of_other_calls

    def report_when_stopped(self, call: SharedCall, pause: float) -> None:
        if call.has_stopped() and not (call.is_write and self.has_background_work()):
            call.forget_credentials()
            with LOCK:
                send(b"stopped", call.id, 0, b"null")
        else:
            self.loop.call_later(pause, self.report_when_stopped, call, min(2 * pause, MAX_STOP_POLL_SECONDS))


def event_loop() -> asyncio.AbstractEventLoop:
    """Prefers the loop that exists already, to which Python 3.9 has bound the locks that the skill made at import."""
    with contextlib.suppress(RuntimeError):
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def stack_bytes(threads: int) -> int:
    """A thread's whole stack counts against `sandbox.memory`, so the stacks together get at most a quarter of that,
    unless that leaves each too little for Python's own limit on recursion. The rest is for what the calls start.
    """
    memory, _ = resource.getrlimit(resource.RLIMIT_DATA)
    share = MAX_STACK_BYTES if memory == resource.RLIM_INFINITY else memory // 4 // threads
    # A stack's size must be a whole number of pages.
    return min(max(share, MIN_STACK_BYTES), MAX_STACK_BYTES) & -MIN_STACK_BYTES


def has_child_process() -> bool:
    """Nothing says which call a child belongs to, so any child may be a cancelled call's."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:
        # macOS has this function only from Python 3.13 on.
        pass
    return True
