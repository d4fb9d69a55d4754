// Drives node-redis's client-side cache or socket.io's adapter against the address given.
const assert = require("node:assert/strict");
const { once } = require("node:events");
const { setTimeout: sleep } = require("node:timers/promises");
const { BasicClientSideCache, createClient } = require("redis");

const url = `redis://${process.argv[3]}`;

async function caching() {
  const cache = new BasicClientSideCache();
  const reader = await createClient({ url, RESP: 3, clientSideCache: cache }).connect();
  const writer = await createClient({ url }).connect();
  await writer.set("k", "old");
  assert.deepEqual([await reader.get("k"), await reader.get("k")], ["old", "old"]);
  assert.equal(cache.stats().hitCount, 1);
  await writer.set("k", "new");
  while ((await reader.get("k")) !== "new") await sleep(5);
  await writer.pExpire("k", 100);
  while ((await reader.get("k")) !== null) await sleep(5);
  await writer.set("k", "again");
  while ((await reader.get("k")) !== "again") await sleep(5);
  await writer.flushAll();
  while ((await reader.get("k")) !== null) await sleep(5);
}

// Two servers with one browser each. What either server does reaches the other's browser.
async function sockets(makeAdapter) {
  async function serve() {
    const [publisher, subscriber] = await Promise.all([0, 1].map(() => createClient({ url }).connect()));
    const http = require("node:http").createServer().listen(0, "127.0.0.1");
    const server = new (require("socket.io").Server)(http, { adapter: makeAdapter(publisher, subscriber) });
    await once(http, "listening");
    const browser = require("socket.io-client").io(`http://127.0.0.1:${http.address().port}`);
    await once(browser, "connect");
    await subscriber.ping();
    return [server, browser, subscriber];
  }
  const [[one, near], [other, far, subscriber]] = [await serve(), await serve()];
  const heard = Promise.all([once(near, "news"), once(far, "news")]);
  one.emit("news", "välue");
  assert.deepEqual(await heard, [["välue"], ["välue"]]);
  other.sockets.sockets.get(far.id).join("room");
  await sleep(0).then(() => subscriber.ping());
  assert.deepEqual((await one.in("room").fetchSockets()).map((socket) => socket.id), [far.id]);
  far.on("question", (bytes, answer) => answer(bytes.length));
  assert.deepEqual(await one.to("room").timeout(30000).emitWithAck("question", Buffer.alloc(70000)), [70000]);
}

const adapters = () => require("@socket.io/redis-adapter");
const parts = {
  caching,
  adapter: () => sockets(adapters().createAdapter),
  "sharded-adapter": () => sockets(adapters().createShardedAdapter),
};
parts[process.argv[2]]().then(() => process.stdout.write("done\n", () => process.exit()));
