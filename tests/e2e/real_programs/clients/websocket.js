// Conversations of so many messages, one after another. Only the client may end one.

const { setTimeout: sleep } = require("node:timers/promises");
const { once } = require("node:events");
const WebSocket = require("ws");

const [length, host, ...ports] = process.argv.slice(2);
let isEnding = false;
process.stdin.resume().on("end", () => {
  isEnding = true;
});

async function converse(port) {
  const socket = new WebSocket(`ws://127.0.0.1:${port}/`, { headers: { host } });
  const closed = once(socket, "close");
  const cut = closed.then(([code]) => Promise.reject(new Error(`closed with ${code}`)));
  const next = (event) => Promise.race([once(socket, event), cut]);
  await next("open");
  for (let number = 1, isLast = false; !isLast; number++) {
    isLast = isEnding || number >= Number(length);
    socket.send(String(number));
    const [message] = await next("message");
    const [version, echo] = String(message).split(" ");
    console.log(port, echo === String(number) ? `ok ${version}` : `failed with the echo ${echo}`);
    await sleep(50);
  }
  socket.close();
  await closed;
}

ports.forEach(async (port) => {
  while (!isEnding) {
    await converse(port).catch((error) => {
      console.log(port, "failed", error.message);
      return sleep(50);
    });
  }
});
