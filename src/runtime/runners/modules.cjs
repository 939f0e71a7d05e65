// Lets ES modules import a skill's installed packages. They ignore NODE_PATH, and `node_modules` cannot be put beside
// them, because the snapshot is immutable.
// @ts-check
"use strict";

const modules = require("node:module");
const { pathToFileURL } = require("node:url");
const { isMainThread } = require("node:worker_threads");

/**
 * Resolves as Node does, and failing that as if from beside the installed `node_modules`.
 * @param {string} specifier
 * @param {object} context
 * @param {(specifier: string, context: object) => Promise<unknown>} next
 * @returns {Promise<unknown>}
 */
exports.resolve = async (specifier, context, next) => {
  try {
    return await next(specifier, context);
  } catch (error) {
    if (/^[./#]/.test(specifier)) throw error;
    const parentURL = pathToFileURL(String(process.env.NODE_PATH)).href;
    return next(specifier, { ...context, parentURL }).catch(() => Promise.reject(error));
  }
};

if (isMainThread) modules.register?.(pathToFileURL(__filename));
