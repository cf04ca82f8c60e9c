"""Keep-alive connections that send one POST, and the next only when the input ends."""

import http.client
import socket
import ssl
import sys

scheme, host, *ports = sys.argv[1:]
tls = ssl.create_default_context(cafile="ca.pem")


def connect(port):
    connection = http.client.HTTPConnection(host)
    connection.auto_open = False
    connection.sock = socket.create_connection(("127.0.0.1", port), timeout=60)
    if scheme == "https":
        connection.sock = tls.wrap_socket(connection.sock, server_hostname=host)
    return connection


def post(port, connection):
    try:
        connection.request("POST", "/", b"order=1")
        response = connection.getresponse()
        body = response.read().decode()
        outcome = f"ok {body}" if response.status == 200 else f"failed {response.status}"
    except (OSError, http.client.HTTPException) as error:
        outcome = f"failed {error!r}"
    print(port, outcome, flush=True)


connections = {port: connect(port) for port in ports}
for port, connection in connections.items():
    post(port, connection)
sys.stdin.read()
for port, connection in connections.items():
    post(port, connection)
