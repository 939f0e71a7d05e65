import asyncio


async def run(params: dict[str, int]) -> dict[str, int]:
    await asyncio.sleep(0.1)
    return {"sum": params["a"] + params["b"]}
