"""A chat on LangChain, with Skillgate's skills as its tools. Each line of input is a message.

Usage: python langchain_chat.py USER CONVERSATION_ID
"""

import asyncio
import os
import sys

from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

URL = os.environ.get("SKILLGATE_URL", "http://127.0.0.1:8080") + "/mcp"
KEY = os.environ.get("SKILLGATE_KEY")
MODEL = os.environ.get("MODEL", "gpt-6.2-sol")
TOOL_TIMEOUT = float(os.environ.get("TOOL_TIMEOUT", "120"))
INSTRUCTIONS = "If a tool call fails and you cannot tell whether it ran, repeat it unchanged to learn its outcome."

model = ChatOpenAI(model=MODEL, use_responses_api=True)
histories = InMemorySaver()


async def reply(user: str, conversation_id: str, message: str) -> str:
    headers = {"X-On-Behalf-Of": user, "X-Conversation-Id": conversation_id}
    client = Client(StreamableHttpTransport(URL, headers=headers, auth=KEY), timeout=TOOL_TIMEOUT)
    # The tools keep this client and its headers, so they must not be shared with another user's agent.
    async with MCPAdapter(client) as skillgate:
        agent = create_agent(model, await skillgate.list_tools(), system_prompt=INSTRUCTIONS, checkpointer=histories)
        state = await agent.ainvoke(
            {"messages": [{"role": "user", "content": message}]}, {"configurable": {"thread_id": conversation_id}}
        )
    return str(state["messages"][-1].text)


async def main(user: str, conversation_id: str) -> None:
    for line in sys.stdin:
        print(await reply(user, conversation_id, line.strip()), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
