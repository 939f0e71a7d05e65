"""An agent on OpenAI's Chat Completions API, with Skillgate's skills as its tools.

Usage: python openai_chat.py "QUESTION"
"""

import os
import sys
import uuid
from typing import Any

import httpx2
from openai import OpenAI, omit

# OpenAI's own reasoning models take tools in this API only with reasoning off, and some not even then. To let them
# reason, use openai_responses.py. Other servers' models can reason here.
MODEL = os.environ.get("MODEL", "gpt-5.6-sol")
EFFORT: Any = os.environ.get("EFFORT") or (omit if "MODEL" in os.environ else "none")
MAX_TURNS = 10

key = os.environ.get("SKILLGATE_KEY")
gateway = httpx2.Client(
    base_url=os.environ.get("SKILLGATE_URL", "http://127.0.0.1:8080"),
    headers={"X-Conversation-Id": str(uuid.uuid4())} | ({"Authorization": f"Bearer {key}"} if key else {}),
    params={"provider": "openai"},
    timeout=120,
)


def answer(question: str) -> str:
    model = OpenAI()
    messages: list[Any] = [{"role": "user", "content": question}]

    # 1. Fetch the tools.
    tools = gateway.get("/tools").raise_for_status().json()["tools"]

    for _ in range(MAX_TURNS):
        response = model.chat.completions.create(model=MODEL, messages=messages, tools=tools, reasoning_effort=EFFORT)
        reply = response.choices[0].message
        if not reply.tool_calls:
            return reply.content or ""

        # 2. Post the whole response, whose stop reason says whether its calls may run.
        #    Sent again under the same key, a turn repeats no write.
        output = response.to_dict(mode="json")
        turn = gateway.post("/invoke", json=output, headers={"Idempotency-Key": str(uuid.uuid4())})

        # 3. Append the results, after the whole message: some servers want its `reasoning_content` back.
        messages += [reply.to_dict(mode="json"), *turn.raise_for_status().json()["messages"]]
    raise SystemExit(f"The model gave no answer in {MAX_TURNS} turns.")


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "What weekday is 2024-02-29, and how long until Christmas?"))
