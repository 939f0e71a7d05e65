"""What a team would write instead of a gateway: check the arguments, call a function, commit an audit row, reply.

It is tuned to win: the function runs in process, the validator is compiled once, FastAPI's models and encoder are
bypassed, and a call costs one round trip to Postgres. load.py creates the table.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import perf_counter, sleep

import asyncpg
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from jsonschema import Draft202012Validator

INTEGER = {"type": "integer"}
ARGUMENTS = Draft202012Validator({"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["a", "b"]})
CONNECTIONS = 16
WAIT_SECONDS = 0.1


def add(a: int, b: int) -> dict[str, int]:
    return {"sum": a + b}


async def no_reset(_connection: object) -> None:
    """asyncpg would otherwise spend a second round trip on each connection that returns to the pool."""


@asynccontextmanager
async def database(_app: FastAPI) -> AsyncIterator[dict[str, object]]:
    url = os.environ["DATABASE_URL"]
    async with asyncpg.create_pool(url, min_size=CONNECTIONS, max_size=CONNECTIONS, reset=no_reset) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=database, openapi_url=None)


async def serve(request: Request, wait: Callable[[], Awaitable[None]] | None = None) -> Response:
    call = json.loads(await request.body())
    arguments = call["arguments"]
    if not ARGUMENTS.is_valid(arguments):
        return Response('{"success":false}', 422, media_type="application/json")
    started = perf_counter()
    if wait:
        await wait()
    result = json.dumps(add(arguments["a"], arguments["b"]))
    await request.state.pool.execute(
        "INSERT INTO calls (skill, arguments, result, duration_ms) VALUES ($1, $2, $3, $4)",
        call["skill"],
        json.dumps(arguments),
        result,
        (perf_counter() - started) * 1000,
    )
    return Response(f'{{"success":true,"data":{result}}}', media_type="application/json")


@app.post("/invoke")
async def invoke(request: Request) -> Response:
    return await serve(request)


@app.post("/wait/async")
async def wait_on_the_loop(request: Request) -> Response:
    return await serve(request, lambda: asyncio.sleep(WAIT_SECONDS))


@app.post("/wait/thread")
async def wait_on_a_thread(request: Request) -> Response:
    """FastAPI runs a plain function in this pool, which has 40 threads in each process."""
    return await serve(request, lambda: run_in_threadpool(sleep, WAIT_SECONDS))
