"""A real PostgreSQL on loopback. `with` makes and starts one; `start()` brings it back after `crash()`."""

import os
import secrets
import shutil
import signal
from pathlib import Path
from tempfile import mkdtemp
from typing import Self

import psycopg

from tests.lab.processes import Process, free_port, run
from tests.lab.tools import install, install_copy

_NOBODY = 65534


class Postgres(Process):
    def __init__(self, workdir: Path) -> None:
        self.port = free_port()
        self.password = secrets.token_hex(8)
        super().__init__(["postgres"], workdir / f"postgres-{self.port}.log")

    def __enter__(self) -> Self:
        # PostgreSQL refuses to run as root, and another user may not get into root's folders.
        self.cwd = home = Path(mkdtemp(prefix="corral-postgres-"))
        try:
            programs, user = install("postgresql"), []
            if os.geteuid() == 0:
                os.chown(home, _NOBODY, _NOBODY)
                programs = install_copy("postgresql", home / "programs")
                user = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
            data, password = home / "data", home / "password"
            password.write_text(self.password)
            password.chmod(0o644)
            options = ["-U", "corral", "-A", "password", f"--pwfile={password}", "-E", "UTF8", "--no-locale"]
            run([*user, programs / "bin/initdb", "-D", data, "--no-sync", *options], cwd=home)
            listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
            self.command = [*user, str(programs / "bin/postgres"), "-D", str(data), *listen]
            return self.start()
        except BaseException:
            shutil.rmtree(home)
            raise

    def __exit__(self, *_: object) -> None:
        self.crash()
        shutil.rmtree(self.cwd)

    def ready(self) -> bool:
        try:
            psycopg.connect(self.url("postgres"), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def crash(self) -> None:
        """Ends every process at once with nothing saved, so the next start recovers from the log."""
        if self.running:
            os.kill(self.pid, signal.SIGQUIT)
            self.wait()
        self.kill()

    def url(self, database: str) -> str:
        return f"postgresql://corral:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        """The URL of an empty one."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
