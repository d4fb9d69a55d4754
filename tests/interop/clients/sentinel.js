// Writes through ioredis's Sentinel client until its input ends. For each write that succeeds it prints the key's
// number, how many replicas WAIT confirmed, and the Unix time at which the write began.

const Redis = require("ioredis");

const sentinels = process.argv.slice(2).map((port) => ({ host: "127.0.0.1", port: Number(port) }));
// A WAIT that was sent again by itself, to another primary, would confirm nothing.
const redis = new Redis({
  sentinels,
  name: "cache",
  maxRetriesPerRequest: 0,
  commandTimeout: 1000,
  retryStrategy: () => 50,
  sentinelRetryStrategy: () => 50,
  reconnectOnError: (error) => error.message.startsWith("READONLY"),
});
redis.on("error", () => {});
process.stdin.on("end", () => process.exit(0)).resume();

(async () => {
  for (let number = 0; ; number++) {
    const began = Date.now() / 1000;
    const [[failure], [, replicas]] = await redis.pipeline().set(`ioredis:${number}`, number).wait(2, 50).exec();
    if (!failure) console.log(number, replicas ?? 0, began);
    await new Promise((resolve) => setTimeout(resolve, failure ? 20 : 2));
  }
})();
