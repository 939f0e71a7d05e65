"""The `add` skill as a FastMCP server, with no authentication and no audit log."""

from fastmcp import FastMCP

server = FastMCP("bench")


@server.tool
async def add(a: int, b: int) -> dict[str, int]:
    """Adds two integers."""
    return {"sum": a + b}


app = server.http_app(stateless_http=True, json_response=True)
