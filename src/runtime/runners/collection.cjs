// Finds the functions that a collection's module exports, and passes each call to the one that it names.
// @ts-check
"use strict";

const { readFileSync } = require("node:fs");
const path = require("node:path");
const { types } = require("node:util");

const { InvalidArguments } = require("./call.cjs");
const { ROOT } = require("./report.cjs");
const { Schemas } = require("./schemas.cjs");

// An export may be an object that holds its function under one of these names.
const FUNCTION_KEYS = ["run", "execute", "handler"];
// These are the keys of `status_envelope` in output/mod.rs.
const STATUS_KEYS = ["status", "code", "data", "error", "may_have_run"];
const MAX_VIOLATIONS = 20;

/** @typedef {{run: Function, isAsync: boolean, description: unknown, parameters: any, output: any}} Member */

class Collection {
  /** @type {Map<string, Member>} */
  #members = new Map();

  /**
   * @param {any} exported The module's namespace.
   * @param {{entry: string, support: string}} setup
   */
  constructor(exported, { entry, support }) {
    this.entry = entry;
    this.schemas = new Schemas(path.join(ROOT, entry), support);
    // CommonJS keeps its exports under `default`, and so does `export default { ... }`.
    const grouped = (/** @type {any} */ value) => (value && typeof value === "object" && !member(value) ? value : {});
    const all = { ...grouped(exported.default?.default), ...grouped(exported.default), ...exported };
    for (const [name, value] of Object.entries(all)) {
      const found = name === "default" || name === "module.exports" ? undefined : member(value, all);
      if (found) this.#members.set(name, found);
    }
  }

  /** @returns {object[]} */
  describe() {
    const source = readFileSync(path.join(ROOT, this.entry), "utf8");
    return Array.from(this.#members, ([name, { isAsync, description, parameters, output }]) => {
      const found = { name, is_public: !name.startsWith("_"), file: this.entry, line: lineOf(name, source) };
      try {
        return {
          ...found,
          description: typeof description === "string" ? description : undefined,
          parameters: this.schemas.toJson(parameters, "input", source),
          output: this.schemas.toJson(output, "output", source),
          is_async: isAsync,
          takes_context: true,
        };
      } catch (error) {
        return { ...found, problem: `its schema has no JSON form: ${error instanceof Error ? error.message : error}` };
      }
    });
  }

  /**
   * @param {unknown} params
   * @param {unknown} context
   * @param {string} [name]
   */
  async run(params, context, name = "") {
    const { run, parameters, output } = /** @type {Member} */ (this.#members.get(name));
    const { value, issues } = await this.schemas.parse(parameters, params);
    if (issues) {
      const step = (/** @type {any} */ step) => String(step?.key ?? step);
      throw new InvalidArguments(issues.slice(0, MAX_VIOLATIONS).map((it) => [Array.from(it.path ?? [], step), it.message]));
    }
    let result = await run(value, context);
    if (types.isGeneratorObject(result) && Symbol.asyncIterator in result) {
      const items = [];
      for await (const item of /** @type {any} */ (result)) items.push(item);
      result = items;
    }
    if (!output) return result;
    const isError = result?.status === "error" && Object.keys(result).every((key) => STATUS_KEYS.includes(key));
    const flag = result?.success === false ? "success" : isError ? "status" : undefined;
    if (flag && (result.may_have_run === true || !this.schemas.declares(output, flag))) return result;
    // A value with a declared schema is data, even if it has a field named `success`. The envelope says so.
    const parsed = await this.schemas.parse(output, result);
    return { success: true, data: (parsed.issues ? result : parsed.value) ?? null };
  }
}

/**
 * @param {any} value
 * @param {object} [siblings] The module's exports, which a function may reach through `this`.
 * @returns {Member | undefined}
 */
function member(value, siblings) {
  const isClass = typeof value === "function" && /^class\b/.test(Function.prototype.toString.call(value));
  if (isClass || (typeof value !== "function" && (typeof value !== "object" || !value))) return undefined;
  const { description, parameters = value.inputSchema, output = value.outputSchema } = value;
  const key = FUNCTION_KEYS.find((key) => typeof value[key] === "function");
  // A database client has a `run` or an `execute` too.
  if (typeof value !== "function" && !(key && (description || parameters))) return undefined;
  const own = typeof value === "function" ? value : value[String(key)];
  const run = own.bind(typeof value === "function" ? siblings : value);
  return { run, isAsync: types.isAsyncFunction(own), description, parameters, output };
}

/**
 * JavaScript does not say where a function was defined, so this looks for its name in the source.
 * @param {string} name
 * @param {string} source
 * @returns {number | undefined}
 */
function lineOf(name, source) {
  const word = `(?<![\\w$])${name.replace(/[^\w]/g, "\\$&")}(?![\\w$])`;
  const lines = source.split("\n");
  const patterns = [new RegExp(`(\\b(function\\*?|const|let|var)\\s+|exports\\.)${word}`), new RegExp(word)];
  return patterns.map((pattern) => lines.findIndex((line) => pattern.test(line)) + 1).find(Boolean);
}

module.exports = { Collection };
