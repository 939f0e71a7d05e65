// Usage: sign_in.mjs ISSUER MCP_URL. It starts a real authorization server and a proxy with a path prefix, and lets the
// official client find its way from the URL alone. It prints the caller that the gateway saw.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";
import Provider from "oidc-provider";

const [issuer, mcpUrl] = process.argv.slice(2).map((url) => new URL(url));
const PREFIX = "/gate";
const CALLBACK = "http://127.0.0.1/callback";

const provider = new Provider(issuer.origin, {
  scopes: ["openid", "tools"],
  features: {
    registration: { enabled: true },
    resourceIndicators: { getResourceServerInfo: () => ({ scope: "tools", accessTokenFormat: "jwt" }) },
  },
});
await once(provider.listen(issuer.port, issuer.hostname), "listening");

const proxy = createServer((incoming, reply) => {
  if (!incoming.url.startsWith(PREFIX)) return reply.writeHead(404).end();
  const { host, ...others } = incoming.headers;
  const headers = { ...others, "x-forwarded-host": host, "x-forwarded-prefix": PREFIX };
  const url = process.env.SKILLGATE_URL + incoming.url.slice(PREFIX.length);
  incoming.pipe(request(url, { method: incoming.method, headers }, (it) => it.pipe(reply.writeHead(it.statusCode, it.headers))));
});
await once(proxy.listen(mcpUrl.port, mcpUrl.hostname), "listening");

/** Does what a person does in a browser: signs in as `ann` and consents. Returns the callback's query. */
async function signIn(url) {
  const cookies = new Map();
  let body;
  while (!url.href.startsWith(CALLBACK)) {
    const headers = { cookie: [...cookies.values()].join("; ") };
    const page = await fetch(url, { method: body ? "POST" : "GET", body, headers, redirect: "manual" });
    page.headers.getSetCookie().forEach((cookie) => cookies.set(cookie.split("=")[0], cookie.split(";")[0]));
    const [location, html] = [page.headers.get("location"), await page.text()];
    assert.ok(page.status < 400, html);
    url = new URL(location ?? url, url);
    body = location ? undefined : new URLSearchParams({ prompt: html.match(/name="prompt" value="(\w+)"/)[1], login: "ann" });
  }
  return url.searchParams;
}

const saved = {};
const authProvider = {
  redirectUrl: CALLBACK,
  clientMetadata: { redirect_uris: [CALLBACK], grant_types: ["authorization_code"], token_endpoint_auth_method: "none" },
  redirectToAuthorization: (url) => void (saved.url = url),
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => saved[name];
  authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) => void (saved[name] = value);
}

const refused = new StreamableHTTPClientTransport(mcpUrl, { authProvider });
await assert.rejects(new Client({ name: "test", version: "1" }).connect(refused), UnauthorizedError);
await refused.finishAuth(await signIn(saved.url));

// The gateway started before the provider did, and may not have its keys yet.
const headers = { authorization: `Bearer ${saved.tokens.access_token}` };
while ((await fetch(mcpUrl, { method: "POST", headers })).status === 503) await sleep(50);

const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(mcpUrl, { authProvider }));
console.log((await client.callTool({ name: "whoami" })).content[0].text);
process.exit();
