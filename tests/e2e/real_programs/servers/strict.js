// A Node.js server that speaks only HTTP/2, and only for its own host.

const http2 = require("node:http2");

const { HOST, PORT, VERSION } = process.env;

const server = http2.createServer((request, response) => {
  response.statusCode = request.authority.split(":")[0] === "strict.test" ? 200 : 421;
  response.setHeader("content-length", VERSION.length);
  request.resume().on("end", () => response.end(VERSION));
});
server.listen(PORT, HOST);
