"""gRPC calls, one after another or as one long stream, with even transparent retries off."""

import os
import sys
import threading
import time
from pathlib import Path

import grpc

method, scheme, host, *ports = sys.argv[1:]
is_ending = threading.Event()


def connect(port):
    options = [
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.default_authority", host),
    ]
    if scheme == "http":
        return grpc.insecure_channel(f"127.0.0.1:{port}", options)
    trust = grpc.ssl_channel_credentials(Path("ca.pem").read_bytes())
    options.append(("grpc.ssl_target_name_override", host))
    return grpc.secure_channel(f"127.0.0.1:{port}", trust, options)


def messages():
    while not is_ending.wait(0.05):
        yield b"hello"
    yield b"goodbye"


def answers(channel):
    if method == "Chat":
        return channel.stream_stream("/test.Greeter/Chat")(messages())
    return [channel.unary_unary("/test.Greeter/Greet")(b"hello", timeout=60)]


def client(port):
    def report(outcome):
        os.write(1, f"{port} {outcome}\n".encode())

    with connect(port) as channel:
        while not is_ending.is_set():
            try:
                for answer in answers(channel):
                    report(f"ok {answer.decode()}")
            except grpc.RpcError as error:
                report(f"failed {error.code()} {error.details()!r}")
            time.sleep(0.08)


for port in ports:
    threading.Thread(target=client, args=[port]).start()
sys.stdin.read()
is_ending.set()
