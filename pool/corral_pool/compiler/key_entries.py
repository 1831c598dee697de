"""The entries of a key Secret, each with the function that reads it. No message holds a value."""

import contextlib
import math
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from corral_pool.compiler.index import Manifest
from corral_pool.compiler.secrets import BadValue, credential, text_of
from corral_pool.resources import RESERVED_HEADER
from corral_pool.resources.labels import LABEL_NAME, LABEL_NAME_ADVICE
from corral_pool.snapshot import hash_key

NAMESPACE = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
SERVICE_ACCOUNT = re.compile(rf"{NAMESPACE}/(?:\*|[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?)")

_MOST_GLOBS = 256
_GLOB = re.compile(r"[\w./:@+*?-]{1,600}", re.ASCII)
_MOST_PRIORITY = 1000
_MOST_LIMIT = 10**12
_DATE_OR_TIME = re.compile(
    r"\d{4}-\d\d-\d\d(?P<time>[T ]\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:[0-5]\d))?", re.ASCII
)
_YEARS = range(1970, 9999)  # a later one may end in a year that datetime cannot show
_DAY = 86_400
_HEADER_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_CREDENTIAL_HEADER = re.compile(r"(.*[_-])?(authorization|cookie|key|apikey|token|jwt|secret|password)")
# A gateway that forwards drops or writes these, and a request id would be a new person each time.
_UNFIT_HEADER = re.compile(r"origin|proxy-.*|via|x-request-id")


def _globs(secret: Manifest, entry: str) -> tuple[str, ...] | None:
    text = text_of(secret, entry)
    if text is None:
        return None
    if not text:
        raise BadValue("is empty; list the models, or remove the entry to allow them all")
    globs = tuple(glob.strip() for glob in text.split(",", _MOST_GLOBS))
    if len(globs) > _MOST_GLOBS:
        raise BadValue(f"may have at most {_MOST_GLOBS} patterns")
    for number, glob in enumerate(globs, 1):
        if not _GLOB.fullmatch(glob):
            fault = "is not a model name with optional * and ?" if glob else "is empty"
            raise BadValue(f"pattern {number} {fault}; write them as in: chat, qwen3:*")
    return globs


def _switch(secret: Manifest, entry: str) -> bool:
    text = text_of(secret, entry)
    if text is not None and text.lower() not in ("true", "false"):
        raise BadValue('must be "true" or "false"')
    return text is not None and text.lower() == "true"


def _hashed(secret: Manifest, entry: str) -> str:
    return hash_key(credential(secret, entry).encode())


def _number(least: int, most: int, secret: Manifest, entry: str) -> int:
    text = text_of(secret, entry) or ""
    if not (re.fullmatch("-?[0-9]{1,15}", text) and least <= int(text) <= most):
        advice = "; for no limit, remove the entry" if least == 1 else ""
        raise BadValue(f"must be a whole number from {least} to {most}{advice}")
    return int(text)


def _service_account(secret: Manifest, entry: str) -> str:
    text = text_of(secret, entry) or ""
    if not SERVICE_ACCOUNT.fullmatch(text):
        raise BadValue("must be namespace/name or namespace/*, in lower case")
    return text


def _team(secret: Manifest, entry: str) -> str:
    text = text_of(secret, entry) or ""
    if not re.fullmatch(LABEL_NAME, text):
        raise BadValue(f"must be {LABEL_NAME_ADVICE}")
    return text


def _expiry(secret: Manifest, entry: str) -> int:
    """Seconds since 1970. A date lasts to the end of that day in UTC."""
    text = (text_of(secret, entry) or "").upper()
    if found := _DATE_OR_TIME.fullmatch(text):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text if found["time"] else f"{text}T00:00:00Z")
            if moment.year in _YEARS:
                return math.ceil(moment.timestamp()) + (0 if found["time"] else _DAY)
    raise BadValue(
        "must be a date such as 2030-06-30, or a time with its zone such as 2030-06-30T17:00:00Z, "
        f"in the years {_YEARS[0]} to {_YEARS[-1]}"
    )


def _user_header(secret: Manifest, entry: str) -> str:
    name = (text_of(secret, entry) or "").lower()
    if not _HEADER_NAME.fullmatch(name):
        raise BadValue("must be a header's name alone: up to 64 letters, digits, '_' and '-'")
    if _CREDENTIAL_HEADER.fullmatch(name):
        raise BadValue("names a header that carries credentials, which would be stored as people's names")
    if re.match(RESERVED_HEADER, name) or _UNFIT_HEADER.fullmatch(name):
        raise BadValue("names a header that HTTP, the API or Corral itself uses; choose one such as X-User")
    return name


_limit = partial(_number, 1, _MOST_LIMIT)

ENTRIES: dict[str, Callable[[Manifest, str], Any]] = {
    "key": _hashed,
    "previousKey": _hashed,
    "serviceAccount": _service_account,
    "admin": _switch,
    "models": _globs,
    "priority": partial(_number, -_MOST_PRIORITY, _MOST_PRIORITY),
    "maxConcurrent": _limit,
    "requestsPerMinute": _limit,
    "tokensPerMinute": _limit,
    "tokensPerDay": _limit,
    "tokensPerMonth": _limit,
    "expires": _expiry,
    "team": _team,
    "userHeader": _user_header,
    "userTokensPerDay": _limit,
    "userTokensPerMonth": _limit,
}
