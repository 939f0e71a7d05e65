// What a web page does with the official client. `browse.py` runs it in Chromium.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

export async function call([url, key, mode]) {
  const [client, progress] = [new Client({ name: "page", version: "1" }, { versionNegotiation: { mode } }), []];
  try {
    const requestInit = { headers: { Authorization: `Bearer ${key}`, "X-Conversation-Id": "tab-1" } };
    await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
    const onprogress = (report) => progress.push(report.progress);
    return { result: (await client.callTool({ name: "count" }, { onprogress })).structuredContent, progress };
  } catch (error) {
    return { error: String(error), progress };
  }
}
