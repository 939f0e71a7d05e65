// One call inside a Node worker: its context, its output, its nested calls, its files and its answer.
// @ts-check
"use strict";

const { writeSync } = require("node:fs");

const { Attaching, ableToWait, endsByItself, pendingIn } = require("./files.cjs");
const { countRedirects } = require("./redirects.cjs");
const { Unusable, chains, encode, fault } = require("./report.cjs");

const TO_GATEWAY = 3;
// `MAX_NESTED_CALLS` in worker/protocol.rs.
const MAX_NESTED_CALLS = 32;
// Twice this, in hexadecimal, is within the length that the gateway accepts for any message.
const LOG_CHUNK_BYTES = 8192;
// How many images of one result are attached beside their base64 text. The runner for Python has the same limit.
const MAX_IMAGES_BESIDE_TEXT = 10;
// The gateway cuts a progress message shorter still. This keeps its line within what the gateway accepts for any.
const MAX_PROGRESS_CHARS = 2000;
const TIMED_OUT = { code: "timeout", message: "The call that made this one has timed out.", retryable: false };
const ENDED = { code: "cancelled", message: "The call ended before the model was asked.", retryable: false };

/**
 * The write blocks, so that a message has left even if the process ends or never yields afterwards.
 * @param {string} kind
 * @param {string} id
 * @param {number} number
 * @param {string} payload
 */
function send(kind, id, number, payload) {
  const message = Buffer.from(`${kind} ${id} ${number} ${payload}\n`);
  for (let sent = 0; sent < message.length; ) sent += writeSync(TO_GATEWAY, message, sent);
}

/** @typedef {(params: unknown, context: unknown, name?: string) => unknown} Run */

/** The arguments do not fit a function's own schema object, so it was not called. */
class InvalidArguments extends Error {
  /** @param {[path: string[], message: string][]} violations */
  constructor(violations) {
    super("The arguments are invalid.");
    this.violations = violations;
  }
}

/** What `context.complete` throws. */
class ModelError extends Error {
  /**
   * @param {{message: string, code: string, retryable: boolean, details?: {reason?: string}}} error
   * @param {number} number Lets the gateway find its own copy of the error.
   */
  constructor({ message, code, retryable, details = {} }, number) {
    super(message);
    this.name = "ModelError";
    this.code = code;
    this.reason = details.reason ?? code;
    this.retryable = retryable;
    this.details = details;
    this.number = number;
  }
}

class Call {
  /** Once this is false, what the call's timers and callbacks still print is dropped. */
  isLive = true;
  isCancelled = false;
  /** @type {AbortController | undefined} */
  #abort;
  /**
   * The nested calls, once there are any. `waiting` resolves those with no reply yet, by their numbers, and those past
   * the limit are in `unsent` too.
   * @type {{waiting: Map<number, (envelope: unknown) => void>, unsent: [string, string, number, string][], all: Promise<unknown>[]} | undefined}
   */
  #nested;
  #nestedCount = 0;
  /**
   * The files that the call has attached, or is attaching. Each waits for the one before it, unless either is a stream.
   * @type {Attaching[]}
   */
  #attached = [];

  /**
   * @param {string} id
   * @param {"alone" | "read" | "write"} kind
   * @param {import("./files.cjs").OutputDir} outputDir
   */
  constructor(id, kind, outputDir) {
    this.outputDir = outputDir;
    this.id = id;
    this.kind = kind;
  }

  /**
   * Runs the call, and sends its answer unless it has been cancelled.
   * @param {Run} run
   * @param {{arguments: unknown, context: any, function?: string, files?: object, per_call?: string[]}} message
   */
  async answer(run, { arguments: params, context, function: name, files = {}, per_call: perCall = [] }) {
    const [started, redirectsBefore] = [process.hrtime.bigint(), countRedirects()];
    Object.defineProperty(context, "call", { value: this.#callSkill.bind(this) });
    Object.defineProperty(context, "complete", { value: this.#complete.bind(this) });
    Object.defineProperty(context, "attach", { value: this.#attach.bind(this) });
    Object.defineProperty(context, "progress", { value: this.#reportProgress.bind(this) });
    context.files = files;
    const { secrets } = context;
    Object.defineProperty(context, "signal", { get: () => this.#controller().signal });
    let kind, payload;
    try {
      const value = await (name === undefined ? run(params, context) : run(params, context, name));
      if (this.#attached.length) await this.#filesEnded();
      /** @type {Set<string>} */
      const images = new Set();
      [kind, payload] = ["result", encode(value, images)];
      const lost = this.#attached.find((it) => !it.isObserved && it.outcome && "error" in it.outcome);
      // A failure that nothing has awaited would go unnoticed. Encoding it throws its message.
      if (lost) encode({ "context.attach": lost });
      if (images.size) payload = await this.#attachImages(payload, images, name !== undefined);
    } catch (error) {
      // Nothing will end the streams that `run` has left open.
      const open = this.#attached.filter(({ stream }) => stream && !endsByItself(stream));
      open.forEach(({ stream }) => stream?.destroy?.());
      this.#attached = this.#attached.filter((it) => !open.includes(it));
      if (error instanceof Unusable) [kind, payload] = ["unusable", encode({ message: error.describe() })];
      else if (error instanceof InvalidArguments) [kind, payload] = ["invalid", encode(error.violations)];
      else {
        const completion = error instanceof ModelError ? error.number : null;
        [kind, payload] = ["raised", encode({ ...fault(error), chains: chains(error, redirectsBefore), completion })];
      }
    }
    this.#dropUnsentCompletions();
    // The gateway must know the effects of the nested calls, also of those that `run` has not awaited.
    if (this.#attached.length) await this.#filesEnded();
    while (this.#nested?.all.length) await Promise.all(this.#nested.all.splice(0));
    this.isLive = false;
    // A timer or a global may keep the context, and must not keep this call's credentials with it.
    perCall.forEach((secret) => Reflect.deleteProperty(secrets, secret));
    if (!this.isCancelled) send(kind, this.id, Number((process.hrtime.bigint() - started) / 1000n), payload);
  }

  /** @param {Buffer} data */
  log(data) {
    for (let start = 0; start < data.length; start += LOG_CHUNK_BYTES) {
      send("log", this.id, 0, data.toString("hex", start, start + LOG_CHUNK_BYTES));
    }
  }

  /** @param {{number: number, envelope: unknown}} reply */
  receiveReply({ number, envelope }) {
    if (this.isCancelled || !this.#nested) return;
    this.#nested.waiting.get(number)?.(envelope);
    this.#nested.waiting.delete(number);
    const next = this.#nested.unsent.shift();
    if (next) send(...next);
  }

  cancel() {
    [this.isCancelled, this.isLive] = [true, false];
    this.#nested?.waiting.forEach((resolve) => resolve({ success: false, data: null, error: TIMED_OUT, meta: {} }));
    this.#controller().abort(new DOMException("The call has timed out.", "TimeoutError"));
  }

  /** Few calls ask for the signal, and making one is slow. */
  #controller() {
    return (this.#abort ??= new AbortController());
  }

  /**
   * @param {unknown} skill
   * @param {unknown} args
   * @returns {Promise<unknown>}
   */
  #callSkill(skill, args = {}) {
    // The arguments may hold a file that was not awaited.
    const files = this.#attached.length ? pendingIn(args) : [];
    const ask = async () => this.#ask("call", { skill, arguments: args });
    return files.length ? Promise.all(files.map((file) => file.ended)).then(ask) : ask();
  }

  /**
   * @param {unknown} prompt
   * @param {any} [schema]
   * @param {unknown} [model]
   * @returns {Promise<unknown>}
   */
  #complete(prompt, schema = null, model = null) {
    const ask = async () => {
      if (typeof prompt !== "string" || typeof (model ?? "") !== "string") {
        throw new TypeError("context.complete takes a prompt as text, and then a schema and a model's name");
      }
      // A schema object such as zod's would pass for a JSON Schema that accepts nearly anything.
      if (schema?.["~standard"] && Object.getPrototypeOf(schema) !== Object.prototype || schema?.safeParse) {
        throw new TypeError("the schema of context.complete must be a JSON Schema, such as z.toJSONSchema() gives");
      }
      // The round trip through bytes replaces half of a surrogate pair, as `slice` may leave one.
      const asked = this.#ask("complete", { prompt: Buffer.from(prompt).toString(), schema, model });
      const number = this.#nestedCount;
      const reply = /** @type {any} */ (await asked);
      if (!reply.success) throw new ModelError(reply.error, number);
      return reply.data;
    };
    const answer = ask();
    // Code may start several and await them in turn, and a failure of a later one must not end the process meanwhile.
    answer.catch(() => {});
    return answer;
  }

  /** Nobody wants them once `run` has ended, and they would cost tokens. */
  #dropUnsentCompletions() {
    if (!this.#nested) return;
    const { waiting, unsent } = this.#nested;
    this.#nested.unsent = unsent.filter(([kind]) => kind !== "complete");
    for (const [, , number] of unsent.filter(([kind]) => kind === "complete")) {
      waiting.get(number)?.({ success: false, error: ENDED });
      waiting.delete(number);
    }
  }

  /**
   * @param {unknown} content
   * @param {unknown} [name]
   * @param {unknown} [mediaType]
   * @returns {Attaching}
   */
  #attach(content, name, mediaType) {
    content = ableToWait(content);
    const store = () => this.outputDir.attach({ content, name, mediaType }, (request) => this.#ask("attach", request));
    const stream = Symbol.asyncIterator in Object(content) ? Object(content) : undefined;
    const earlier = stream ? undefined : this.#attached.findLast((it) => !it.stream);
    const attaching = Object.assign(Attaching.of(Promise.resolve(earlier?.ended).then(store)), { stream });
    this.#attached.push(attaching);
    return attaching;
  }

  /**
   * A report that comes after the call has ended is dropped.
   * @param {unknown} progress
   * @param {unknown} [total]
   * @param {unknown} [message]
   */
  #reportProgress(progress, total, message) {
    if (typeof progress !== "number" || typeof (total ?? 0) !== "number") {
      throw new TypeError("context.progress takes a number, and then a total and a message");
    }
    // The round trip through bytes replaces half of a surrogate pair, which the gateway would refuse.
    const text = message == null ? null : Buffer.from(String(message).slice(0, MAX_PROGRESS_CHARS)).toString();
    if (this.isLive) send("progress", this.id, 0, JSON.stringify({ progress, total, message: text }));
  }

  async #filesEnded() {
    for (const { ended } of this.#attached) await ended;
  }

  /**
   * Attaches the bytes of a result that are images. In a collection's result, their files take their places.
   * The bytes that `run` returns are promised as base64 text, so there the files come beside it, if they can.
   * @param {string} json
   * @param {Set<string>} images Their base64 texts, as `json` has them.
   * @param {boolean} isOfCollection
   * @returns {Promise<string>}
   */
  async #attachImages(json, images, isOfCollection) {
    for (const image of [...images].slice(0, isOfCollection ? undefined : MAX_IMAGES_BESIDE_TEXT)) {
      const file = this.#attach(Buffer.from(image, "base64"));
      await file.ended;
      if (isOfCollection) json = json.split(`"${image}"`).join(encode(file));
    }
    return json;
  }

  /**
   * Sends a message that the gateway answers with an envelope.
   * @param {"call" | "attach" | "complete"} kind
   * @param {object} request
   * @returns {Promise<unknown>}
   */
  #ask(kind, request) {
    if (!this.isLive) throw new Error(`context.${kind} works only until \`run\` returns`);
    const [payload, number] = [encode(request), ++this.#nestedCount];
    const { waiting, unsent, all } = (this.#nested ??= { waiting: new Map(), unsent: [], all: [] });
    const reply = new Promise((resolve) => waiting.set(number, resolve));
    all.push(reply);
    if (waiting.size > MAX_NESTED_CALLS) unsent.push([kind, this.id, number, payload]);
    else send(kind, this.id, number, payload);
    return reply;
  }
}

module.exports = { Call, InvalidArguments, send };
