#!/usr/bin/python3
"""A service that says its name to whoever calls, at every address, and calls others when it is asked to.

With arguments it makes those calls itself, and fails unless each gives what follows its `=`.
"""

import os
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

NAME = os.environ.get("TIDEWALL_SERVICE", "stranger")
heard = set()
held = []


def address_of(target, kind):
    host, port = target.rsplit(":", 1)
    family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=kind)[0]
    return family, address


def connect(target, patience):
    family, address = address_of(target, socket.SOCK_STREAM)
    stream = socket.socket(family)
    stream.settimeout(patience)
    stream.connect(address)
    return stream


def ask_name(stream):
    stream.sendall(b"name\n")
    return stream.recv(100).decode().strip() or "closed"


def call(target, patience):
    """The target is `HOST:PORT`, with `/udp` for a datagram or `/open` to say nothing, or else `held`."""
    target, _, way = target.partition("/")
    try:
        if target == "held":
            return ask_name(held[-1])
        if way == "udp":
            family, address = address_of(target, socket.SOCK_DGRAM)
            with socket.socket(family, socket.SOCK_DGRAM) as datagrams:
                datagrams.settimeout(patience)
                datagrams.sendto(NAME.encode(), address)
                return datagrams.recv(100).decode()
        with connect(target, patience) as stream:
            return "open" if way == "open" else ask_name(stream)
    except TimeoutError:
        return "silent"
    except (ConnectionError, PermissionError):
        return "refused"
    except OSError as error:
        return type(error).__name__ + str(error.errno)


def forge(source, target, text):
    _, (host, port) = address_of(target, socket.SOCK_DGRAM)
    datagram = struct.pack("!4H", 9, port, 8 + len(text), 0) + text.encode()
    # The kernel fills in the length and the checksum.
    head = struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_UDP)
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        raw.sendto(head + socket.inet_aton(source) + socket.inet_aton(host) + datagram, (host, 0))


def answer(verb, *words):
    if verb == "call":
        with ThreadPoolExecutor(len(words)) as pool:
            return " ".join(pool.map(lambda it: call(it, float(words[0])), words[1:]))
    if verb == "find":
        return socket.gethostbyname(words[0])
    if verb == "env":
        return os.environ[words[0]]
    if verb == "heard":
        return " ".join(sorted(heard))
    if verb == "hold":
        held.append(connect(words[0], 10))
    if verb == "forge":
        forge(*words)
    return NAME


def serve(stream):
    with stream, stream.makefile() as lines:
        for line in lines:
            stream.sendall(answer(*line.split()).encode() + b"\n")


def echo(datagrams):
    while True:
        text, sender = datagrams.recvfrom(100)
        heard.add(text.decode())
        try:
            datagrams.sendto(NAME.encode(), sender)
        except OSError:
            pass


def listen():
    if port := os.environ.get("PORT_ECHO"):
        # An answer must come from the address that was called, which only the first can be sure of.
        for family, host in (socket.AF_INET, os.environ["HOST"]), (socket.AF_INET6, "::"):
            datagrams = socket.socket(family, socket.SOCK_DGRAM)
            datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            datagrams.bind((host, int(port)))
            threading.Thread(target=echo, args=[datagrams], daemon=True).start()
    everywhere = ("::", int(os.environ["PORT"]))
    server = socket.create_server(everywhere, family=socket.AF_INET6, dualstack_ipv6=True)
    while True:
        threading.Thread(target=serve, args=[server.accept()[0]], daemon=True).start()


if len(sys.argv) == 1:
    listen()
for argument in sys.argv[1:]:
    called, expected = argument.split("=")
    if (got := call(called, 30)) != expected:
        sys.exit(f"{called} gives {got}")
