"""A real Valkey that keeps nothing on disk."""

from pathlib import Path

import valkey

from tests.lab.processes import Process, free_port
from tests.lab.tools import program

PASSWORD = "valkey-test-password"


class Valkey(Process):
    def __init__(self, workdir: Path) -> None:
        self.port = free_port()
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}"
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", PASSWORD]
        super().__init__([program("valkey-server"), *flags], workdir / f"valkey-{self.port}.log", cwd=workdir)

    def client(self) -> valkey.Valkey:
        return valkey.Valkey.from_url(self.url)

    def ready(self) -> bool:
        try:
            with self.client() as client:
                return bool(client.ping())
        except valkey.ValkeyError:
            return False
