"""The official MCP client works with /mcp, both with the handshake and without it."""

import json
import os
import re
import uuid
from pathlib import Path

import anyio
import fastmcp
import pytest
from mcp.extensions.skills.client import SkillsClientExtension
from mcp.types import ElicitResult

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
    assert tools["inventory__query__stock"].output_schema["properties"]["skus"] == {"type": "array"}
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
    assert report.structured_content == {"skillgate_text": report.content[0].text}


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


async def test_progress_arrives_and_giving_up_cancels_a_read(client, gateway):
    def cancelled():
        return len(gateway.get("/audit?status=cancelled").json()["items"])

    before, reports = cancelled(), []
    with anyio.CancelScope() as scope:

        async def give_up(*report):
            reports.append(report)
            scope.cancel()

        await client.call_tool("count", {"seconds": 600}, progress_callback=give_up)
    assert reports == [(1, 2, "counting")]
    with anyio.fail_after(60):
        while cancelled() == before:
            await anyio.sleep(0.02)


async def test_the_user_is_asked_to_approve_a_call(mode):
    async def answer(context, params):
        return ElicitResult(action="accept", content={"approve": "amount: 5" in params.message})

    async with Client(URL, mode=mode, elicitation_callback=answer) as client:
        approved, denied = [await client.call_tool("payout", {"mode": mode, "amount": it}) for it in (5, 900)]
    assert approved.structured_content == {"mode": mode, "amount": 5}
    assert "approval_denied" in denied.content[0].text


async def test_fastmcps_typed_results_keep_every_field():
    async with fastmcp.Client(URL) as client:
        free_form, counts, composed = [
            (await client.call_tool(name)).data for name in ("free_form", "counts", "composed")
        ]
    assert (free_form, counts) == ({"a": 1}, {"a": 1})
    assert (composed.a, composed.b, composed.c) == (1, 2, 3)


async def test_a_package_passes_the_clients_checks():
    async with Client(URL, extensions=[SkillsClientExtension()]) as client:
        skills = client.extension(SkillsClientExtension)
        package, *others = (await skills.list_skills()).skills
        assert len([await skills.read_file(other, other.uri) for other in others]) == 2
        manifest, notes = [await skills.read_file(package, file.uri) for file in package.resources]
    assert 'name: "date-notes"' in manifest.text
    assert "29 days" in notes.text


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
