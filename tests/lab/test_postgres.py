import os
from pathlib import Path

import psycopg
import pytest

from tests.lab import tools
from tests.lab.postgres import Postgres


@pytest.mark.skipif(os.geteuid() != 0, reason="only root hands the server to another user")
def test_under_root_the_server_needs_nothing_in_the_checkout(tmp_path):
    """The checkout may be in a folder that is closed to the server's user, such as root's home."""
    with Postgres(tmp_path) as server, psycopg.connect(server.url("postgres")) as connection:
        folders = dict(connection.execute("SELECT name, setting FROM pg_config WHERE name LIKE '%DIR'"))
        assert Path(folders["SHAREDIR"]).is_relative_to(server.cwd)
        assert str(tools.TOOLS).encode() not in Path(folders["BINDIR"], "postgres").read_bytes()
        connection.execute("SET TIME ZONE 'Asia/Tokyo'")
