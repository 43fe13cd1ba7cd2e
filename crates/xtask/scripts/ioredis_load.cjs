// @ts-check
// Counts through ioredis, at its defaults, until SIGTERM. Any error is a failure.

const { Cluster } = require("ioredis");

const KEYS = 100;

/**
 * @param {string} seed
 * @returns {Promise<void>}
 */
async function main(seed) {
  const stop = new AbortController();
  process.on("SIGTERM", () => stop.abort());
  const [host, port] = seed.split(":");
  const client = new Cluster([{ host, port: Number(port) }]);
  await client.ping();
  console.log("connected");
  let rounds = 0;
  for (; !stop.signal.aborted; rounds++) {
    const key = `node:${rounds % KEYS}`;
    const expected = Math.floor(rounds / KEYS) + 1;
    const seen = [await client.incr(key), Number(await client.get(key))];
    if (seen.some((count) => count !== expected)) {
      throw new Error(`${key} is ${seen} in round ${rounds}`);
    }
  }
  if (rounds < KEYS) {
    throw new Error(`only ${rounds} rounds were run`);
  }
  console.log(`ioredis: ${rounds} rounds`);
  client.disconnect();
}

main(process.argv[2]).catch((/** @type {unknown} */ error) => {
  console.error(error);
  process.exit(1);
});
