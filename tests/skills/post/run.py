"""Posts to a URL with the client that a test names, and lets any exception escape. Also runs as a command."""

import asyncio
import http.client
import json
import socket
import sys
import urllib.parse
import urllib.request
from contextlib import suppress
from functools import partial
from typing import Any

# Only addresses resolve, so a name fails without a question to any name server.
resolve = partial(socket.getaddrinfo, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
socket.getaddrinfo = lambda host, port, *_, **__: resolve(host, port)


def with_urlopen(url: str, seconds: float) -> None:
    urllib.request.urlopen(url, b"", seconds).read()


def with_http_client(url: str, seconds: float) -> None:
    parts = urllib.parse.urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=seconds)
    connection.request("POST", parts.path)
    response = connection.getresponse()
    response.read()
    if response.status != 200:
        raise urllib.error.HTTPError(url, response.status, response.reason, response.headers, None)


def with_requests(url: str, seconds: float) -> None:
    import requests

    requests.post(url, timeout=(60, seconds)).raise_for_status()


def with_httpx(url: str, seconds: float) -> None:
    import httpx

    httpx.post(url, follow_redirects=True, timeout=httpx.Timeout(60, read=seconds)).raise_for_status()


def with_httpx_unfollowed(url: str, seconds: float) -> None:
    import httpx

    httpx.post(url, timeout=seconds).raise_for_status()


def with_httpx_login(url: str, seconds: float) -> None:
    """Gets an answer to a login at `url`, and then cannot send the write."""
    import httpx

    class Login(httpx.Auth):
        def auth_flow(self, request: httpx.Request) -> Any:
            yield httpx.Request("POST", url)
            yield request

    httpx.post("http://bank.invalid/", auth=Login(), timeout=seconds)


def with_urllib3(url: str, seconds: float) -> None:
    import urllib3

    urllib3.PoolManager().request("POST", url, timeout=seconds, retries=urllib3.Retry(connect=0, read=0))


async def with_async_httpx(url: str, seconds: float) -> None:
    import httpx

    async with httpx.AsyncClient(timeout=httpx.Timeout(60, read=seconds)) as client:
        (await client.post(url, follow_redirects=True)).raise_for_status()


async def with_aiohttp(url: str, seconds: float) -> None:
    import aiohttp

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=seconds), raise_for_status=True) as session:
        await (await session.post(url)).read()


def with_wrapper(url: str, seconds: float) -> None:
    try:
        with_urlopen(url, seconds)
    except Exception as error:
        raise RuntimeError("The bank failed.") from error


def with_hidden_cause(url: str, seconds: float) -> None:
    try:
        with_urlopen(url, seconds)
    except Exception:
        raise RuntimeError("The bank failed.") from None


def with_fallback_after(url: str, seconds: float) -> None:
    try:
        with_urlopen(url, seconds)
    except Exception:
        with_urlopen("http://fallback.invalid/", seconds)


def with_fallback_before(url: str, seconds: float) -> None:
    try:
        with_urlopen("http://primary.invalid/", seconds)
    except Exception:
        with_urlopen(url, seconds)


def with_group(url: str, seconds: float) -> None:
    errors = [ValueError("The order is closed.")]
    for each in "http://other.invalid/", url:
        try:
            with_wrapper(each, seconds)
        except Exception as error:
            errors.append(error)
    raise ExceptionGroup("Some payments failed", [ExceptionGroup("The first batch", errors)])  # noqa: F821


def with_handler(url: str, seconds: float) -> None:
    with suppress(Exception):
        with_urlopen(url, seconds)
    raise ValueError("`timeout` must be positive, or the connection is reset")


def run(params: dict[str, Any]) -> None:
    pending = globals()["with_" + params["client"]](params["url"], params["seconds"])
    if pending:
        asyncio.run(pending)


if __name__ == "__main__":
    run(json.load(sys.stdin))
