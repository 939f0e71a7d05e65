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
   */
  #whole(schema) {
    const parts = schema && !isSchemaObject(schema) ? Object.values(schema) : [];
    return parts.length && parts.every(isZod) ? this.require("zod").object(schema) : schema;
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
    for (const part of subschemas(json)) {
      // The gateway sends a listed default with every call, so one such as a new id or the time must not be listed.
      if ("default" in part && !isWrittenOut(part.default, source)) delete part.default;
      // zod would drop an unknown property, and the model would believe that it was honoured.
      if (side === "input" && isZod(schema) && part.properties) part.additionalProperties ??= false;
      // The result does not go through zod, which would have dropped an unknown property.
      if (side === "output" && part.additionalProperties === false) delete part.additionalProperties;
    }
    return json;
  }

  /**
   * @param {any} schema
   * @param {"input" | "output"} side
   */
  #convert(schema, side) {
    /** @param {{zodSchema: any, jsonSchema: any}} part */
    const override = ({ zodSchema, jsonSchema }) => {
      const { type, coerce } = zodSchema._zod.def;
      if (type === "date" && (coerce || side === "output")) jsonSchema.type = "string";
      else if (side === "input" && !coerce && NOT_JSON.includes(type)) throw new Error(`no JSON value is a ${type}`);
    };
    const libraryOptions = { unrepresentable: "any", override };
    const standard = schema["~standard"]?.jsonSchema;
    if (standard) return standard[side]({ target: "draft-2020-12", ...(isZod(schema) && { libraryOptions }) });
    if (schema._zod) return this.require("zod/v4/core").toJSONSchema(schema, { io: side, ...libraryOptions });
    if (isZod(schema) && this.support) {
      const { zodToJsonSchema } = require(path.join(this.support, "zod-to-json-schema"));
      return zodToJsonSchema(schema, { pipeStrategy: side });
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
 * Whether a value stands in the source, rather than being computed.
 * @param {unknown} value
 * @param {string} source
 * @returns {boolean}
 */
function isWrittenOut(value, source) {
  if (typeof value === "string") return ['"', "'", "`"].some((quote) => source.includes(quote + value + quote));
  if (typeof value === "number") return source.split(/[^\d.]+/).includes(String(Math.abs(value)));
  return Object.values(value ?? {}).every((part) => isWrittenOut(part, source));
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
