"""Upstream tokens and client keys, read from labelled Secrets. No message holds a value."""

import base64
import re
from collections.abc import Mapping

from corral_pool.compiler_index import Index, Manifest, Refused, labels_of, name_of, section, unresolved
from corral_pool.resources import KEY_SECRET, SECRET_LABEL, UPSTREAM_SECRET, SecretRef
from corral_pool.resources_errors import unknown_field
from corral_pool.snapshot import Key, hash_key
from corral_pool.verdicts import Problem

_KEY_FIELDS = ("key", "admin")
_LONGEST_CREDENTIAL = 8000  # with its header's name, inside the 8 KiB line that proxies allow
_ENTRY_NAME = re.compile(r"[\w.-]{1,253}", re.ASCII)


class _BadValue(ValueError):
    """Finishes a sentence that starts with the entry's name."""


def is_upstream(secret: Manifest) -> bool:
    return bool(labels_of(secret)[SECRET_LABEL] == UPSTREAM_SECRET)


def upstream_token(reference: SecretRef, index: Index) -> str:
    field, name = "spec.auth.secretRef", reference.name
    copies = index.copies("Secret", name)
    if len(copies) > 1:
        raise unresolved("InvalidSecret", f"{field}.name", f"Secret {name} is defined more than once")
    if not copies or not is_upstream(copies[0]):
        message = f"there is no Secret {name} with the label {SECRET_LABEL}={UPSTREAM_SECRET}"
        raise unresolved("SecretNotFound", f"{field}.name", message)
    try:
        return _credential(copies[0], reference.key)
    except _BadValue as error:
        message = f"entry {reference.key} of Secret {name} {error}"
        raise unresolved("InvalidSecret", f"{field}.key", message) from None


def client_key(secret: Manifest) -> Key:
    if labels_of(secret)[SECRET_LABEL] != KEY_SECRET:
        message = f"{SECRET_LABEL} must be {KEY_SECRET} or {UPSTREAM_SECRET}"
        raise Refused(_invalid("metadata.labels", message))
    problems = _unknown_entries(secret)
    key, admin = "", False
    try:
        key = _credential(secret, "key")
    except _BadValue as error:
        problems.append(_invalid(f"{_home(secret, 'key')}.key", str(error)))
    try:
        admin = _switch(secret, "admin")
    except _BadValue as error:
        problems.append(_invalid(f"{_home(secret, 'admin')}.admin", str(error)))
    if problems:
        raise Refused(*problems)
    return Key(name=name_of(secret), sha256=hash_key(key.encode()), admin=admin)


def _invalid(field: str, message: str) -> Problem:
    return Problem("Accepted", "InvalidKey", field, message)


def _unknown_entries(secret: Manifest) -> list[Problem]:
    problems = []
    for home in ("data", "stringData"):
        if not isinstance(secret.get(home), Mapping | None):
            problems.append(_invalid(home, "must be a mapping of fields"))
        for name, value in sorted(section(secret, home).items(), key=lambda entry: str(entry[0])):
            if name in _KEY_FIELDS:
                continue
            # A slip such as {key:value} turns the value into a name, which must not be repeated.
            is_name = value is not None and _ENTRY_NAME.fullmatch(str(name))
            problems.append(_invalid(f"{home}.{name}" if is_name else home, unknown_field(name, _KEY_FIELDS)))
    return problems


def _home(secret: Manifest, entry: str) -> str:
    """Where an entry is, or belongs. As in Kubernetes, stringData wins."""
    in_data = entry in section(secret, "data") or "stringData" not in secret
    return "data" if in_data and entry not in section(secret, "stringData") else "stringData"


def _text(secret: Manifest, entry: str) -> str | None:
    home = _home(secret, entry)
    if entry not in section(secret, home):
        return None
    value = secret[home][entry]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise _BadValue("must be a string; put a number, true or false in quotes")
    if home == "data":
        try:
            value = base64.b64decode(re.sub("[\r\n]", "", value), validate=True).decode("utf-8-sig")
        except ValueError:
            raise _BadValue("is not base64 of UTF-8 text; plain text goes under stringData") from None
    return value.strip(" \t\r\n")


def _credential(secret: Manifest, entry: str) -> str:
    text = _text(secret, entry)
    if not text:
        raise _BadValue("is missing" if text is None else "is empty")
    if len(text) > _LONGEST_CREDENTIAL:
        raise _BadValue(f"is over {_LONGEST_CREDENTIAL} characters, too long for an HTTP header")
    if not (text.isascii() and text.isprintable()):
        raise _BadValue("cannot go in an HTTP header: it must be one line of printable ASCII")
    return text


def _switch(secret: Manifest, entry: str) -> bool:
    text = _text(secret, entry)
    if text is not None and text.lower() not in ("true", "false"):
        raise _BadValue('must be "true" or "false"')
    return text is not None and text.lower() == "true"
