"""Where the database is: an SQLite file or a PostgreSQL URL."""

import os
import sys
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from corral_gateway.config.settings import CannotStart

# The options of libpq that choose a database or its tables.
_PLACE_OPTIONS = ("host", "hostaddr", "port", "dbname", "user", "service", "options")


def locate(text: str | None) -> Path | str:
    """The file or the URL that `text` names. No error repeats it, since it may hold a password."""
    text = (text or "").strip()
    if not text:
        return own_folder() / "sessions.db"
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


def identity(text: str | None) -> str:
    """What tells the database that `text` names from any other. A new password leaves it as it is."""
    if isinstance(place := locate(text), Path):
        return str(place)
    login, _, rest = place.partition("://")[2].rpartition("@")
    address, _, query = rest.partition("?")
    options = sorted(option for option in parse_qsl(query) if option[0] in _PLACE_OPTIONS)
    return f"{login.partition(':')[0]}@{address}?{options}"


def _checked(url: str) -> str:
    # Otherwise the rest of the password would be taken for the host, and shown in errors.
    if url.count("@") > 1:
        raise CannotStart("in the database's URL, write each @ of the user or the password as %40")
    try:
        urlsplit("//" + url.partition("://")[2].rpartition("@")[2]).port  # noqa: B018
    except ValueError:
        raise CannotStart("the database's URL has no valid host and port") from None
    return url


def own_folder() -> Path:
    """Corral's folder within the user's data folder."""
    if (folder := Path(os.environ.get("XDG_DATA_HOME", ""))).is_absolute():
        return folder / "corral"
    usual = {"darwin": "Library/Application Support", "win32": "AppData/Local"}
    try:
        return Path.home() / usual.get(sys.platform, ".local/share") / "corral"
    except RuntimeError:
        raise CannotStart("this user has no home folder: set XDG_DATA_HOME or --database") from None
