"""An agent on Anthropic's Messages API, with Skillgate's skills as its tools.

Usage: python anthropic_messages.py "QUESTION"
"""

import os
import sys
import uuid
from typing import Any

import httpx2
from anthropic import Anthropic, omit
from anthropic.types import MessageParam

MODEL = os.environ.get("MODEL", "claude-sonnet-5-6")
OUTPUT_CONFIG: Any = {"effort": os.environ["EFFORT"]} if os.environ.get("EFFORT") else omit
# Thinking counts against this limit.
MAX_TOKENS = 16000
MAX_TURNS = 10

key = os.environ.get("SKILLGATE_KEY")
gateway = httpx2.Client(
    base_url=os.environ.get("SKILLGATE_URL", "http://127.0.0.1:8080"),
    headers={"X-Conversation-Id": str(uuid.uuid4())} | ({"Authorization": f"Bearer {key}"} if key else {}),
    params={"provider": "anthropic"},
    timeout=120,
)


def answer(question: str) -> str:
    model = Anthropic()
    messages: list[MessageParam] = [{"role": "user", "content": question}]

    # 1. Fetch the tools.
    tools = gateway.get("/tools").raise_for_status().json()["tools"]

    for _ in range(MAX_TURNS):
        reply = model.messages.create(
            model=MODEL, max_tokens=MAX_TOKENS, messages=messages, tools=tools, output_config=OUTPUT_CONFIG
        )
        if reply.stop_reason != "tool_use":
            return "".join(block.text for block in reply.content if block.type == "text")

        # 2. Post the whole response, whose stop reason says whether its calls may run.
        #    Sent again under the same key, a turn repeats no write.
        turn = gateway.post("/invoke", json=reply.to_dict(mode="json"), headers={"Idempotency-Key": str(uuid.uuid4())})

        # 3. Append the results, after all of the content: the API wants its thinking blocks back.
        messages += [{"role": "assistant", "content": reply.content}, *turn.raise_for_status().json()["messages"]]
    raise SystemExit(f"The model gave no answer in {MAX_TURNS} turns.")


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "What weekday is 2024-02-29, and how long until Christmas?"))
