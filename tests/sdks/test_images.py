"""Images in tool results fit each official SDK's own types, and the SDK sends their bytes on unchanged."""

import base64
import json
import os
from pathlib import Path
from typing import Any

import anthropic
import botocore.session
import openai
import pytest
from botocore.validate import validate_parameters
from google import genai
from google.genai import types as gemini
from openai.types import chat, responses
from test_providers import check

from mcp import Client

# Its base64 has a `/`, which the URL-safe alphabet of Google's SDK writes differently.
PHOTO = (Path(__file__).parent.parent / "images/photo.jpg").read_bytes()
BASE64 = base64.b64encode(PHOTO).decode()
TOOL = "skillgate_read_file"


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture
def arguments(gateway) -> dict[str, str]:
    return upload(gateway, PHOTO)


def upload(gateway, content: bytes) -> dict[str, str]:
    return {"id": gateway.post("/files", params={"name": "photo.jpg"}, content=content).raise_for_status().json()["id"]}


def answer(gateway, provider: str, output: Any) -> list[Any]:
    return gateway.post(f"/invoke?provider={provider}", json=output).raise_for_status().json()["messages"]


def test_openai_chat(gateway, provider, arguments) -> None:
    call = {"id": "a", "type": "function", "function": {"name": TOOL, "arguments": json.dumps(arguments)}}
    messages = answer(gateway, "openai", call)
    check(list[chat.ChatCompletionMessageParam], messages)
    provider.reply = {}
    openai.OpenAI(base_url=provider.url, api_key="unused").chat.completions.create(model="m", messages=messages)
    assert provider.requests[0]["messages"][1]["content"][1]["image_url"]["url"] == f"data:image/jpeg;base64,{BASE64}"


def test_openai_responses(gateway, provider, arguments) -> None:
    call = {"type": "function_call", "call_id": "a", "name": TOOL, "arguments": json.dumps(arguments)}
    items = answer(gateway, "openai-responses", call)
    check(list[responses.response_input_item_param.FunctionCallOutput], items)
    provider.reply = {}
    openai.OpenAI(base_url=provider.url, api_key="unused").responses.create(model="m", input=items)
    assert provider.requests[0]["input"][0]["output"][1]["image_url"] == f"data:image/jpeg;base64,{BASE64}"


def test_anthropic(gateway, provider, arguments) -> None:
    messages = answer(gateway, "anthropic", {"type": "tool_use", "id": "a", "name": TOOL, "input": arguments})
    check(list[anthropic.types.MessageParam], messages)
    provider.reply = {}
    client = anthropic.Anthropic(base_url=provider.url, api_key="unused")
    client.messages.create(model="m", max_tokens=9, messages=messages)
    assert provider.requests[0]["messages"][0]["content"][0]["content"][1]["source"]["data"] == BASE64


@pytest.mark.parametrize("model", ["gemini-2.5-flash", "gemini-3-flash"])
def test_gemini(gateway, provider, arguments, model: str) -> None:
    content = {"role": "model", "parts": [{"functionCall": {"name": TOOL, "args": arguments}}]}
    provider.reply = {"candidates": [{"content": content, "finishReason": "STOP"}], "modelVersion": model}
    client = genai.Client(vertexai=False, api_key="unused", http_options={"base_url": provider.url})
    response = client.models.generate_content(model=model, contents="Hi")

    messages = answer(gateway, "gemini", response.to_json_dict())

    client.models.generate_content(model=model, contents=[content, *messages])
    for last in [messages[-1], provider.requests[-1]["contents"][-1]]:
        parts = gemini.Content.model_validate_json(json.dumps(last)).parts
        image = parts[1] if model == "gemini-2.5-flash" else parts[0].function_response.parts[0]
        assert (image.inline_data.mime_type, image.inline_data.data) == ("image/jpeg", PHOTO)


@pytest.mark.parametrize("model", ["gemini-2.5-flash", "gemini-3-flash"])
def test_gemini_interactions(gateway, provider, arguments, model: str) -> None:
    call = {"type": "function_call", "id": "a", "name": TOOL, "arguments": arguments}
    provider.reply = {"id": "i", "model": model, "status": "requires_action", "steps": [call]}
    client = genai.Client(vertexai=False, api_key="unused", http_options={"base_url": provider.url})
    interaction = client.interactions.create(model=model, input="Hi")

    steps = answer(gateway, "gemini-interactions", interaction.model_dump(mode="json"))

    client.interactions.create(model=model, previous_interaction_id=interaction.id, input=steps)
    assert provider.requests[-1]["input"] == steps
    blocks = steps[1]["content"] if model == "gemini-2.5-flash" else steps[0]["result"]
    assert blocks[1] == {"type": "image", "mime_type": "image/jpeg", "data": BASE64}


def decode_images(blocks: list[Any]) -> None:
    """The function that `docs/reference/agents/providers.md` gives to callers of boto3."""
    for block in blocks:
        if "image" in block:
            block["image"]["source"]["bytes"] = base64.b64decode(block["image"]["source"]["bytes"])
        elif "toolResult" in block:
            decode_images(block["toolResult"]["content"])


def test_bedrock(gateway, provider, arguments) -> None:
    [message] = answer(gateway, "bedrock", {"toolUse": {"toolUseId": "a", "name": TOOL, "input": arguments}})
    as_the_gateway_wrote_it = json.dumps(message)
    provider.reply = {}
    client = botocore.session.Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=provider.url, aws_access_key_id="x", aws_secret_access_key="x"
    )
    decode_images(message["content"])
    client.converse(modelId="m", messages=[message])
    assert provider.requests[0]["messages"] == [json.loads(as_the_gateway_wrote_it)]
    assert BASE64 in as_the_gateway_wrote_it


def test_the_image_of_a_failed_call_follows_its_result(gateway) -> None:
    [message] = answer(gateway, "anthropic", {"type": "tool_use", "id": "a", "name": "screenshot", "input": {}})
    check(anthropic.types.MessageParam, message)
    assert [block["type"] for block in message["content"]] == ["tool_result", "text", "image"]

    [message] = answer(gateway, "bedrock", {"toolUse": {"toolUseId": "a", "name": "screenshot", "input": {}}})
    decode_images(message["content"])
    validate_parameters(message, botocore.session.Session().get_service_model("bedrock-runtime").shape_for("Message"))
    assert [key for block in message["content"] for key in block] == ["toolResult", "text", "image"]

    check(list[gemini.Content], answer(gateway, "gemini&images=false", {"functionCall": {"name": "screenshot"}}))


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_mcp(gateway, mode: str) -> None:
    largest = PHOTO.ljust(3_750_000, b"\0")
    arguments, url = upload(gateway, largest), os.environ["SKILLGATE_URL"] + "/mcp"
    async with Client(url, mode=mode) as client:
        result = await client.call_tool(TOOL, arguments)
    assert [block.type for block in result.content] == ["text", "image"]
    assert (result.content[1].mime_type, base64.b64decode(result.content[1].data)) == ("image/jpeg", largest)
    assert result.structured_content["id"] == arguments["id"]
    async with Client(url + "?images=false", mode=mode) as client:
        assert [block.type for block in (await client.call_tool(TOOL, arguments)).content] == ["text", "text"]
