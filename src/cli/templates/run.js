/**
 * `params` is already valid. Return any JSON value, or throw with a message that a model can act on.
 * @param {{name: string}} params
 * @param {Record<string, unknown>} context
 */
exports.run = async (params, context) => ({ greeting: `Hello, ${params.name}!` });
