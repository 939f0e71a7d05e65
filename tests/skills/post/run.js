// Posts to a URL with the client that a test names, and lets any error escape. Also runs as a command.
"use strict";

// No name resolves, and no name server is asked.
require("node:dns").lookup = (name, _options, done) =>
  process.nextTick(done, Object.assign(new Error(`getaddrinfo ENOTFOUND ${name}`), { code: "ENOTFOUND" }));

function request(url, options, onTimeout) {
  return new Promise((resolve, reject) => {
    const sent = require(url.split(":")[0]).request(url, { method: "POST", ...options }, (response) =>
      response.on("error", reject).on("end", resolve).resume(),
    );
    sent.on("timeout", () => onTimeout?.(sent));
    sent.on("error", reject).end();
  });
}

const clients = {
  fetch: async (url, ms) => (await fetch(url, { method: "POST", signal: AbortSignal.timeout(ms) })).text(),
  async fetch_with_controller(url, ms) {
    const controller = new AbortController();
    setTimeout(() => controller.abort(), ms).unref();
    await (await fetch(url, { method: "POST", signal: controller.signal })).text();
  },
  http: (url, ms) => request(url, { signal: AbortSignal.timeout(ms) }),
  http_with_timeout: (url, ms) => request(url, { timeout: ms }, (sent) => sent.destroy(new Error("Request timed out"))),
  fetch_unfollowed: (url) => fetch(url, { method: "POST", redirect: "error" }),
  http_following: (url) =>
    new Promise((resolve, reject) => {
      const follow = (response) => request(response.resume().headers.location, { method: "GET" }).then(resolve, reject);
      require("node:http").request(url, { method: "POST" }, follow).on("error", reject).end();
    }),
  wrapper: (url, ms) => clients.fetch(url, ms).catch((cause) => Promise.reject(new Error("No payment", { cause }))),
  group: (url, ms) => Promise.any([clients.http("http://other.invalid/", 60000), clients.http(url, ms)]),
};

exports.run = ({ client, url, seconds }) => clients[client](url, seconds * 1000);

if (require.main === module) exports.run(JSON.parse(require("node:fs").readFileSync(0, "utf8")));
