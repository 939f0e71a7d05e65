// Lets Node run TypeScript, through the tsx in the `node_modules` that the variable `SKILLGATE_TSX` names.
//
// tsx takes a file for CommonJS unless its package.json says otherwise. Files that were written for Bun or Deno say
// nothing, and may await at their top level or ask for `import.meta.main`. The hooks here run those as ES modules.
// @ts-check

import { readFileSync } from "node:fs";
import { createRequire, register } from "node:module";
import { fileURLToPath, pathToFileURL } from "node:url";
import { isMainThread } from "node:worker_threads";

const require = createRequire(`${process.env.SKILLGATE_TSX}/`);
const TYPESCRIPT_FILE = /^file:.*\.m?tsx?$/;
/** The URL of the program's own file, which is the only one that nothing imports. */
let mainUrl = "";

/**
 * @param {string} specifier
 * @param {{parentURL?: string}} context
 * @param {(specifier: string, context: object) => Promise<{url: string}>} next
 * @returns {Promise<object>}
 */
export async function resolve(specifier, context, next) {
  const resolved = await next(specifier, context);
  if (!TYPESCRIPT_FILE.test(resolved.url)) return resolved;
  if (!context.parentURL) mainUrl = resolved.url;
  const source = readFileSync(fileURLToPath(resolved.url), "utf8");
  return (await needsModule(source)) ? { ...resolved, format: "module" } : resolved;
}

/**
 * @param {string} url
 * @param {object} context
 * @param {(url: string, context: object) => Promise<{source?: string | Uint8Array}>} next
 * @returns {Promise<object>}
 */
export async function load(url, context, next) {
  const loaded = await next(url, context);
  if (url !== mainUrl || !loaded.source) return loaded;
  const source = Buffer.from(loaded.source).toString();
  if (!source.includes("import.meta.main")) return loaded;
  // The statement goes below a `#!` line, and shares its line with the code so that no line number changes.
  return { ...loaded, source: source.replace(/^\uFEFF?(#!.*\r?\n)?/, "$&import.meta.main ??= true;") };
}

/**
 * @param {string} source
 * @returns {Promise<boolean>}
 */
async function needsModule(source) {
  if (source.includes("import.meta.main")) return true;
  if (!/\bawait\b/.test(source)) return false;
  const compiled = require("esbuild").transform(source, { loader: "ts", format: "cjs", logLevel: "silent" });
  return compiled.then(
    () => false,
    (/** @type {Error} */ error) => error.message.includes("Top-level await"),
  );
}

if (isMainThread) {
  register(import.meta.url);
  await import(pathToFileURL(require.resolve("tsx")).href);
}
