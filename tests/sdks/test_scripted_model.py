"""The examples' stand-in model refuses a broken history, so an example that passes has built a sound one."""

import httpx2
import pytest

SCHEMA = {"type": "object", "properties": {}}
TOOLS = {
    "chat/completions": [{"type": "function", "function": {"name": "date_utils", "parameters": SCHEMA}}],
    "responses": [{"type": "function", "name": "date_utils", "parameters": SCHEMA}],
    "messages": [{"name": "date_utils", "input_schema": SCHEMA}],
}
CHAT_CALLS = {"role": "assistant", "tool_calls": [{"id": "a"}, {"id": "b"}]}
CHAT_A = {"role": "tool", "tool_call_id": "a", "content": "1"}
USES = {"role": "assistant", "content": [{"type": "tool_use", "id": "a"}, {"type": "tool_use", "id": "b"}]}
RESULT_A, RESULT_B = ({"type": "tool_result", "tool_use_id": call_id, "content": "1"} for call_id in "ab")
CALL = {"type": "function_call", "call_id": "a"}


def user(*content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("route", "history", "complaint"),
    [
        ("chat/completions", [CHAT_CALLS, CHAT_A], "without a result"),
        ("chat/completions", [CHAT_CALLS, CHAT_A, CHAT_A], "no open call"),
        ("chat/completions", [CHAT_A], "no open call"),
        ("responses", [{"type": "reasoning"}, CALL], "without a result"),
        ("responses", [CALL], "reasoning item"),
        ("messages", [USES, user(RESULT_A), user(RESULT_B)], "without a result"),
        ("messages", [USES, user({"type": "text", "text": "Here:"}, RESULT_A, RESULT_B)], "without a result"),
    ],
)
def test_a_broken_history_is_refused(scripted_model_url, route, history, complaint):
    request = {"tools": TOOLS[route], "input" if route == "responses" else "messages": history}
    reply = httpx2.post(f"{scripted_model_url}/v1/{route}", json=request)
    assert reply.status_code == 400
    assert complaint in reply.text


DROPPED_SEAL = [{"type": "reasoning", "id": "rs_0", "summary": []}]
FOREIGN_THINKING = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "other"}]}


@pytest.mark.parametrize(
    ("route", "fields", "complaint"),
    [
        ("chat/completions", {"model": "gpt-6.2-sol"}, "/v1/responses"),
        ("chat/completions", {"model": "gpt-5.6-sol", "reasoning_effort": "none", "max_tokens": 9}, "max_tokens"),
        ("chat/completions", {"model": "gpt-4.1", "reasoning_effort": "low"}, "reasoning_effort"),
        ("chat/completions", {"model": "deepseek-reasoner", "messages": [CHAT_CALLS]}, "reasoning_content"),
        ("responses", {"model": "gpt-6.2-sol", "temperature": 0}, "temperature"),
        ("responses", {"model": "gpt-6.2-sol", "store": False, "input": DROPPED_SEAL}, "cannot be read"),
        ("responses", {"model": "gpt-4.1", "include": ["reasoning.encrypted_content"]}, "include"),
        ("messages", {"model": "claude-sonnet-5-6", "messages": [USES]}, "without their thinking block"),
        ("messages", {"model": "claude-sonnet-5-6", "messages": [FOREIGN_THINKING]}, "another conversation"),
        ("messages", {"model": "claude-sonnet-5-6", "output_config": {"effort": "none"}}, "unknown effort"),
    ],
)
def test_what_a_reasoning_model_refuses_is_refused(scripted_model_url, route, fields, complaint):
    request = {"tools": TOOLS[route], "input" if route == "responses" else "messages": [], **fields}
    reply = httpx2.post(f"{scripted_model_url}/v1/{route}", json=request)
    assert reply.status_code == 400
    assert complaint in reply.text


def test_a_call_without_its_thought_is_refused_as_gemini_does(scripted_model_url):
    request = {"tools": TOOLS["responses"], "input": [{"type": "thought"}, {"type": "function_call", "id": "a"}]}
    reply = httpx2.post(f"{scripted_model_url}/v1/interactions", json=request)
    assert reply.status_code == 400
    assert "signature" in reply.text


@pytest.mark.parametrize(("rule", "complaint"), [({"pattern": "^(?!a)"}, "compile"), ({"maximum": 2**63}, "too large")])
def test_a_rule_that_an_engine_refuses_is_refused(scripted_model_url, rule, complaint):
    tools = [{"name": "date_utils", "input_schema": {"type": "object", "properties": {"a": rule}}}]
    reply = httpx2.post(f"{scripted_model_url}/v1/messages", json={"tools": tools, "messages": []})
    assert reply.status_code == 400
    assert complaint in reply.text


def test_an_illegal_tool_name_is_refused(scripted_model_url):
    tools = [*TOOLS["messages"], {"name": "a:b", "input_schema": SCHEMA}]
    reply = httpx2.post(f"{scripted_model_url}/v1/messages", json={"tools": tools, "messages": []})
    assert reply.status_code == 400
    assert "illegal tool name" in reply.text
