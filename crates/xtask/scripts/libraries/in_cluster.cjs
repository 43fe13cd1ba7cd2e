// @ts-check
// Node.js libraries that use scripts and pub/sub, against a cluster. Its argument is one node's address.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const { createServer } = require("node:http");
const { createAdapter, createShardedAdapter } = require("@socket.io/redis-adapter");
const { Queue, QueueEvents, Worker } = require("bullmq");
const { Cluster } = require("ioredis");
const { RateLimiterRedis } = require("rate-limiter-flexible");
const Redlock = require("redlock");
const { Server } = require("socket.io");
const { io } = require("socket.io-client");

const [host, port] = process.argv[2].split(":");
const connect = () => new Cluster([{ host, port: Number(port) }], { shardedSubscribers: true });
/** @type {<T>(count: number, each: (number: number) => Promise<T>) => Promise<T[]>} */
const times = (count, each) => Promise.all(Array.from({ length: count }, (_, number) => each(number)));

/** @returns {Promise<void>} */
async function redlock() {
  const client = connect();
  const locks = new Redlock([/** @type {any} */ (client)], { retryCount: -1, retryDelay: 10 });
  await times(20, async () => {
    const lock = await (await locks.lock("redlock", 60_000)).extend(60_000);
    await client.set("redlocked", Number(await client.get("redlocked")) + 1);
    await lock.unlock();
  });
  assert.equal(await client.get("redlocked"), "20");
}

/** @returns {Promise<void>} */
async function rateLimiterFlexible() {
  const limiter = new RateLimiterRedis({ storeClient: connect(), points: 10, duration: 3600 });
  const allowed = await times(50, () => limiter.consume("user").then(() => true, (refusal) => {
    assert.ok(!(refusal instanceof Error), refusal);
    return false;
  }));
  assert.equal(allowed.filter(Boolean).length, 10);
}

/** @returns {Promise<void>} */
async function bullmq() {
  const options = () => ({ connection: /** @type {any} */ (connect()) });
  const queue = new Queue("{jobs}", options());
  const events = new QueueEvents("{jobs}", options());
  await events.waitUntilReady();
  /** @param {import("bullmq").Job<number>} job */
  const double = async (job) => {
    assert.ok(job.data % 5 !== 0 || job.attemptsMade > 0, "it fails the first time");
    return 2 * job.data;
  };
  await new Worker("{jobs}", double, { ...options(), concurrency: 4 }).waitUntilReady();
  await times(40, async (number) => {
    const job = await queue.add("double", number, { attempts: 2, delay: (number % 3) * 100, priority: number % 4 });
    assert.equal(await job.waitUntilFinished(events), 2 * number);
  });
}

/** @returns {Promise<void>} */
async function socketIo() {
  for (const adapter of [createAdapter, createShardedAdapter]) {
    const servers = await times(2, async () => {
      const http = createServer().listen(0, "127.0.0.1");
      await once(http, "listening");
      const { port } = /** @type {import("node:net").AddressInfo} */ (http.address());
      return { port, server: new Server(http, { adapter: adapter(connect(), connect()) }) };
    });
    const client = io(`http://127.0.0.1:${servers[0].port}`);
    // Nothing says when an adapter has subscribed.
    const greeting = setInterval(() => servers[1].server.emit("greeting", "hello"), 100);
    assert.equal(await new Promise((resolve) => client.once("greeting", resolve)), "hello");
    clearInterval(greeting);
  }
}

/** @returns {Promise<void>} */
async function main() {
  for (const check of [redlock, rateLimiterFlexible, bullmq, socketIo]) {
    await check();
    console.log(`${check.name} works`);
  }
  process.exit(0);
}

main().catch((/** @type {unknown} */ error) => {
  console.error(error);
  process.exit(1);
});
