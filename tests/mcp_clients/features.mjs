// The official TypeScript clients against a gateway that serves `skills`: version 1, and version 2 in both eras.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { SkillsClient } from "@modelcontextprotocol/client/ext/skills";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";
import { Client as FirstClient } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as FirstTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";
import { parse } from "yaml";

const GATEWAY = process.env.SKILLGATE_URL;
const INFO = { name: "test", version: "1" };

/** Connects, and lists the tools, because a client checks only the results of tools that it has listed. */
async function connect(t, kind, { answer, ...options } = {}) {
  const isFirst = kind === "version 1";
  const settings = { capabilities: { elicitation: {} }, versionNegotiation: { mode: kind }, ...options };
  const client = new (isFirst ? FirstClient : Client)(INFO, settings);
  client.setRequestHandler(isFirst ? ElicitRequestSchema : "elicitation/create", async ({ params }) => answer(params));
  await client.connect(new (isFirst ? FirstTransport : StreamableHTTPClientTransport)(new URL(`${GATEWAY}/mcp/`)));
  t.after(() => client.close());
  await client.listTools();
  const call = (name, args, more) => client.callTool({ name, arguments: args }, ...(isFirst ? [undefined] : []), more);
  return { client, call };
}

async function cancelledCalls() {
  return (await (await fetch(`${GATEWAY}/audit?status=cancelled`)).json()).items.length;
}

for (const kind of ["version 1", "legacy", "auto"]) {
  test(`${kind} takes every result that the gateway does`, async (t) => {
    const { call } = await connect(t, kind);
    assert.equal((await call("loose", {})).structuredContent.at, "2026-01-02T03:04:00");
    assert.match((await call("loose", { rows: 50000 })).structuredContent.skillgate_text, /^Large result/);
  });

  test(`${kind} hears of progress, and cancels a running read`, async (t) => {
    const [{ call }, abort, before] = [await connect(t, kind), new AbortController(), await cancelledCalls()];
    const onprogress = ({ message }) => abort.abort(message);
    await assert.rejects(call("count", { seconds: 600 }, { onprogress, signal: abort.signal }));
    assert.equal(abort.signal.reason, "counting");
    while ((await cancelledCalls()) === before) await sleep(20);
  });

  test(`${kind} asks its user to approve a call`, async (t) => {
    const answer = ({ message }) => ({ action: "accept", content: { approve: message.includes("amount: 5") } });
    const { call } = await connect(t, kind, { answer });
    assert.deepEqual((await call("payout", { kind, amount: 5 })).structuredContent, { kind, amount: 5 });
    assert.match((await call("payout", { kind, amount: 900 })).content[0].text, /approval_denied/);
  });
}

test("a long call is a task", async (t) => {
  const tasks = new TasksClientExtension();
  await connect(t, "auto", { extensions: [tasks] });
  const start = async (seconds) => (await tasks.callTool({ name: "count", arguments: { seconds } })).task.taskId;
  const [brief, endless] = await Promise.all([start(4), start(600)]);
  await tasks.cancel(endless);
  assert.equal((await tasks.waitFor(endless)).status, "cancelled");
  assert.deepEqual((await tasks.waitFor(brief)).result.structuredContent, { done: true });
});

test("a package passes the client's checks of its name, digests and front matter", async (t) => {
  const skills = new SkillsClient((await connect(t, "auto")).client, { parseFrontmatter: parse });
  const listing = await skills.list();
  const names = ["date-notes", "loosely-typed", "odd-yaml"];
  assert.deepEqual([listing.invalid, listing.skills.map((skill) => skill.frontmatter.name)], [[], names]);
  for (const skill of listing.skills) assert.ok((await skills.read(skill)).verified, skill.uri);
  assert.deepEqual(listing.skills[1].frontmatter.metadata, { version: "1.10", openclaw: '{"emoji":"x"}' });
  const [manifest, notes] = [await skills.read(listing.skills[0]), await skills.read(listing.skills[0], "leap years.md")];
  assert.deepEqual([manifest.verified, notes.verified, manifest.frontmatter.license], [true, true, "MIT"]);
  assert.match(notes.text, /29 days/);
});
