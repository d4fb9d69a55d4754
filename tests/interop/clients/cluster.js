// Drives the cluster client of ioredis or node-redis, with default settings, from the one port given.
const assert = require("node:assert/strict");

const [library, port] = [process.argv[2], Number(process.argv[3])];
const COUNT = "return redis.call('incrby', KEYS[1], ARGV[1])";
const KEYS = Array.from({ length: 300 }, (_, number) => `key:${number}`);

async function fill(client) {
  await Promise.all(KEYS.map((key) => client.set(key, key)));
  assert.deepEqual(await Promise.all(KEYS.map((key) => client.get(key))), KEYS);
}

async function ioredis() {
  const client = new (require("ioredis").Cluster)([{ host: "127.0.0.1", port }]);
  await fill(client);
  assert.equal(client.nodes("master").length, 3);
  await client.mset("{a}1", "x", "{a}2", "y");
  assert.deepEqual(await client.mget("{a}1", "{a}2"), ["x", "y"]);
  assert.deepEqual(await client.multi().incr("n").ttl("n").exec(), [[null, 1], [null, -1]]);
  client.defineCommand("count", { numberOfKeys: 1, lua: COUNT });
  assert.deepEqual([await client.count("n", 2), await client.count("m", 2)], [3, 2]);
  await assert.rejects(client.mget("key:1", "key:2"), /CROSSSLOT/);
  await client.quit();
}

async function nodeRedis() {
  const client = require("redis").createCluster({ rootNodes: [{ url: `redis://127.0.0.1:${port}` }] });
  await client.connect();
  await fill(client);
  assert.equal(client.masters.length, 3);
  await client.mSet({ "{a}1": "x", "{a}2": "y" });
  assert.deepEqual(await client.mGet(["{a}1", "{a}2"]), ["x", "y"]);
  assert.deepEqual(await client.multi().incr("n").ttl("n").exec(), [1, -1]);
  assert.equal(await client.eval(COUNT, { keys: ["n"], arguments: ["2"] }), 3);
  await assert.rejects(client.rename("key:1", "key:2"), /CROSSSLOT/);
  await client.close();
}

({ ioredis, "node-redis": nodeRedis })[library]().then(() => console.log("done"));
