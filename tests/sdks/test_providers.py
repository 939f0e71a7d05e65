"""Tool lists and results fit each official SDK's own types, and whatever the SDK dumps is accepted as a turn."""

import json
import uuid
from collections.abc import Iterator
from typing import get_args

import anthropic
import botocore.session
import openai
import pytest
from botocore.validate import validate_parameters
from google import genai
from google.genai import interactions
from google.genai import types as gemini
from openai.types import chat, responses
from pydantic import TypeAdapter, ValidationError

OPTIONS = [{}, {"strict": "true"}, {"mode": "lazy"}, {"mode": "lazy", "strict": "true"}]

# A success, a write, a result that is no object, a large result, bad arguments and an unknown tool.
CALLS = [
    ("inventory__query__stock", {"skus": ["A-1"], "near": {"city": "上海", "radius_km": 2.5}}),
    ("refund", {"order": 81}),
    ("primes", {}),
    ("numbers", {}),
    ("refund", {"order": "soon"}),
    ("refunds", {}),
]
CODES = [None, None, None, None, "invalid_arguments", "unknown_skill"]
IDS = [f"call_{position}" for position in range(len(CALLS))]
NUMBERED = [(call_id, name, arguments) for call_id, (name, arguments) in zip(IDS, CALLS, strict=True)]


def check(sdk_type, value):
    """Validates without coercion or unknown keys. Pydantic checks an `Iterable` field only as it is read."""

    def read(node):
        if isinstance(node, dict):
            node = list(node.values())
        if isinstance(node, list | Iterator):
            for child in node:
                read(child)

    adapter = TypeAdapter(sdk_type)
    read(adapter.validate_python(value, strict=True, extra="forbid"))


def fetch_tools(gateway, provider, options=None):
    tools = gateway.get("/tools", params={"provider": provider, **(options or {})}).raise_for_status().json()["tools"]
    assert ("skillgate_search" if "mode" in (options or {}) else "inventory__query__stock") in json.dumps(tools)
    return tools


def post_each(gateway, provider, dumps):
    """Posts every form of one output under one key, so that they must all mean the same calls."""
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    for dump in dumps:
        reply = gateway.post("/invoke", params={"provider": provider}, json=dump, headers=headers)
        assert reply.status_code == 200, reply.text
        turn = reply.json()
        assert [result["error"] and result["error"]["code"] for result in turn["results"]] == CODES
        assert turn["results"][0]["data"]["near"] == CALLS[0][1]["near"]
    assert turn["results"][1]["meta"]["replayed"]
    assert "上海" in json.dumps(turn["messages"], ensure_ascii=False)
    assert len(json.dumps(turn["messages"])) < 5000, "the large result must be a digest"
    return turn["messages"]


def pydantic_dumps(*outputs):
    """Each model, or list of models, as each of the usual ways to dump it gives it."""
    for output in outputs:
        for options in [{}, {"exclude_none": True}, {"exclude_unset": True, "by_alias": True}]:
            if isinstance(output, list):
                yield [item.model_dump(mode="json", **options) for item in output]
            else:
                yield output.model_dump(mode="json", **options)


@pytest.mark.parametrize(
    "block",
    [{"type": "tool_result"}, {"type": "tool_result", "tool_use_id": "a", "error": True}],
    ids=["missing key", "unknown key"],
)
def test_the_type_check_reaches_nested_blocks(block):
    with pytest.raises(ValidationError):
        check(anthropic.types.MessageParam, {"role": "user", "content": [block]})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("name", "sdk_type"),
    [
        ("openai", chat.ChatCompletionFunctionToolParam),
        ("openai-responses", responses.FunctionToolParam),
        ("anthropic", anthropic.types.ToolParam),
        ("gemini", gemini.Tool),
        ("gemini-interactions", interactions.FunctionParam),
    ],
)
def test_tool_lists_fit_the_sdks_types(gateway, name, sdk_type, options):
    check(list[sdk_type], fetch_tools(gateway, name, options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_tool_lists_fit_bedrocks_service_model(gateway, options):
    shape = botocore.session.Session().get_service_model("bedrock-runtime").shape_for("ToolConfiguration")
    validate_parameters({"tools": fetch_tools(gateway, "bedrock", options)}, shape)


def test_every_schema_obeys_the_rules_that_the_sdks_types_leave_out(capsys):
    from check_every_tool import main

    main()
    assert int(capsys.readouterr().out) > 0


def test_openai_chat_round_trip(gateway, provider):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, name, arguments in NUMBERED
    ]
    choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": calls}}
    provider.reply = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
    client = openai.OpenAI(base_url=provider.url, api_key="unused")
    completion = client.chat.completions.create(model="m", messages=[], tools=fetch_tools(gateway, "openai"))
    message = completion.choices[0].message

    messages = post_each(gateway, "openai", pydantic_dumps(completion, message, message.tool_calls))

    check(list[chat.ChatCompletionToolMessageParam], messages)
    assert [message["tool_call_id"] for message in messages] == IDS


def test_openai_responses_round_trip(gateway, provider):
    output = [{"type": "reasoning", "id": "rs", "summary": []}] + [
        {"type": "function_call", "id": "fc", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        for call_id, name, arguments in NUMBERED
    ]
    provider.reply = {"id": "r", "object": "response", "created_at": 0, "model": "m", "output": output}
    client = openai.OpenAI(base_url=provider.url, api_key="unused")
    response = client.responses.create(model="m", input="Hi", tools=fetch_tools(gateway, "openai-responses"))

    items = post_each(gateway, "openai-responses", pydantic_dumps(response, response.output))

    check(list[responses.response_input_item_param.FunctionCallOutput], items)
    assert [item["call_id"] for item in items] == IDS


def test_anthropic_round_trip(gateway, provider):
    content = [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}] + [
        {"type": "tool_use", "id": call_id, "name": name, "input": arguments} for call_id, name, arguments in NUMBERED
    ]
    usage = {"input_tokens": 1, "output_tokens": 1}
    provider.reply = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    provider.reply |= {"content": content, "stop_reason": "tool_use"}
    client = anthropic.Anthropic(base_url=provider.url, api_key="unused")
    reply = client.messages.create(model="m", max_tokens=9, messages=[], tools=fetch_tools(gateway, "anthropic"))

    [message] = post_each(gateway, "anthropic", pydantic_dumps(reply, reply.content))

    check(anthropic.types.MessageParam, message)
    assert [block["tool_use_id"] for block in message["content"]] == IDS
    assert [block.get("is_error", False) for block in message["content"]] == [code is not None for code in CODES]


def test_gemini_round_trip(gateway, provider):
    parts = [{"functionCall": {"id": call_id, "name": name, "args": args}} for call_id, name, args in NUMBERED]
    parts[0]["thoughtSignature"] = "c2ln"
    provider.reply = {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]}
    client = genai.Client(vertexai=False, api_key="unused", http_options={"base_url": provider.url})
    config = gemini.GenerateContentConfig(tools=fetch_tools(gateway, "gemini"))
    response = client.models.generate_content(model="m", contents="Hi", config=config)
    content = response.candidates[0].content

    dumps = [response.to_json_dict(), *pydantic_dumps(response, content, content.parts, response.function_calls)]
    [message] = post_each(gateway, "gemini", dumps)

    check(gemini.Content, message)
    client.models.generate_content(model="m", contents=[content, message], config=config)
    sent = [part["functionResponse"] for part in provider.requests[-1]["contents"][-1]["parts"]]
    assert [(result["id"], result["name"]) for result in sent] == [call[:2] for call in NUMBERED]
    assert ["error" in result["response"] for result in sent] == [code is not None for code in CODES]


def test_gemini_interactions_round_trip(gateway, provider):
    steps = [{"type": "thought", "signature": "c2ln"}] + [
        {"type": "function_call", "id": call_id, "name": name, "arguments": args} for call_id, name, args in NUMBERED
    ]
    provider.reply = {"id": "i", "model": "m", "status": "requires_action", "steps": steps}
    client = genai.Client(vertexai=False, api_key="unused", http_options={"base_url": provider.url})
    tools = fetch_tools(gateway, "gemini-interactions")
    interaction = client.interactions.create(model="m", input="Hi", tools=tools)

    results = post_each(gateway, "gemini-interactions", pydantic_dumps(interaction, interaction.steps))

    check(list[interactions.FunctionResultStep], results)
    client.interactions.create(model="m", previous_interaction_id=interaction.id, input=results, tools=tools)
    assert (provider.requests[-1]["input"], provider.requests[-1]["tools"]) == (results, tools)
    assert [(result["call_id"], result["name"]) for result in results] == [call[:2] for call in NUMBERED]
    assert [result.get("is_error", False) for result in results] == [code is not None for code in CODES]


def test_geminis_sdk_finishes_a_loop_that_keeps_its_own_history(gateway, scripted_model_url):
    client = genai.Client(vertexai=False, api_key="unused", http_options={"base_url": scripted_model_url})
    scripts_tool = {"type": "function", "name": "date_utils", "parameters": {"type": "object", "properties": {}}}
    tools = [*fetch_tools(gateway, "gemini-interactions"), scripts_tool]
    steps = [{"type": "user_input", "content": [{"type": "text", "text": "Hi"}]}]
    for _ in range(3):
        interaction = client.interactions.create(model="m", input=steps, tools=tools, store=False)
        dump = interaction.model_dump(mode="json")
        steps += dump["steps"] + gateway.post("/invoke?provider=gemini-interactions", json=dump).json()["messages"]
    assert interaction.output_text.count("unknown_skill") == 3


def test_a_namespace_and_a_caller_go_back_to_openai(gateway):
    caller = {"type": "program", "caller_id": "p"}
    call = responses.ResponseFunctionToolCall(
        type="function_call",
        call_id="a",
        namespace="inventory",
        name="query__stock",
        arguments='{"skus": ["A-1"]}',
        caller=caller,
    )
    for dump in pydantic_dumps(call):
        [item] = gateway.post("/invoke?provider=openai-responses", json=dump).json()["messages"]
        check(responses.response_input_item_param.FunctionCallOutput, item)
        assert (item["namespace"], item["caller"], json.loads(item["output"])["skus"]) == ("inventory", caller, ["A-1"])


def test_a_toolset_goes_back_to_anthropic_and_a_program_gets_all_the_data(gateway):
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}
    calls = [
        anthropic.types.ToolUseBlock(type="tool_use", id="a", name="primes", input={}, toolset_name="browser"),
        anthropic.types.ToolUseBlock(type="tool_use", id="b", name="numbers", input={}, caller=caller),
    ]
    for dump in pydantic_dumps(calls):
        turn = gateway.post("/invoke?provider=anthropic", json=dump).json()
        check(list[anthropic.types.MessageParam], turn["messages"])
        member, for_program = turn["messages"][0]["content"]
        assert (member["toolset_name"], member["is_error"]) == ("browser", True)
        assert json.loads(for_program["content"]) == turn["results"][1]["data"]


def test_bedrock_round_trip(gateway, provider):
    content = [{"text": "One moment."}] + [
        {"toolUse": {"toolUseId": call_id, "name": name, "input": arguments}} for call_id, name, arguments in NUMBERED
    ]
    provider.reply = {"output": {"message": {"role": "assistant", "content": content}}, "stopReason": "tool_use"}
    client = botocore.session.Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=provider.url, aws_access_key_id="x", aws_secret_access_key="x"
    )
    config = {"tools": fetch_tools(gateway, "bedrock")}
    response = client.converse(modelId="m", messages=[], toolConfig=config)
    reply = response["output"]["message"]

    [message] = post_each(gateway, "bedrock", [response, response["output"], reply, reply["content"]])

    # botocore checks a request against the service's model before it sends it.
    client.converse(modelId="m", messages=[reply, message], toolConfig=config)
    assert [block["toolResult"]["toolUseId"] for block in provider.requests[-1]["messages"][-1]["content"]] == IDS


def test_every_stop_reason_of_the_sdks_has_its_documented_effect(gateway) -> None:
    def check_reasons(provider: str, reasons, output, finished: str, cut_off: str) -> None:
        expected = dict.fromkeys(finished.split()) | dict.fromkeys(cut_off.split(), "invalid_arguments")
        assert expected.keys() < set(reasons)
        for reason in reasons:
            [result] = gateway.post("/invoke", params={"provider": provider}, json=output(reason)).json()["results"]
            assert (result["error"] and result["error"]["code"]) == expected.get(reason, "skipped"), (provider, reason)

    call = {"name": "primes", "arguments": "{}"}
    check_reasons(
        "openai",
        get_args(chat.chat_completion.Choice.model_fields["finish_reason"].annotation),
        lambda reason: {"choices": [{"finish_reason": reason, "message": {"tool_calls": [{"function": call}]}}]},
        "stop tool_calls function_call",
        "length",
    )
    check_reasons(
        "openai-responses",
        get_args(responses.ResponseStatus),
        lambda status: {"status": status, "output": [{"type": "function_call", **call}]},
        "completed",
        "incomplete",
    )
    check_reasons(
        "anthropic",
        get_args(anthropic.types.beta.BetaStopReason),
        lambda reason: {"stop_reason": reason, "content": [{"type": "tool_use", "name": "primes", "input": {}}]},
        "tool_use end_turn stop_sequence pause_turn compaction",
        "max_tokens model_context_window_exceeded",
    )
    parts = [{"function_call": {"name": "primes"}}]
    check_reasons(
        "gemini",
        [reason.value for reason in gemini.FinishReason],
        lambda reason: {"candidates": [{"finish_reason": reason, "content": {"parts": parts}}]},
        "STOP FINISH_REASON_UNSPECIFIED",
        "MAX_TOKENS CONTINUATION",
    )
    check_reasons(
        "gemini-interactions",
        get_args(get_args(interactions.InteractionStatus)[0]),
        lambda status: {"status": status, "steps": [{"type": "function_call", "id": "a", "name": "primes"}]},
        "requires_action completed",
        "incomplete requires_continuation",
    )
    content = [{"toolUse": {"toolUseId": "a", "name": "primes", "input": {}}}]
    check_reasons(
        "bedrock",
        botocore.session.Session().get_service_model("bedrock-runtime").shape_for("StopReason").enum,
        lambda reason: {"stopReason": reason, "output": {"message": {"content": content}}},
        "tool_use end_turn stop_sequence",
        "max_tokens model_context_window_exceeded",
    )
