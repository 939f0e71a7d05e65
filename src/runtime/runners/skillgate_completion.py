"""`context.complete`, which has the gateway ask a model."""

from __future__ import annotations

import sys
from collections.abc import Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from skillgate_call import LOCK, Call, Envelope, ModelError, encode

# With one nested call beside them, these stay below `MAX_NESTED_CALLS` in worker/protocol.rs.
MAX_COMPLETIONS_OF_LONE_CALL = 16
MUST_AWAIT = "async code must write `await context.complete(...)`"


class PendingAnswer(Coroutine):  # type: ignore[type-arg]
    """What async code gets. It is a coroutine, so that tasks take it, and explains itself if nobody awaits it."""

    def __init__(self, call: Call, payload: bytes) -> None:
        self._coroutine = ask_without_blocking(call, payload)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: None) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __getitem__(self, name: object) -> NoReturn:
        raise TypeError(MUST_AWAIT)

    def __str__(self) -> NoReturn:
        raise TypeError(MUST_AWAIT)


def complete(call: Call, prompt: object, schema: Any, model: object) -> Any:
    if not isinstance(prompt, str) or not isinstance(model, (str, type(None))):
        raise TypeError("context.complete takes a prompt as text, and then a schema and a model's name")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        # Text that was decoded with `surrogateescape` has no form in UTF-8.
        payload = encode({"prompt": prompt.encode(errors="replace").decode(), "schema": schema, "model": model})
    except (TypeError, ValueError, RecursionError):
        raise TypeError("the schema of context.complete must be a JSON Schema, or a pydantic model") from None
    asyncio = sys.modules.get("asyncio")
    if asyncio and asyncio._get_running_loop():
        return PendingAnswer(call, payload)
    return answer_in(call.start_completion(payload).result())


async def ask_without_blocking(call: Call, payload: bytes) -> Any:
    asyncio = sys.modules["asyncio"]
    return answer_in(await asyncio.shield(asyncio.wrap_future(call.start_completion(payload))))


def answer_in(reply: Envelope) -> Any:
    if not reply.success:
        raise ModelError(reply.error, reply.number)
    return reply.data


def pool_of(call: Call) -> ThreadPoolExecutor:
    """The threads that wait for the completions of a call which has its worker to itself."""
    with LOCK:
        call.require_live(b"complete")
        call.completion_pool = call.completion_pool or ThreadPoolExecutor(MAX_COMPLETIONS_OF_LONE_CALL)
        return call.completion_pool
