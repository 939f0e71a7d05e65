"""A chat on Pydantic AI, with Skillgate's skills as its tools. Each line of input is a message.

Usage: python pydantic_ai_chat.py USER CONVERSATION_ID
"""

import asyncio
import os
import sys

from pydantic_ai import Agent, ModelMessage, RunContext
from pydantic_ai.mcp import MCPToolset

URL = os.environ.get("SKILLGATE_URL", "http://127.0.0.1:8080") + "/mcp"
KEY = os.environ.get("SKILLGATE_KEY")
MODEL = os.environ.get("MODEL", "gpt-6.2-sol")
TOOL_TIMEOUT = float(os.environ.get("TOOL_TIMEOUT", "120"))
INSTRUCTIONS = "If a tool call fails and you cannot tell whether it ran, repeat it unchanged to learn its outcome."


def headers(run: RunContext[str]) -> dict[str, str]:
    return {"X-On-Behalf-Of": run.deps, "X-Conversation-Id": run.conversation_id or ""}


skillgate = MCPToolset(
    URL,
    auth=KEY,
    headers=headers,
    init_timeout=TOOL_TIMEOUT,
    read_timeout=TOOL_TIMEOUT,
    # By default a tool's error asks the model to try again, and a second error in a row ends the run.
    tool_error_behavior="failed",
)
agent = Agent(f"openai:{MODEL}", instructions=INSTRUCTIONS, deps_type=str, toolsets=[skillgate])
histories: dict[str, list[ModelMessage]] = {}


async def reply(user: str, conversation_id: str, message: str) -> str:
    history = histories.get(conversation_id)
    result = await agent.run(message, deps=user, conversation_id=conversation_id, message_history=history)
    histories[conversation_id] = result.all_messages()
    return result.output


async def main(user: str, conversation_id: str) -> None:
    for line in sys.stdin:
        print(await reply(user, conversation_id, line.strip()), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
