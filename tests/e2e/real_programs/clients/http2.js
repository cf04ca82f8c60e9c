// POSTs over HTTP/2 and TLS, several at once on each connection. A refused stream is a failure.

const fs = require("node:fs");
const http2 = require("node:http2");
const { setTimeout: sleep } = require("node:timers/promises");

const [host, ...ports] = process.argv.slice(2);
const tls = { servername: host, ca: fs.readFileSync("ca.pem") };
let isEnding = false;
process.stdin.resume().on("end", () => {
  isEnding = true;
});

function post(session) {
  return new Promise((resolve) => {
    const stream = session.request({ ":method": "POST", ":path": "/", ":authority": host });
    let [status, body] = ["no answer", ""];
    stream.on("response", (headers) => {
      status = headers[":status"];
    });
    stream.on("data", (chunk) => {
      body += chunk;
    });
    stream.on("error", (error) => resolve(`failed ${error.message}`));
    stream.on("close", () => resolve(status === 200 && body ? `ok ${body}` : `failed ${status}`));
    stream.end("order=1");
  });
}

async function client(port) {
  let session;
  async function postInTurn() {
    while (!isEnding) {
      // Node closes a session when it gets GOAWAY.
      if (!session || session.closed || session.destroyed) {
        session = http2.connect(`https://127.0.0.1:${port}`, tls);
        session.on("error", (error) => console.log(port, "failed", error.message));
      }
      console.log(port, await post(session));
      await sleep(200 * Math.random());
    }
  }
  await Promise.all([postInTurn(), postInTurn(), postInTurn()]);
  session.close();
}

ports.forEach(client);
