"""A small shop. Its one argument picks the part to run: web, prices, worker, migrate or report."""

import os
import queue
import signal
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Callable

import psycopg2
import redis

VERSION = os.environ.get("VERSION", "0")

# A version runs as many of these as its number says. The version before it must survive each.
MIGRATIONS = [
    "CREATE TABLE IF NOT EXISTS orders"
    " (id bigserial PRIMARY KEY, price int NOT NULL, mailed boolean NOT NULL DEFAULT false)",
    "ALTER TABLE orders ADD COLUMN IF NOT EXISTS currency text",
]

idle_connections: "queue.SimpleQueue[Any]" = queue.SimpleQueue()


def sql(statement: str, *values: object) -> list[tuple[Any, ...]]:
    """Commits one statement. A connection that fails does not return to the pool."""
    try:
        connection = idle_connections.get_nowait()
    except queue.Empty:
        connection = psycopg2.connect(
            host=os.environ["DB_HOST"],
            port=os.environ["DB_PORT"],
            user="postgres",
            password=os.environ["DB_PASSWORD"],
        )
    with connection, connection.cursor() as cursor:
        cursor.execute(statement, values)
        rows: list[tuple[Any, ...]] = cursor.fetchall() if cursor.description else []
    idle_connections.put(connection)
    return rows


def mail_queue() -> "redis.Redis[bytes]":
    return redis.Redis(os.environ["REDIS_HOST"], int(os.environ["REDIS_PORT"]))


def serve(routes: dict[str, Callable[[], str]]) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self) -> None:
            self.rfile.read(int(self.headers.get("content-length", 0)))
            route = routes.get(f"{self.command} {self.path}")
            try:
                status, text = (200, route()) if route else (404, "not found")
            except (OSError, psycopg2.Error, redis.RedisError) as error:
                print(f"{self.path}: {error}", file=sys.stderr)
                status, text = 503, "try again later"
            body = f"{text}\n".encode()
            self.send_response_only(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

    routes["GET /healthz"] = lambda: "ok"
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()


def web() -> None:
    mail = mail_queue()
    quote = f"http://{os.environ['PRICES_HOST']}:{os.environ['PRICES_PORT']}/quote"

    def order() -> str:
        with urllib.request.urlopen(quote, data=b"", timeout=30) as answer:
            price = int(answer.read())
        if int(VERSION) < 2:
            rows = sql("INSERT INTO orders (price) VALUES (%s) RETURNING id", price)
        else:
            statement = "INSERT INTO orders (price, currency) VALUES (%s, %s) RETURNING id"
            rows = sql(statement, price, os.environ["CURRENCY"])
        mail.lpush("to-mail", rows[0][0])
        return str(rows[0][0])

    def orders() -> str:
        return "\n".join(str(id) for (id,) in sql("SELECT id FROM orders ORDER BY id"))

    serve({"GET /": lambda: f"shop {VERSION}", "POST /orders": order, "GET /orders": orders})


def prices() -> None:
    serve({"POST /quote": lambda: "42"})


def worker() -> None:
    stopping, mail = threading.Event(), mail_queue()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    while not stopping.is_set():
        # An order stays in the queue until it is done, so a failure loses none.
        order = mail.lindex("to-mail", -1)
        if order is None:
            stopping.wait(0.1)
            continue
        sql("UPDATE orders SET mailed = true WHERE id = %s", int(order))
        mail.lrem("to-mail", -1, order)


def migrate() -> None:
    for statement in MIGRATIONS[: int(VERSION)]:
        sql(statement)
        print(statement)


def report() -> None:
    [(count, waiting)] = sql("SELECT count(*), count(*) FILTER (WHERE NOT mailed) FROM orders")
    print(f"{count} orders, {waiting} not mailed")


if __name__ == "__main__":
    # The first process of a container gets only the signals that it handles.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    {part.__name__: part for part in (web, prices, worker, migrate, report)}[sys.argv[1]]()
