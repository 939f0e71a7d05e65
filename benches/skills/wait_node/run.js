const { setTimeout } = require("node:timers/promises");

/** @type {(params: {a: number, b: number}) => Promise<{sum: number}>} */
exports.run = async ({ a, b }) => {
  await setTimeout(100);
  return { sum: a + b };
};
