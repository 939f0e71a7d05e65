"""One request to a real agent framework, with its retries on, whose write takes longer than the framework waits.

    python retrying_agents.py openai-agents|langchain GATEWAY_URL

`repeats::sdks::` runs it. The model is scripted: it asks for one refund, and then repeats what the tool said.
"""

import asyncio
import json
import sys
from http.server import BaseHTTPRequestHandler

from conftest import serve

PATIENCE_SECONDS = 4
RETRIES = 5


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        if last["role"] == "tool":
            message, reason = {"content": json.dumps(last["content"])}, "stop"
        else:
            function = {"name": "refund", "arguments": '{"order": 81}'}
            message, reason = {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}, "tool_calls"
        choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": None, **message}}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted", "choices": [choice]}
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


async def with_openai_agents(mcp_url, model_url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from agents.mcp import MCPServerStreamableHttp
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=model_url, api_key="none"))
    async with MCPServerStreamableHttp(
        {"url": mcp_url},
        client_session_timeout_seconds=PATIENCE_SECONDS,
        max_retry_attempts=RETRIES,
        retry_backoff_seconds_base=0.01,
    ) as server:
        result = await Runner.run(Agent(name="support", model=model, mcp_servers=[server]), "Refund order 81")
    return result.final_output


async def with_langchain(mcp_url, model_url):
    from fastmcp import Client
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolRetryMiddleware
    from langchain.mcp import MCPAdapter
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="scripted", base_url=model_url, api_key="none", use_responses_api=False)
    async with MCPAdapter(Client(mcp_url, timeout=PATIENCE_SECONDS)) as adapter:
        tools = await adapter.list_tools()
        for tool in tools:
            # The retry middleware acts on exceptions, and the adapter would turn a timeout into a message.
            tool.handle_tool_error = False
        agent = create_agent(model, tools, middleware=[ToolRetryMiddleware(max_retries=RETRIES, initial_delay=0.01)])
        state = await agent.ainvoke({"messages": [{"role": "user", "content": "Refund order 81"}]})
    return state["messages"][-1].content


if __name__ == "__main__":
    run = {"openai-agents": with_openai_agents, "langchain": with_langchain}[sys.argv[1]]
    with serve(Model) as url:
        print(asyncio.run(run(sys.argv[2] + "/mcp", url + "/v1")))
