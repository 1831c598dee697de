"""A network namespace with loopback alone, for programs that announce themselves or need an address."""

import fcntl
import os
import socket
import struct
import sys

from tests.lab.processes import CommandError, run

# The kept capabilities let the program bring loopback up, and hold only in the new namespaces.
UNSHARE = ("unshare", "--net", "--map-current-user", "--keep-caps")
ADDRESS = "192.0.2.1"  # for an EndpointSlice, in which the API server refuses 127.0.0.1
_INSIDE = "BENCHMARK_IN_NAMESPACE"
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1


def require_loopback_only() -> None:
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise SystemExit(f"refusing to go on: loopback must be the only interface, but found {others[0]}")


def isolate() -> None:
    """Starts this program again in a new namespace, and returns only there. Download what it needs first."""
    if _INSIDE not in os.environ:
        try:
            run([*UNSHARE, "true"])
        except (CommandError, FileNotFoundError) as error:
            raise SystemExit(f"cannot make a network namespace: {error}") from None
        os.execvpe(UNSHARE[0], [*UNSHARE, sys.executable, *sys.orig_argv[1:]], {**os.environ, _INSIDE: "1"})
    require_loopback_only()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def add_address() -> None:
    """Gives the namespace's loopback `ADDRESS` as well. Call it after `isolate`."""
    require_loopback_only()
    with socket.socket() as handle:
        request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(ADDRESS))
        fcntl.ioctl(handle, _SIOCSIFADDR, request)
