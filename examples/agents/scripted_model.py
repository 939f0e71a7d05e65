"""A stand-in for OpenAI, Anthropic and Gemini on loopback, so that the examples run without an account.

It ignores the question and follows a script: two calls of `date_utils`, one of them wrong; then the corrected call;
then an answer that quotes the results. Like the real APIs, it answers 400 to a malformed tool list, to a history in
which calls and results do not pair up, and to one whose reasoning was dropped or changed. The model's name decides
whether it reasons and which parameters it refuses.

Usage: python scripted_model.py [PORT]
"""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

TOOL = "date_utils"
TURNS: list[list[Json]] = [
    [{"operation": "weekday", "date": "2024-02-29"}, {"operation": "countdown", "date": "2024-02-29"}],
    [{"operation": "difference", "date": "2024-02-29", "other_date": "2024-12-25"}],
]
THOUGHT = "I should use the tool."
OPENAI_EFFORTS = [None, "none", "minimal", "low", "medium", "high", "xhigh", "max"]
ANTHROPIC_EFFORTS = [None, "low", "medium", "high", "xhigh", "max"]
GEMINI_EFFORTS = [None, "minimal", "low", "medium", "high", "xhigh"]


class BadRequestError(Exception):
    """What the real API would answer with a 400."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadRequestError(message)


def is_model(request: Json, pattern: str) -> bool:
    return re.match(pattern, request.get("model", "")) is not None


def refuse_parameters(request: Json, *names: str) -> None:
    for name in names:
        require(name not in request, f"this model does not take `{name}`")


def check_schema(node: object) -> None:
    """Refuses a look-around, a Unicode class or a number of 64 bits anywhere in a schema."""
    if isinstance(node, dict):
        pattern = node.get("pattern")
        require(not (isinstance(pattern, str) and re.search(r"\(\?<?[=!]|\\p", pattern)), f"cannot compile {pattern}")
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            check_schema(child)
    elif isinstance(node, (int, float)):
        require(abs(node) < 2**63 - 1, f"the number {node} is too large")


def check_tools(tools: list[Json], schema_key: str) -> None:
    names = [tool["name"] for tool in tools]
    require(len(set(names)) == len(names), "tool names must be unique")
    for tool in tools:
        name, schema = tool["name"], tool[schema_key]
        check_schema(schema)
        require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"illegal tool name {name!r}")
        require(schema.get("type") == "object" and "properties" in schema, f"{name}: the schema must be an object's")
        require(not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}, f"{name}: a union at the schema's root")
    require(TOOL in names, f"this script needs the `{TOOL}` skill")


class History:
    """Pairs each call in a conversation with exactly one result."""

    def __init__(self) -> None:
        self.unanswered: list[str] = []
        self.results: list[str] = []

    def answer(self, call_id: str, content: str | list[Json]) -> None:
        require(call_id in self.unanswered, f"the result for {call_id!r} answers no open call")
        self.unanswered.remove(call_id)
        parts = [{"text": content}] if isinstance(content, str) else content
        self.results.append("".join(part.get("text", "") for part in parts))

    def require_answers(self) -> None:
        require(not self.unanswered, f"calls without a result right after them: {self.unanswered}")

    def next_turn(self) -> tuple[list[tuple[int, Json]], str]:
        """The calls to make, each with a number for its id, or else the final answer."""
        self.require_answers()
        made = 0
        for calls in TURNS:
            if made == len(self.results):
                return list(enumerate(calls, made)), ""
            made += len(calls)
        return [], "\n".join(["The tools said:", *self.results])


def chat_completion(request: Json) -> Json:
    require(len(request["tools"]) <= 128, "at most 128 tools")
    check_tools([tool["function"] for tool in request["tools"]], "parameters")
    effort, shows_reasoning = request.get("reasoning_effort"), is_model(request, "deepseek")
    require(effort in OPENAI_EFFORTS, f"unknown effort {effort!r}")
    if is_model(request, r"gpt-(5\.6|6)"):
        refuse_parameters(request, "max_tokens")
        require(effort == "none", "this model takes tools here only with the effort 'none'; use /v1/responses")
    elif is_model(request, "gpt-4"):
        refuse_parameters(request, "reasoning_effort")
    history = History()
    for message in request["messages"]:
        if shows_reasoning and message.get("tool_calls"):
            require(message.get("reasoning_content") == THOUGHT, "calls were sent back without their reasoning_content")
        if message["role"] == "tool":
            history.answer(message["tool_call_id"], message["content"])
        else:
            history.require_answers()
            history.unanswered = [call["id"] for call in message.get("tool_calls") or []]

    calls, text = history.next_turn()
    reply: Json = {"role": "assistant", "content": text or None}
    if shows_reasoning:
        reply["reasoning_content"] = THOUGHT
    if calls:
        reply["tool_calls"] = [
            {"id": f"call_{number}", "type": "function", "function": {"name": TOOL, "arguments": json.dumps(arguments)}}
            for number, arguments in calls
        ]
    choice = {"index": 0, "message": reply, "finish_reason": "tool_calls" if calls else "stop"}
    return {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}


def reasoning_item(results: int) -> Json:
    """The item that the model writes after this many results."""
    summary = [{"type": "summary_text", "text": THOUGHT}]
    return {"type": "reasoning", "id": f"rs_{results}", "summary": summary, "encrypted_content": f"sealed-{results}"}


def response(request: Json) -> Json:
    check_tools(request["tools"], "parameters")
    refuse_parameters(request, "max_tokens", "reasoning_effort")
    require(request.get("reasoning", {}).get("effort") in OPENAI_EFFORTS, "unknown effort")
    reasons = not is_model(request, "gpt-4")
    if reasons:
        refuse_parameters(request, "temperature", "top_p")
    else:
        refuse_parameters(request, "reasoning", "include")
    history = History()
    reasoned = False
    for item in request["input"]:
        if item.get("type") == "function_call":
            require(reasoned or not reasons, "a function_call was sent back without its reasoning item")
            history.unanswered.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            history.answer(item["call_id"], item["output"])
        elif item.get("type") == "reasoning" and (request.get("store") is False or "encrypted_content" in item):
            written = reasoning_item(len(history.results))
            require(item.get("encrypted_content") == written["encrypted_content"], "a reasoning item cannot be read")
        reasoned = item.get("type") in ("reasoning", "function_call")

    calls, text = history.next_turn()
    output = [reasoning_item(len(history.results))] if reasons else []
    for number, arguments in calls:
        ids = {"id": f"fc_{number}", "call_id": f"call_{number}"}
        output.append({"type": "function_call", **ids, "name": TOOL, "arguments": json.dumps(arguments)})
    if text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output.append({"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": content})
    return {"id": "resp_0", "object": "response", "created_at": 0, "model": "scripted", "output": output}


def thinking_block(request: Json, position: int) -> Json:
    """The block that starts the message at this position. Its signature covers all that comes before it."""
    before = json.dumps([request.get("system"), request["tools"], request["messages"][:position]], sort_keys=True)
    return {"type": "thinking", "thinking": THOUGHT, "signature": hashlib.sha256(before.encode()).hexdigest()}


def anthropic_message(request: Json) -> Json:
    check_tools(request["tools"], "input_schema")
    require(request.get("output_config", {}).get("effort") in ANTHROPIC_EFFORTS, "unknown effort")
    thinks = is_model(request, r"claude-[a-z]+-5")
    if thinks:
        refuse_parameters(request, "temperature", "top_p")
    history = History()
    for position, message in enumerate(request["messages"]):
        blocks = [{"type": "text"}] if isinstance(message["content"], str) else message["content"]
        if thinks and message["role"] == "assistant":
            require(blocks[0]["type"] == "thinking", "calls were sent back without their thinking block")
            require(blocks[0] == thinking_block(request, position), "a thinking block is bound to another conversation")
        for block in blocks:
            if block["type"] == "tool_result":
                require(message["role"] == "user", "a tool_result belongs in a user message")
                require(block["content"] or not block.get("is_error"), "an error result must not be empty")
                history.answer(block["tool_use_id"], block["content"])
            else:
                history.require_answers()
        history.require_answers()
        history.unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]

    calls, text = history.next_turn()
    content = [thinking_block(request, len(request["messages"]))] if thinks else []
    content.append({"type": "text", "text": text or "Let me work that out."})
    content += [{"type": "tool_use", "id": f"toolu_{number}", "name": TOOL, "input": sent} for number, sent in calls]
    return {
        "id": "msg_0",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": content,
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def interaction(request: Json) -> Json:
    check_tools(request["tools"], "parameters")
    require(request.get("generation_config", {}).get("thinking_level") in GEMINI_EFFORTS, "unknown thinking level")
    thought = {"type": "thought", "signature": "c2lnbmVk", "summary": [{"type": "text", "text": THOUGHT}]}
    history = History()
    reasoned = False
    for step in request["input"]:
        if step["type"] == "function_call":
            require(reasoned, "a function_call was sent back without its thought's signature")
            history.unanswered.append(step["id"])
        elif step["type"] == "function_result":
            history.answer(step["call_id"], step["result"])
        reasoned = step["type"] == "function_call" or step.get("signature") == thought["signature"]

    calls, text = history.next_turn()
    steps: list[Json] = [thought]
    steps += [{"type": "function_call", "id": f"call_{n}", "name": TOOL, "arguments": sent} for n, sent in calls]
    if text:
        steps.append({"type": "model_output", "content": [{"type": "text", "text": text}]})
    return {"id": "int_0", "model": "scripted", "status": "requires_action" if calls else "completed", "steps": steps}


ROUTES: dict[str, Callable[[Json], Json]] = {
    "/v1/chat/completions": chat_completion,
    "/v1/responses": response,
    "/v1/messages": anthropic_message,
    "/v1/interactions": interaction,
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            require(self.path in ROUTES, f"the routes are {list(ROUTES)}")
            status, reply = 200, ROUTES[self.path](json.loads(request))
        except (BadRequestError, KeyError, TypeError, ValueError) as error:
            status, reply = 400, {"type": "error", "error": {"type": "invalid_request_error", "message": repr(error)}}
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 8081), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
