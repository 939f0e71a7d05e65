// Notices when a request that may change something is answered with a redirect. A client that then cannot follow it
// fails as if nothing was sent, although that request has arrived and may have taken effect.
// @ts-check
"use strict";

const diagnostics = require("node:diagnostics_channel");

/** Matches the codes and types that clients give to a request that they could not make, or to a redirect that they refuse. */
const REQUEST_FAILURE = /ECONNREFUSED|ENOTFOUND|EAI_AGAIN|UNREACH|ETIMEDOUT|ECONNRESET|UND_ERR|CERT|REDIRECT/i;

// A response arrives on a connection that calls may share, so nothing says for certain whose it is. A redirect
// therefore counts for every call that is running, which can only add doubt.
let redirects = 0;

/** @param {any} message */
function recordRedirect({ request, response }) {
  if ([301, 302, 303, 307, 308].includes(response.statusCode) && !["GET", "HEAD"].includes(request.method)) {
    redirects += 1;
  }
}

// `fetch` reports on the first channel, and the clients built on `node:http` on the second.
for (const channel of ["undici:request:headers", "http.client.response.finish"]) {
  diagnostics.subscribe?.(channel, recordRedirect);
}

/**
 * Whether the error is a failed request, and a request that may change something was redirected during this call.
 * @param {any} error
 * @param {number} redirectsBefore What `countRedirects` gave when the call began.
 * @returns {boolean}
 */
exports.cameAfterRedirect = (error, redirectsBefore) =>
  redirects > redirectsBefore &&
  (error?.message === "fetch failed" ||
    [error?.code, error?.type].some((name) => typeof name === "string" && REQUEST_FAILURE.test(name)));

exports.countRedirects = () => redirects;
