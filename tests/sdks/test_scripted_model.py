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


def test_an_illegal_tool_name_is_refused(scripted_model_url):
    tools = [*TOOLS["messages"], {"name": "a:b", "input_schema": SCHEMA}]
    reply = httpx2.post(f"{scripted_model_url}/v1/messages", json={"tools": tools, "messages": []})
    assert reply.status_code == 400
    assert "illegal tool name" in reply.text
