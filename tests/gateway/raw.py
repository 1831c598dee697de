"""Clients on a bare socket, for what a well-behaved HTTP library would not do."""

import json
import socket
import struct
from http.client import HTTPResponse


def head(path, length, headers=None, method="POST"):
    fields = {"Host": "localhost", "Content-Length": length, **(headers or {})}
    lines = [
        f"{method} {path} HTTP/1.1",
        *(f"{name}: {value}" for name, value in fields.items() if value is not None),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=30)


def send(port, path, body, headers=None, method="POST"):
    """Returns the connection, with the reply unread."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = connect(port)
    connection.sendall(head(path, len(body), headers, method) + body)
    return connection


def read_reply(connection):
    """The status and the body."""
    with HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.read()


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
