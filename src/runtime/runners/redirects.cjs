// Notices the errors that `fetch` meets while it follows a redirect. Such an error reads as if nothing was sent, although
// the first request has arrived and may have taken effect.
// @ts-check
"use strict";

const diagnostics = require("node:diagnostics_channel");

const REDIRECT_STATUSES = [301, 302, 303, 307, 308];

/** @type {Set<string>} */
const targets = new Set();
/** @type {WeakSet<object>} */
const errors = new WeakSet();

/**
 * Spells a URL as it is requested, which is without its fragment.
 * @param {URL} url
 * @returns {string}
 */
const requested = (url) => url.origin + url.pathname + url.search;

diagnostics.subscribe("undici:request:headers", (/** @type {any} */ { request, response }) => {
  if (!REDIRECT_STATUSES.includes(response.statusCode) || !Array.isArray(response.headers)) return;
  /** @type {string[]} */
  const headers = response.headers.map(String);
  // Names and values alternate in the list.
  const at = headers.findIndex((text, index) => index % 2 === 0 && text.toLowerCase() === "location");
  const base = request.origin + request.path;
  if (at >= 0 && URL.canParse(headers[at + 1], base)) targets.add(requested(new URL(headers[at + 1], base)));
});

diagnostics.subscribe("undici:request:error", (/** @type {any} */ { request, error }) => {
  if (error instanceof Error && targets.has(request.origin + request.path)) errors.add(error);
});

/**
 * @param {any} error
 * @returns {boolean}
 */
exports.cameAfterRedirect = (error) => errors.has(error);

/** A worker calls this between calls, so that one call's redirects do not put the next in doubt. */
exports.forgetRedirects = () => targets.clear();
