"""What `corral serve` prints at start."""

import socket
from urllib.parse import urlsplit

from corral_gateway.app.gateway import Gateway
from corral_gateway.config.settings import is_loopback
from corral_gateway.inventory.servers import LiveServer


def banner(gateway: Gateway, client_socket: socket.socket, admin_socket: socket.socket) -> str:
    access = "a key is required" if gateway.authenticator.keyring.required else "no key is required"
    scheme = "https" if gateway.settings.tls_cert else "http"
    lines = [
        f"Corral is serving. Give clients this URL: {_url(client_socket, scheme)} ({access})",
        f"Status page: {_url(admin_socket)}, metrics: {_url(admin_socket)}/metrics",
    ]
    if gateway.inventory.snapshot is None:
        lines.append("Waiting for the operator's config.")
    for server in gateway.inventory.servers:
        lines += _describe(server)
    return "\n".join(lines)


def _url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _describe(server: LiveServer) -> list[str]:
    url = server.config.url
    if server.health == "up":
        return [f"  up    {url}  version {server.version or 'unknown'}, {len(server.models)} models"]
    lines = [f"  down  {url}  {server.problem}"]
    if server.problem.startswith(("connection refused", "no answer")):
        if is_loopback(urlsplit(url).hostname or ""):
            lines.append("        Is Ollama running? Start it with: ollama serve")
        lines.append("        Ollama listens on loopback by default. From another machine or a container,")
        lines.append("        it is reached only if started with OLLAMA_HOST=0.0.0.0")
    return lines
