"""A small web service with no shutdown handling: SIGTERM kills it in mid-request."""

import os
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # A health check may hang up as soon as it has the status line.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if self.path == "/slow":
            time.sleep(1)
        env = os.environ
        body = (
            f"{env['VERSION']} from {env['TIDEWALL_SERVICE']}/{env['TIDEWALL_SLOT']}"
            f" on {env['TIDEWALL_NODE']}\n"
        ).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", "0")))
        self.do_GET()

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        if self.path != "/healthz":
            super().log_request(code, size)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    address = (os.environ["HOST"], int(os.environ["PORT"]))
    server = Server(address, Handler)
    print(f"{os.environ['VERSION']} listening on {address[0]}:{address[1]}", flush=True)
    server.serve_forever()
