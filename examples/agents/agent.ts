// An agent on Anthropic's Messages API, with Skillgate's skills as its tools.
//
// Usage: npm start -- "QUESTION"

import { randomUUID } from "node:crypto";

import Anthropic from "@anthropic-ai/sdk";

const { MODEL = "claude-sonnet-5-6", SKILLGATE_URL = "http://127.0.0.1:8080", SKILLGATE_KEY } = process.env;
const effort = process.env.EFFORT as Anthropic.OutputConfig["effort"];
// Thinking counts against the limit on tokens.
const SETTINGS = { model: MODEL, max_tokens: 16000, ...(effort ? { output_config: { effort } } : {}) };
const MAX_TURNS = 10;

const headers = {
  "Content-Type": "application/json",
  "X-Conversation-Id": randomUUID(),
  ...(SKILLGATE_KEY ? { Authorization: `Bearer ${SKILLGATE_KEY}` } : {}),
};

async function gateway<Body>(path: string, request: RequestInit): Promise<Body> {
  const response = await fetch(new URL(`${path}?provider=anthropic`, SKILLGATE_URL), request);
  if (!response.ok) throw new Error(`Skillgate answered ${response.status}: ${await response.text()}`);
  return (await response.json()) as Body;
}

async function answer(question: string): Promise<string> {
  const model = new Anthropic();
  const messages: Anthropic.MessageParam[] = [{ role: "user", content: question }];

  // 1. Fetch the tools.
  const { tools } = await gateway<{ tools: Anthropic.Tool[] }>("/tools", { headers });

  for (let turns = 0; turns < MAX_TURNS; turns++) {
    const reply = await model.messages.create({ ...SETTINGS, messages, tools });
    if (reply.stop_reason !== "tool_use") {
      return reply.content.map((block) => (block.type === "text" ? block.text : "")).join("");
    }

    // 2. Post the whole response, whose stop reason says whether its calls may run.
    //    Sent again under the same key, a turn repeats no write.
    const turn = await gateway<{ messages: Anthropic.MessageParam[] }>("/invoke", {
      method: "POST",
      headers: { ...headers, "Idempotency-Key": randomUUID() },
      body: JSON.stringify(reply),
    });

    // 3. Append the results, after all of the content: the API wants its thinking blocks back.
    messages.push({ role: "assistant", content: reply.content }, ...turn.messages);
  }
  throw new Error(`The model gave no answer in ${MAX_TURNS} turns.`);
}

console.log(await answer(process.argv.slice(2).join(" ") || "What weekday is 2024-02-29, and how long until Christmas?"));
