// Turns the gateway's JSON into values, and a skill's results and errors into JSON.
// @ts-check
"use strict";

const { existsSync } = require("node:fs");
const path = require("node:path");
const { pathToFileURL } = require("node:url");
const { inspect, types } = require("node:util");

const { Attaching, isImage } = require("./files.cjs");
const { cameAfterRedirect } = require("./redirects.cjs");

const ROOT = process.cwd();
// Stops the recursion into a value that contains itself. It is above any `limits.nesting`, which the gateway checks.
const MAX_DEPTH = 128;
const MAX_MESSAGE_CHARS = 4000;
// These bound the report of an error's causes: their number, and the message of each.
const MAX_CAUSES = 1000;
const MAX_CAUSE_CHARS = 120;
// The most causes and members of an error that its message lists.
const MAX_LISTED_CAUSES = 10;
// The file at the top of a snapshot that has libraries beside its skill. catalog/layout.rs writes it.
const LAYOUT_FILE = "..layout.json";

/** Thrown for a value with no JSON form. `keys` holds the keys that lead to the value, innermost first. */
class Unusable extends Error {
  /** @type {string[]} */
  keys = [];

  /** @returns {string} */
  describe() {
    const keys = this.keys.reverse().slice(0, 8);
    const pointer = keys.map((key) => "/" + key.replaceAll("~", "~0").replaceAll("/", "~1")).join("");
    return `${pointer ? `\`${pointer}\`` : "it"} ${this.message}`;
  }
}

/**
 * Parses as `JSON.parse` does, except that an integer which a number would round becomes a BigInt.
 * @param {string} json
 * @returns {any}
 */
function decode(json) {
  if (!/[:,[]-?\d{16}/.test(json)) return JSON.parse(json);
  let inString = false;
  // The gateway never sends a lone surrogate, so one can mark the digits.
  const marked = json.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') inString = !inString;
    return inString || !/^-?\d+$/.test(token) || Number.isSafeInteger(Number(token)) ? token : `"\\udfff${token}"`;
  });
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value[0] === "\udfff" ? BigInt(value.slice(1)) : value,
  );
}

/**
 * Converts a value to JSON text, by the table under "Results" in docs/reference/skills/code.md.
 * @param {any} value
 * @param {Set<string>} [images] Gets the base64 text of the bytes that are images.
 * @param {number} depth
 * @returns {string}
 */
function encode(value, images, depth = 0) {
  if (value === null || value === undefined) return "null";
  switch (typeof value) {
    case "string":
      return JSON.stringify(value.replace(/\p{Surrogate}/gu, "\ufffd"));
    case "number":
      if (Number.isFinite(value)) return String(value);
      throw new Unusable(`is ${Number.isNaN(value) ? "NaN" : "infinite"}, which JSON cannot hold`);
    case "boolean":
    case "bigint":
      return String(value);
    case "function":
    case "symbol":
      throw new Unusable(`is a ${typeof value}, which has no JSON form`);
  }
  if (depth > MAX_DEPTH) throw new Unusable("contains itself, or is nested deeper than `limits.nesting`");
  if (value instanceof Attaching && value.outcome) {
    if ("file" in value.outcome) return encode(value.outcome.file);
    throw new Unusable(`could not be attached: ${explain(value.outcome.error).replace(/\.$/, "")}`);
  }
  if (value instanceof Blob) throw new Unusable("is a Blob, which has no JSON form: pass it to `context.attach`");
  if (types.isPromise(value)) throw new Unusable("is a promise that was not awaited");
  if (types.isUint8Array(value) || types.isAnyArrayBuffer(value)) {
    const bytes = Buffer.from(new Uint8Array(value));
    const base64 = bytes.toString("base64");
    if (isImage(bytes)) images?.add(base64);
    return `"${base64}"`;
  }
  if (typeof value.toJSON === "function") return encode(value.toJSON(), images, depth + 1);
  if (types.isBoxedPrimitive(value)) return encode(value.valueOf(), images, depth + 1);
  if (types.isNativeError(value)) return encode({ ...value, name: value.name, message: value.message }, images, depth);
  if (Symbol.iterator in value && !types.isMap(value)) {
    return `[${Array.from(value, (item, index) => inner(item, index, images, depth)).join()}]`;
  }
  const members = [];
  for (const [key, item] of types.isMap(value) ? value : Object.entries(value)) {
    if (key !== null && typeof key === "object") throw new Unusable("has an object as a key, where JSON needs text");
    if (item !== undefined) members.push(`${encode(String(key))}:${inner(item, key, images, depth)}`);
  }
  return `{${members.join()}}`;
}

/**
 * Encodes one member of a container, and adds its key to the path of any error.
 * @param {unknown} value
 * @param {unknown} key
 * @param {Set<string> | undefined} images
 * @param {number} depth
 * @returns {string}
 */
function inner(value, key, images, depth) {
  try {
    return encode(value, images, depth + 1);
  } catch (error) {
    if (error instanceof Unusable) error.keys.push(String(key));
    throw error;
  }
}

/**
 * The directory that holds the skill together with its libraries.
 * @returns {string}
 */
function snapshotDirectory() {
  for (let top = ROOT; top !== path.dirname(top); top = path.dirname(top)) {
    if (existsSync(path.join(top, LAYOUT_FILE))) return top;
  }
  return ROOT;
}

/**
 * Writes the paths of the skill and of its libraries as their author knows them, each after `prefix`.
 * @param {string} text
 * @param {string} prefix
 * @returns {string}
 */
function relative(text, prefix = "") {
  const top = snapshotDirectory();
  for (const [directory, written] of [[ROOT, prefix], [top, `${prefix}${path.relative(ROOT, top)}/`]]) {
    text = text.replaceAll(`${pathToFileURL(directory)}/`, written).replaceAll(`${directory}/`, written);
  }
  return text;
}

/**
 * An error with its causes and its members, at any depth.
 * @param {unknown} escaped
 * @returns {Set<any>}
 */
function withCauses(escaped) {
  /** @type {Set<any>} */
  const errors = new Set([escaped]);
  for (const error of errors) {
    for (const inner of [error?.cause, error?.errors].flat()) {
      if (inner && errors.size < MAX_CAUSES) errors.add(inner);
    }
  }
  return errors;
}

/**
 * The message for a model. "fetch failed" and "All promises were rejected" say nothing without the errors behind them.
 * @param {any} error
 * @returns {string}
 */
function explain(error) {
  /** @type {(it: any) => string | undefined} */
  const messageOf = (it) => (typeof it === "string" ? it : typeof it?.message === "string" ? it.message : undefined);
  const own = messageOf(error) ?? inspect(error);
  const messages = Array.from(withCauses(error), (cause) => messageOf(cause) ?? "").slice(1);
  const causes = [...new Set(messages)].filter((message) => !own.includes(message));
  // Each cause gets an equal part of the message, so that a long one hides no other.
  const room = MAX_MESSAGE_CHARS / (Math.min(causes.length, MAX_LISTED_CAUSES) + 1);
  const listed = causes.slice(0, MAX_LISTED_CAUSES).map((message) => message.slice(0, room));
  if (causes.length > listed.length) listed.push("...");
  return [own, listed.join("; ")].filter(Boolean).join(": ");
}

/**
 * Logs the stack, and says what went wrong and where in the skill.
 * @param {any} error
 * @returns {object}
 */
function fault(error) {
  process.stderr.write(`${relative(inspect(error))}\n`);
  const message = explain(error);
  // The skill's directory is replaced by a NUL, so that the first frame in one of its files can be found.
  const location = /\0([^\n\0]+?):(\d+)/.exec(relative(String(error?.stack), "\0"));
  const isMissing = String(error?.code).endsWith("MODULE_NOT_FOUND");
  return {
    message: relative(isMissing ? message.split("\n")[0] : message).slice(0, MAX_MESSAGE_CHARS),
    exception: typeof error?.name === "string" ? error.name : "Error",
    module: isMissing ? /'([^']+)'/.exec(relative(message, "./"))?.[1] : undefined,
    file: location?.[1],
    line: location ? Number(location[2]) : undefined,
    is_deliberate: isThrownOnPurpose(error),
  };
}

/**
 * Whether the skill's own code made the error, as opposed to the engine or a package.
 * @param {any} error
 */
function isThrownOnPurpose(error) {
  if (typeof error?.stack !== "string") return typeof error === "string";
  const frames = relative(error.stack.replace(String(error.message), ""), "\0");
  const firstFrame = /^\s+at .*$/m.exec(frames)?.[0] ?? "";
  const isOfEngine = ["TypeError", "ReferenceError", "SyntaxError", "RangeError", "AssertionError"].includes(error.name);
  return !isOfEngine && firstFrame.includes("\0") && !firstFrame.includes("node_modules");
}

/**
 * Lists an error, its causes and its members, for output/exception.rs. A Node error can be judged without its causes,
 * so each becomes a chain of its own.
 * @param {unknown} escaped
 * @param {number} redirectsBefore What `countRedirects` gave when the call began.
 * @returns {object[][]}
 */
function chains(escaped, redirectsBefore) {
  return Array.from(withCauses(escaped), (error) => [
    {
      names: [error?.name, error?.code, error?.name === "ModelError" && error.reason].filter(
        (name) => typeof name === "string",
      ),
      message: typeof error?.message === "string" ? error.message.slice(0, MAX_CAUSE_CHARS) : "",
      after_redirect: cameAfterRedirect(error, redirectsBefore),
    },
  ]);
}

module.exports = { ROOT, Unusable, chains, decode, encode, fault };
