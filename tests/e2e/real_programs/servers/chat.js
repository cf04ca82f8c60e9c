// A Node.js server with WebSockets. It has no signal handler, so SIGTERM cuts whatever it holds.

const http = require("node:http");
const { WebSocketServer } = require("ws");

const { HOST, PORT, VERSION } = process.env;
// More than the buffers on the way to a client can take.
const download = Buffer.alloc(32 << 20, "x");

const server = http.createServer((request, response) => {
  request.resume().on("end", () => response.end(request.url === "/download" ? download : VERSION));
});
new WebSocketServer({ server }).on("connection", (socket) => {
  socket.on("message", (message) => socket.send(`${VERSION} ${message}`));
  socket.on("error", console.error);
});
// Closing an idle connection races with the proxy's next request on it.
server.keepAliveTimeout = 0;
server.listen(PORT, HOST);
