"""A chat on the OpenAI Agents SDK, with Skillgate's skills as its tools. Each line of input is a message.

Usage: python openai_agents_chat.py USER CONVERSATION_ID
"""

import asyncio
import functools
import os
import sys

from agents import Agent, RunConfig, Runner, SQLiteSession
from agents.mcp import MCPServerStreamableHttp

URL = os.environ.get("SKILLGATE_URL", "http://127.0.0.1:8080") + "/mcp"
KEY = os.environ.get("SKILLGATE_KEY")
MODEL = os.environ.get("MODEL", "gpt-6.2-sol")
TOOL_TIMEOUT = float(os.environ.get("TOOL_TIMEOUT", "120"))
INSTRUCTIONS = "If a tool call fails and you cannot tell whether it ran, repeat it unchanged to learn its outcome."

# Each conversation has one session, which keeps its history in memory.
session_of = functools.cache(SQLiteSession)


async def reply(user: str, conversation_id: str, message: str) -> str:
    headers = {"X-On-Behalf-Of": user, "X-Conversation-Id": conversation_id}
    if KEY:
        headers["Authorization"] = f"Bearer {KEY}"
    # By default the SDK gives up on a call after five seconds, which is too soon for a slow write.
    skillgate = MCPServerStreamableHttp({"url": URL, "headers": headers}, client_session_timeout_seconds=TOOL_TIMEOUT)
    async with skillgate:
        agent = Agent(name="assistant", model=MODEL, instructions=INSTRUCTIONS, mcp_servers=[skillgate])
        # By default a call of a tool that does not exist ends the run.
        config = RunConfig(tool_not_found_behavior="return_error_to_model")
        result = await Runner.run(agent, message, session=session_of(conversation_id), run_config=config)
    return result.final_output_as(str)


async def main(user: str, conversation_id: str) -> None:
    for line in sys.stdin:
        print(await reply(user, conversation_id, line.strip()), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
