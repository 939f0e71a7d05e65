"""The benchmarks' two reads, as typed functions that a collection serves."""

import asyncio


def add(a: int, b: int) -> dict[str, int]:
    """Adds two integers."""
    return {"sum": a + b}


async def wait(a: int, b: int) -> dict[str, int]:
    """Adds two integers after 100 ms, as if it had asked a database or an API."""
    await asyncio.sleep(0.1)
    return {"sum": a + b}
