"""FastMCP's proxy in front of the server at UPSTREAM_URL. With KEEP_SESSION, all calls share one client's session."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastmcp import Client
from fastmcp.server import create_proxy
from fastmcp.server.providers.proxy import FastMCPProxy

URL = os.environ["UPSTREAM_URL"]
client = Client(URL)


@asynccontextmanager
async def connected(_: object) -> AsyncIterator[None]:
    async with client:
        yield


server = (
    FastMCPProxy(client_factory=lambda: client, lifespan=connected) if os.environ["KEEP_SESSION"] else create_proxy(URL)
)
app = server.http_app(stateless_http=True, json_response=True)
