// For each line of input, a path, sends one POST over HTTP/2 and prints its status or its error.

const http2 = require("node:http2");
const readline = require("node:readline");

const [address, host] = process.argv.slice(2);
let session;
let openedAt;

const lines = readline.createInterface({ input: process.stdin });
lines.on("close", () => process.exit());
lines.on("line", (path) => {
  // On HAProxy 2.6 it would stay with its first worker, until that has seen too many reloads.
  if (Date.now() - openedAt > 60_000) session?.close();
  // Node closes a session when it gets GOAWAY.
  if (!session || session.closed || session.destroyed) {
    openedAt = Date.now();
    session = http2.connect(`http://${address}`).on("error", () => {});
  }
  let outcome = "no answer";
  const stream = session.request({ ":method": "POST", ":path": path, ":authority": host });
  stream.on("response", (headers) => {
    outcome = headers[":status"];
  });
  stream.on("error", (error) => {
    outcome = error.message;
  });
  stream.on("close", () => process.stdout.write(`${outcome}\n`));
  stream.setTimeout(90_000, () => stream.destroy(new Error("timed out")));
  stream.resume().end("order=1");
});
