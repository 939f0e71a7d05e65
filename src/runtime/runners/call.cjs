// One call inside a Node worker: its context, its output, its nested calls and its answer.
// @ts-check
"use strict";

const { writeSync } = require("node:fs");

const { countRedirects } = require("./redirects.cjs");
const { Unusable, chains, encode, fault } = require("./report.cjs");

const TO_GATEWAY = 3;
// `MAX_NESTED_CALLS` in worker/protocol.rs.
const MAX_NESTED_CALLS = 32;
// Twice this, in hexadecimal, is within the length that the gateway accepts for any message.
const LOG_CHUNK_BYTES = 8192;
const TIMED_OUT = { code: "timeout", message: "The call that made this one has timed out.", retryable: false };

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

class Call {
  /** Once this is false, what the call's timers and callbacks still print is dropped. */
  isLive = true;
  isCancelled = false;
  /** @type {AbortController | undefined} */
  #abort;
  /**
   * The nested calls, once there are any. `waiting` resolves those with no reply yet, by their numbers, and those past
   * the limit are in `unsent` too.
   * @type {{waiting: Map<number, (envelope: unknown) => void>, unsent: [number, string][], all: Promise<unknown>[]} | undefined}
   */
  #nested;
  #nestedCount = 0;

  /**
   * @param {string} id
   * @param {"alone" | "read" | "write"} kind
   */
  constructor(id, kind) {
    this.id = id;
    this.kind = kind;
  }

  /**
   * Runs the call, and sends its answer unless it has been cancelled.
   * @param {Run} run
   * @param {{arguments: unknown, context: object, function?: string}} message
   */
  async answer(run, { arguments: params, context, function: name }) {
    const [started, redirectsBefore] = [process.hrtime.bigint(), countRedirects()];
    Object.defineProperty(context, "call", { value: this.#callSkill.bind(this) });
    Object.defineProperty(context, "signal", { get: () => this.#controller().signal });
    let kind, payload;
    try {
      const value = await (name === undefined ? run(params, context) : run(params, context, name));
      [kind, payload] = ["result", encode(value)];
    } catch (error) {
      if (error instanceof Unusable) [kind, payload] = ["unusable", encode({ message: error.describe() })];
      else if (error instanceof InvalidArguments) [kind, payload] = ["invalid", encode(error.violations)];
      else [kind, payload] = ["raised", encode({ ...fault(error), chains: chains(error, redirectsBefore) })];
    }
    // The gateway must know the effects of the nested calls, also of those that `run` has not awaited.
    while (this.#nested?.all.length) await Promise.all(this.#nested.all.splice(0));
    this.isLive = false;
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
    if (next) send("call", this.id, ...next);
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
  async #callSkill(skill, args = {}) {
    if (!this.isLive) throw new Error("context.call works only until `run` returns");
    const [payload, number] = [encode({ skill, arguments: args }), ++this.#nestedCount];
    const { waiting, unsent, all } = (this.#nested ??= { waiting: new Map(), unsent: [], all: [] });
    all.push(new Promise((resolve) => waiting.set(number, resolve)));
    if (waiting.size > MAX_NESTED_CALLS) unsent.push([number, payload]);
    else send("call", this.id, number, payload);
    return all.at(-1);
  }
}

module.exports = { Call, InvalidArguments, send };
