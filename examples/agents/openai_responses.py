"""An agent on OpenAI's Responses API, with Skillgate's skills as its tools.

Usage: python openai_responses.py "QUESTION"
"""

import os
import sys
import uuid
from typing import Any

import httpx2
from openai import OpenAI, omit

MODEL = os.environ.get("MODEL", "gpt-6.2-sol")
REASONING: Any = {"effort": os.environ["EFFORT"]} if os.environ.get("EFFORT") else omit
MAX_TURNS = 10

key = os.environ.get("SKILLGATE_KEY")
gateway = httpx2.Client(
    base_url=os.environ.get("SKILLGATE_URL", "http://127.0.0.1:8080"),
    headers={"X-Conversation-Id": str(uuid.uuid4())} | ({"Authorization": f"Bearer {key}"} if key else {}),
    params={"provider": "openai-responses"},
    timeout=120,
)


def answer(question: str) -> str:
    model = OpenAI()
    items: list[Any] = [{"role": "user", "content": question}]

    # 1. Fetch the tools.
    tools = gateway.get("/tools").raise_for_status().json()["tools"]

    for _ in range(MAX_TURNS):
        response = model.responses.create(model=MODEL, input=items, tools=tools, reasoning=REASONING, store=False)
        if not any(item.type == "function_call" for item in response.output):
            return response.output_text

        # 2. Post the whole response, whose stop reason says whether its calls may run.
        #    Sent again under the same key, a turn repeats no write.
        whole: dict[str, Any] = response.to_dict(mode="json")
        turn = gateway.post("/invoke", json=whole, headers={"Idempotency-Key": str(uuid.uuid4())})

        # 3. Append the results, after all of the output: the API wants its reasoning items back.
        items += [*whole["output"], *turn.raise_for_status().json()["messages"]]
    raise SystemExit(f"The model gave no answer in {MAX_TURNS} turns.")


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "What weekday is 2024-02-29, and how long until Christmas?"))
