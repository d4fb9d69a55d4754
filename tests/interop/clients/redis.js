// Drives ioredis or node-redis, with default settings, against the port given.
const assert = require("node:assert/strict");

const [library, port] = [process.argv[2], Number(process.argv[3])];
const COUNT = "return redis.call('incrby', KEYS[1], ARGV[1])";

async function ioredis() {
  const client = new (require("ioredis"))(port, "127.0.0.1");
  assert.equal(await client.set("k", "välue", "EX", 100), "OK");
  assert.deepEqual(await client.mget("k", "none"), ["välue", null]);
  assert.deepEqual(await client.multi().incr("n").ttl("n").exec(), [[null, 1], [null, -1]]);
  await client.hset("h", { a: "1" });
  assert.deepEqual({ ...(await client.hgetall("h")) }, { a: "1" });
  client.defineCommand("count", { numberOfKeys: 1, lua: COUNT });
  assert.deepEqual([await client.count("n", 2), await client.count("n", 2)], [3, 5]);
  await assert.rejects(client.incr("k"), /not an integer/);
  await client.quit();
}

async function nodeRedis() {
  const client = await require("redis").createClient({ url: `redis://127.0.0.1:${port}/1` }).connect();
  assert.equal(await client.set("k", "välue", { EX: 100 }), "OK");
  assert.deepEqual(await client.mGet(["k", "none"]), ["välue", null]);
  assert.deepEqual(await client.multi().incr("n").ttl("n").exec(), [1, -1]);
  await client.hSet("h", { a: "1" });
  assert.deepEqual({ ...(await client.hGetAll("h")) }, { a: "1" });
  assert.equal(await client.eval(COUNT, { keys: ["n"], arguments: ["2"] }), 3);
  const keys = [];
  for await (const page of client.scanIterator()) keys.push(...page);
  assert.deepEqual(keys.sort(), ["h", "k", "n"]);
  await client.quit();
}

({ ioredis, "node-redis": nodeRedis })[library]().then(() => console.log("done"));
