"""The official MCP client works with /mcp, both with the handshake and without it."""

import json
import os
import re
import uuid
from pathlib import Path

import anyio
import pytest

from mcp import Client, MCPError

pytestmark = pytest.mark.anyio

URL = os.environ["SKILLGATE_URL"] + "/mcp"
REVISIONS = {"legacy": "2025-11-25", "auto": "2026-07-28"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=REVISIONS)
def mode(request):
    return request.param


@pytest.fixture
async def client(mode):
    async with Client(URL, mode=mode) as client:
        assert client.protocol_version == REVISIONS[mode]
        yield client


async def add_skill(gateway):
    name = f"added_{uuid.uuid4().hex}"
    manifest = Path(os.environ["SKILLS_DIR"], f"{name}.yaml")
    manifest.write_text("description: Added while a client listens.\nrun: {command: [cat]}\n")
    await anyio.to_thread.run_sync(lambda: gateway.post("/skills/reload").raise_for_status())
    return name


async def test_lists_tools_with_annotations(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert tools["inventory__query__stock"].annotations.read_only_hint
    assert tools["inventory__query__stock"].output_schema["required"] == ["skus"]
    assert not tools["refund"].annotations.read_only_hint


async def test_output_passes_the_clients_schema_check(client, mode):
    stock = await client.call_tool("inventory__query__stock", {"skus": ["A-1"], "filter[size]": 2**64 + 1})
    assert stock.structured_content == {"skus": ["A-1"], "filter[size]": 2**64 + 1, "priority": "low"}
    assert json.loads(stock.content[0].text) == stock.structured_content

    primes = await client.call_tool("primes")
    assert json.loads(primes.content[0].text) == [2, 3, 5]
    assert primes.structured_content == (None if mode == "legacy" else [2, 3, 5])

    report = await client.call_tool("report")
    assert len(report.content[0].text) <= 500
    assert len(report.structured_content["text"]) == 30_000


async def test_bad_arguments_are_a_tool_error_and_an_unknown_tool_a_protocol_error(client):
    result = await client.call_tool("refund", {"order": "soon"})
    assert result.is_error
    assert "order" in result.content[0].text
    with pytest.raises(MCPError, match="`refund`"):
        await client.call_tool("refunds")


async def test_a_key_in_meta_replays(client):
    meta = {"skillgate/idempotency-key": str(uuid.uuid4())}
    first, second = [await client.call_tool("refund", {"order": 81}, meta=meta) for _ in range(2)]
    assert second.structured_content == first.structured_content == {"order": 81}
    assert (first.meta["skillgate/replayed"], second.meta["skillgate/replayed"]) == (False, True)


async def test_a_digest_leads_to_the_whole_result(client):
    digest = (await client.call_tool("numbers")).content[0].text
    arguments = json.loads(re.search(r"skillgate_read_result with (\{.*\})", digest)[1])
    numbers = []
    while arguments["offset"] is not None:
        page = (await client.call_tool("skillgate_read_result", arguments)).structured_content
        numbers += page["value"]
        arguments["offset"] = page["next_offset"]
    assert numbers == list(range(1, 10_001))


async def test_a_subscription_hears_of_a_new_skill(gateway):
    async with Client(URL) as client, client.listen(tools_list_changed=True) as changes:
        await client.list_tools()
        name = await add_skill(gateway)
        with anyio.fail_after(60):
            async for _ in changes:
                break
        assert name in [tool.name for tool in (await client.list_tools()).tools]


async def test_a_handshake_client_hears_of_a_new_skill(gateway):
    changed = anyio.Event()

    async def on_message(message):
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            changed.set()

    async with Client(URL, mode="legacy", message_handler=on_message) as client:
        name = await add_skill(gateway)
        with anyio.fail_after(60):
            await changed.wait()
        assert name in [tool.name for tool in (await client.list_tools()).tools]
