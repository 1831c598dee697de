"""Where the database is: an SQLite file or a PostgreSQL URL."""

import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from corral_gateway.config.settings import CannotStart


def locate(text: str | None) -> Path | str:
    """The file or the URL that `text` names. No error repeats it, since it may hold a password."""
    text = (text or "").strip()
    if not text:
        return _data_folder() / "corral" / "sessions.db"
    if text.startswith(("postgresql://", "postgres://")):
        return _checked(text)
    path = text.removeprefix("sqlite:///")
    if (
        not path
        or path.startswith("sqlite:")
        or any(mark in path for mark in ("://", ":memory:", "?", "password="))
    ):
        raise CannotStart("a database must be postgresql://USER:PASSWORD@HOST/NAME, sqlite:///FILE or a file")
    return Path(path).expanduser().absolute()


def _checked(url: str) -> str:
    # Otherwise the rest of the password would be taken for the host, and shown in errors.
    if url.count("@") > 1:
        raise CannotStart("in the database's URL, write each @ of the user or the password as %40")
    try:
        urlsplit("//" + url.partition("://")[2].rpartition("@")[2]).port  # noqa: B018
    except ValueError:
        raise CannotStart("the database's URL has no valid host and port") from None
    return url


def _data_folder() -> Path:
    if (folder := Path(os.environ.get("XDG_DATA_HOME", ""))).is_absolute():
        return folder
    usual = {"darwin": "Library/Application Support", "win32": "AppData/Local"}
    return Path.home() / usual.get(sys.platform, ".local/share")
