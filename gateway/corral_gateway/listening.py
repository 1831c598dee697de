"""`python -m corral_gateway.listening PORT` exits with 0 if 127.0.0.1 accepts on that port.

It is the sidecar's startup probe, as the kubelet's own probes cannot reach a Pod's loopback.
"""

import socket
import sys


def main(words: list[str]) -> str | None:
    if len(words) != 1 or not words[0].isdecimal() or not 0 < int(words[0]) < 65536:
        return "usage: python -m corral_gateway.listening PORT"
    try:
        socket.create_connection(("127.0.0.1", int(words[0])), timeout=1).close()
    except OSError as error:
        return f"127.0.0.1:{words[0]}: {error}"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
