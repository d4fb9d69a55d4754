// Usage: memjs.js HOST:PORT. Prints what each call returned, as JSON.
const memjs = require("memjs");

async function main() {
  const cache = memjs.Client.create(process.argv[2], { timeout: 20, conntimeout: 20 });
  const get = async (key) => (await cache.get(key)).value?.toString() ?? null;
  const count = async () => (await cache.increment("number", 5, { initial: 10 })).value;
  const seen = {
    set: [await cache.set("word", "abc", { expires: 100 }), await get("word")],
    add: await cache.add("word", "x", {}),
    count: [await count(), await count()],
    touch: [await cache.touch("word", 100), await cache.touch("absent", 100)],
    delete: [await cache.delete("word"), await cache.delete("word")],
  };
  await cache.flush();
  seen.flushed = await get("number");
  cache.quit();
  console.log(JSON.stringify(seen));
}

main();
