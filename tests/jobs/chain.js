// A chain of keys, each passed through the thread pool, a worker thread and a timer.
const { pbkdf2 } = require("crypto");
const { once } = require("events");
const { readFileSync } = require("fs");
const { setTimeout: sleep } = require("timers/promises");
const { promisify } = require("util");
const { Worker, isMainThread, parentPort } = require("worker_threads");

async function main() {
  const worker = new Worker(__filename);
  let key = "start";
  for (let link = 0; link < 100; link++) {
    worker.postMessage((await promisify(pbkdf2)(key, "salt", 10000, 16, "sha256")).toString("hex"));
    [key] = await once(worker, "message");
    await sleep(10);
    console.log(link, key);
  }
  readFileSync(0);
  await worker.terminate();
}

if (isMainThread) {
  main();
} else {
  const seen = [];
  parentPort.on("message", (key) => {
    seen.push(key);
    parentPort.postMessage(key + seen.sort()[seen.length >> 1]);
  });
}
