// @ts-check
// Keeps jobs flowing through BullMQ, until SIGTERM. Then each that was accepted must get done. With a number as its
// argument it does that many as fast as it can instead, and prints how many it did in a second.

const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");
const { Redis } = require("ioredis");

const AT_ONCE = 64;
const url = String(process.env.REDIS_URL);
const connection = { url };

/** @returns {Promise<void>} */
async function flow() {
  const stop = new AbortController();
  process.on("SIGTERM", () => stop.abort());
  const [client, queue] = [new Redis(url), new Queue("jobs", { connection })];
  await new Worker("jobs", (job) => client.sadd("done", job.data), { connection }).waitUntilReady();
  let accepted = 0;
  for (; !stop.signal.aborted; accepted++) {
    await queue.add("work", accepted);
    await sleep(100);
  }
  while ((await client.scard("done")) < accepted) {
    await sleep(100);
  }
  console.log(`bullmq: ${accepted} jobs were accepted and done`);
}

/**
 * @param {number} jobs
 * @returns {Promise<void>}
 */
async function measure(jobs) {
  const queue = new Queue("{measured}", { connection, defaultJobOptions: { removeOnComplete: true } });
  const worker = new Worker("{measured}", async () => {}, { connection, concurrency: AT_ONCE });
  await worker.waitUntilReady();
  let [added, done] = [0, 0];
  const finished = new Promise((resolve) => worker.on("completed", () => ++done === jobs && resolve(null)));
  const started = performance.now();
  const add = async () => {
    while (added++ < jobs) {
      await queue.add("work", added);
    }
  };
  await Promise.all([finished, ...Array.from({ length: AT_ONCE }, add)]);
  console.log((1000 * jobs) / (performance.now() - started));
}

(process.argv[2] ? measure(Number(process.argv[2])) : flow()).then(
  () => process.exit(0),
  (/** @type {unknown} */ error) => {
    console.error(error);
    process.exit(1);
  },
);
