"""Upstream tokens, CAs and client keys, read from labelled Secrets. No message holds a value."""

import base64
import re
import ssl
from collections.abc import Callable, Mapping

from corral_pool.compiler_index import Index, Manifest, Refused, labels_of, name_of, section, unresolved
from corral_pool.resources import KEY_SECRET, SECRET_LABEL, UPSTREAM_SECRET, SecretRef
from corral_pool.resources_errors import unknown_field
from corral_pool.snapshot import Key, hash_key
from corral_pool.verdicts import Problem

_KEY_FIELDS = ("key", "admin", "models")
_LONGEST_CREDENTIAL = 8000  # with its header's name, inside the 8 KiB line that proxies allow
_ENTRY_NAME = re.compile(r"[\w.-]{1,253}", re.ASCII)
_LONGEST_CA = 64 * 1024  # each endpoint's copy is in the snapshot, which must fit in one Secret
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----", re.ASCII)
_MOST_GLOBS = 256
_GLOB = re.compile(r"[\w./:@+*?-]{1,600}", re.ASCII)


class _BadValue(ValueError):
    """Finishes a sentence that starts with the entry's name."""


def is_upstream(secret: Manifest) -> bool:
    return bool(labels_of(secret)[SECRET_LABEL] == UPSTREAM_SECRET)


def upstream_token(reference: SecretRef, index: Index, field: str = "spec.auth.secretRef") -> str:
    return _upstream_entry(field, reference, index, _credential)


def upstream_ca(reference: SecretRef, index: Index) -> str:
    return _upstream_entry("spec.tls.caSecretRef", reference, index, _certificates)


def _upstream_entry(
    field: str, reference: SecretRef, index: Index, read: Callable[[Manifest, str], str]
) -> str:
    name = reference.name
    copies = index.copies("Secret", name)
    if len(copies) > 1:
        raise unresolved("InvalidSecret", f"{field}.name", f"Secret {name} is defined more than once")
    if not copies or not is_upstream(copies[0]):
        message = f"there is no Secret {name} with the label {SECRET_LABEL}={UPSTREAM_SECRET}"
        raise unresolved("SecretNotFound", f"{field}.name", message)
    try:
        return read(copies[0], reference.key)
    except _BadValue as error:
        message = f"entry {reference.key} of Secret {name} {error}"
        raise unresolved("InvalidSecret", f"{field}.key", message) from None


def client_key(secret: Manifest) -> Key:
    if labels_of(secret)[SECRET_LABEL] != KEY_SECRET:
        message = f"{SECRET_LABEL} must be {KEY_SECRET} or {UPSTREAM_SECRET}"
        raise Refused(_invalid("metadata.labels", message))
    problems = _unknown_entries(secret)
    key, admin, models = "", False, None
    try:
        key = _credential(secret, "key")
    except _BadValue as error:
        problems.append(_invalid(f"{_home(secret, 'key')}.key", str(error)))
    try:
        admin = _switch(secret, "admin")
    except _BadValue as error:
        problems.append(_invalid(f"{_home(secret, 'admin')}.admin", str(error)))
    try:
        models = _globs(secret, "models")
    except _BadValue as error:
        problems.append(_invalid(f"{_home(secret, 'models')}.models", str(error)))
    if problems:
        raise Refused(*problems)
    return Key(name=name_of(secret), sha256=hash_key(key.encode()), admin=admin, models=models)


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


def _required(secret: Manifest, entry: str) -> str:
    text = _text(secret, entry)
    if not text:
        raise _BadValue("is missing" if text is None else "is empty")
    return text


def _certificates(secret: Manifest, entry: str) -> str:
    """Without what stands between them: `ssl` refuses non-ASCII comments, and a private key must stay."""
    text = _required(secret, entry)
    if len(text) > _LONGEST_CA:
        raise _BadValue(f"is over {_LONGEST_CA // 1024} KiB; keep only the authorities of this server")
    blocks = _CERTIFICATE.findall(text)
    if not blocks:
        raise _BadValue("holds no PEM certificate, from -----BEGIN CERTIFICATE----- to its END line")
    pem = "".join(f"{line.strip()}\n" for block in blocks for line in block.splitlines() if line.strip())
    damaged = _BadValue("holds a certificate that is damaged or cut short")
    if len(blocks) != text.count("BEGIN CERTIFICATE"):
        raise damaged
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except ssl.SSLError:
        raise damaged from None
    return pem


def _globs(secret: Manifest, entry: str) -> tuple[str, ...] | None:
    text = _text(secret, entry)
    if text is None:
        return None
    if not text:
        raise _BadValue("is empty; list the models, or remove the entry to allow them all")
    globs = tuple(glob.strip() for glob in text.split(",", _MOST_GLOBS))
    if len(globs) > _MOST_GLOBS:
        raise _BadValue(f"may have at most {_MOST_GLOBS} patterns")
    for number, glob in enumerate(globs, 1):
        if not _GLOB.fullmatch(glob):
            fault = "is not a model name with optional * and ?" if glob else "is empty"
            raise _BadValue(f"pattern {number} {fault}; write them as in: chat, qwen3:*")
    return globs


def _credential(secret: Manifest, entry: str) -> str:
    text = _required(secret, entry)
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
