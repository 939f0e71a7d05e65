// Turns the schemas of a collection's exports into JSON Schema, and lets schema objects such as zod's parse arguments.
// @ts-check
"use strict";

const { createRequire } = require("node:module");
const path = require("node:path");

// The kinds of zod 4 schema that no JSON value satisfies, unless they coerce it.
const NOT_JSON = ["bigint", "date", "file", "function", "map", "promise", "set", "symbol"];

/** @typedef {{value?: unknown, issues?: {path?: unknown[], message: string}[]}} Parsed */

class Schemas {
  /**
   * Each call parses with these, so each is built only once.
   * @type {Map<unknown, unknown>}
   */
  #wholes = new Map();

  /**
   * @param {string} entry The module's file.
   * @param {string} support The `node_modules` that has the converter for zod 3.
   */
  constructor(entry, support) {
    this.require = createRequire(entry);
    this.support = support;
  }

  /**
   * A mapping of names to zod schemas stands for an object with those properties.
   * @param {any} schema
   * @returns {any}
   */
  #whole(schema) {
    if (!this.#wholes.has(schema)) {
      const parts = schema && !isSchemaObject(schema) ? Object.values(schema) : [];
      this.#wholes.set(schema, parts.length && parts.every(isZod) ? this.require("zod").object(schema) : schema);
    }
    return this.#wholes.get(schema);
  }

  /**
   * @param {any} declared
   * @param {"input" | "output"} side
   * @param {string} source The text of the module's file.
   * @returns {unknown}
   */
  toJson(declared, side, source) {
    const schema = this.#whole(declared);
    if (!isSchemaObject(schema)) return JSON.parse(JSON.stringify(schema?.jsonSchema ?? schema ?? null));
    const json = JSON.parse(JSON.stringify(this.#convert(schema, side)));
    delete json.$schema;
    const constants = constantDefaults(source);
    for (const part of subschemas(json)) {
      // The gateway sends a listed default with every call, so one such as a new id or the time must not be listed.
      if (!constants.includes(JSON.stringify(part.default))) delete part.default;
      // zod would drop an unknown property, and the model would believe that it was honoured.
      if (side === "input" && isZod(schema) && part.properties) part.additionalProperties ??= false;
    }
    return json;
  }

  /**
   * Whether a result's schema has this property at its top.
   * @param {any} declared
   * @param {string} name
   * @returns {boolean}
   */
  declares(declared, name) {
    const json = /** @type {any} */ (this.toJson(declared, "output", ""));
    return [json, ...(json.anyOf ?? json.oneOf ?? json.allOf ?? [])].some((choice) => choice.properties?.[name]);
  }

  /**
   * @param {any} schema
   * @param {"input" | "output"} side
   */
  #convert(schema, side) {
    /** @param {{zodSchema: any, jsonSchema: any}} part */
    const override = ({ zodSchema, jsonSchema }) => {
      const { type, coerce, checks = [] } = zodSchema._zod.def;
      const steps = checks.map((/** @type {any} */ check) => check._zod.def);
      if (type === "string") leaveToZod(jsonSchema, steps);
      if (type === "date" && (coerce || side === "output")) jsonSchema.type = "string";
      else if (side === "input" && !coerce && NOT_JSON.includes(type)) throw new Error(`no JSON value is a ${type}`);
    };
    const libraryOptions = { unrepresentable: "any", override };
    const standard = schema["~standard"]?.jsonSchema;
    if (standard) return standard[side]({ target: "draft-2020-12", ...(isZod(schema) && { libraryOptions }) });
    if (schema._zod) return this.require("zod/v4/core").toJSONSchema(schema, { io: side, ...libraryOptions });
    if (isZod(schema) && this.support) {
      const { zodToJsonSchema } = require(path.join(this.support, "zod-to-json-schema"));
      const postProcess = (/** @type {any} */ jsonSchema, /** @type {any} */ { typeName, coerce, checks }) => {
        if (typeName === "ZodString") leaveToZod(jsonSchema, checks);
        if (typeName === "ZodDate" && side === "input" && !coerce) throw new Error("no JSON value is a date");
        // A date that is coerced may be written in any way that `Date` reads.
        return typeName === "ZodDate" ? { ...jsonSchema, format: undefined } : jsonSchema;
      };
      return zodToJsonSchema(schema, { pipeStrategy: side, postProcess });
    }
    throw new Error("it is neither JSON Schema nor zod, and has no `~standard.jsonSchema`");
  }

  /**
   * Applies a schema object's own defaults, transforms and refinements.
   * @param {any} declared
   * @param {unknown} value
   * @returns {Promise<Parsed>}
   */
  async parse(declared, value) {
    const schema = this.#whole(declared);
    if (!isSchemaObject(schema)) return { value };
    if (!isZod(schema) || !schema.safeParseAsync) return schema["~standard"].validate(value);
    const { data, error } = await schema.safeParseAsync(value);
    return { value: data, issues: error?.issues };
  }
}

/** @param {any} value */
function isZod(value) {
  return Boolean(value?._zod ?? value?._def?.typeName);
}

/** @param {any} value */
function isSchemaObject(value) {
  return isZod(value) || Boolean(value?.["~standard"]);
}

/**
 * Drops the constraints of a string that JSON Schema would check otherwise than zod: a pattern's flags have no place
 * there, and zod may trim the text or change its case first.
 * @param {any} jsonSchema
 * @param {any[]} steps The definitions of the string's checks, in zod 3 or 4.
 */
function leaveToZod(jsonSchema, steps) {
  const rewrites = steps.some((step) => step.check === "overwrite" || /^(trim|to\w+Case)$/.test(step.kind));
  const hasFlags = steps.some((step) => /[ims]/.test((step.pattern ?? step.regex)?.flags ?? ""));
  if (rewrites || hasFlags) ["pattern", "allOf"].forEach((keyword) => delete jsonSchema[keyword]);
  if (rewrites) ["format", "maxLength"].forEach((keyword) => delete jsonSchema[keyword]);
}

/**
 * The JSON of each literal that the source gives to `.default(...)`. Nothing says which call made which default, so there
 * are none if any is computed.
 * @param {string} source
 * @returns {string[]}
 */
function constantDefaults(source) {
  const calls = source.matchAll(/\.default\(\s*(?:(-?[\d.]+|true|false|null|\[\])\s*\)|(["'])([^"'\\]*)\2\s*\)|(.*))/g);
  const found = Array.from(calls, ([, literal, , text, computed]) => ({ literal, text, computed }));
  // A function is called anew each time, so its value is an id or a time, and not one that a literal has too.
  if (found.some(({ computed }) => computed !== undefined && !computed.startsWith("() =>"))) return [];
  return found.flatMap(({ literal, text }) => literal ?? (text === undefined ? [] : JSON.stringify(text)));
}

/**
 * @param {any} schema
 * @returns {any[]}
 */
function subschemas(schema) {
  if (!schema || typeof schema !== "object") return [];
  const lists = ["anyOf", "oneOf", "prefixItems", "properties", "$defs", "definitions"].map((key) => schema[key] ?? []);
  const inner = [schema.items, schema.additionalProperties, ...lists.flatMap(Object.values)].flat();
  return [schema, ...inner.flatMap(subschemas)];
}

module.exports = { Schemas };
