// A chat on Vercel's AI SDK, with Skillgate's skills as its tools. Each line of input is a message.
//
// Usage: node vercel_ai_chat.ts USER CONVERSATION_ID

import { createInterface } from "node:readline";
import { createMCPClient } from "@ai-sdk/mcp";
import { openai } from "@ai-sdk/openai";
import { type ModelMessage, generateText, isStepCount } from "ai";

const url = `${process.env.SKILLGATE_URL ?? "http://127.0.0.1:8080"}/mcp`;
const key = process.env.SKILLGATE_KEY;
const model = openai(process.env.MODEL ?? "gpt-6.2-sol");
const toolMs = Number(process.env.TOOL_TIMEOUT ?? 120) * 1000;
const instructions = "If a tool call fails and you cannot tell whether it ran, repeat it unchanged to learn its outcome.";

const histories = new Map<string, ModelMessage[]>();

async function reply(user: string, conversationId: string, message: string): Promise<string> {
  const headers: Record<string, string> = { "X-On-Behalf-Of": user, "X-Conversation-Id": conversationId };
  if (key) headers.Authorization = `Bearer ${key}`;
  const skillgate = await createMCPClient({ transport: { type: "http", url, headers } });
  try {
    const messages: ModelMessage[] = [...(histories.get(conversationId) ?? []), { role: "user", content: message }];
    const result = await generateText({
      model,
      instructions,
      messages,
      tools: await skillgate.tools(),
      timeout: { toolMs },
      // By default the run ends after one step, before the model has seen what its calls returned.
      stopWhen: isStepCount(10),
    });
    histories.set(conversationId, [...messages, ...result.responseMessages]);
    return result.text;
  } finally {
    await skillgate.close();
  }
}

const [user, conversationId] = process.argv.slice(2);
for await (const line of createInterface({ input: process.stdin })) {
  console.log(await reply(user, conversationId, line));
}
