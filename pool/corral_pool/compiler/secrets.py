"""The entries of labelled Secrets, and the upstream tokens and CAs in them. No message holds a value."""

import base64
import re
from collections.abc import Callable

from corral_pool.certificates import certificates_in
from corral_pool.compiler.index import Index, Manifest, labels_of, section, unresolved
from corral_pool.resources import SECRET_LABEL, UPSTREAM_SECRET, SecretRef
from corral_pool.resources.lookalikes import with_cause

_LONGEST_CREDENTIAL = 8000  # with its header's name, inside the 8 KiB line that proxies allow
_LONGEST_CA = 64 * 1024  # each endpoint's copy is in the snapshot, which must fit in one Secret


class BadValue(ValueError):
    """An entry is unusable. The text finishes a sentence that starts with the entry's name."""


def is_upstream(secret: Manifest) -> bool:
    return bool(labels_of(secret)[SECRET_LABEL] == UPSTREAM_SECRET)


def upstream_token(reference: SecretRef, index: Index, field: str = "spec.auth.secretRef") -> str:
    return _upstream_entry(field, reference, index, credential)


def upstream_basic(reference: SecretRef, index: Index) -> str:
    return _upstream_entry("spec.auth.secretRef", reference, index, _user_and_password)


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
    except BadValue as error:
        message = f"entry {reference.key} of Secret {name} {fault_of(copies[0], reference.key, error)}"
        raise unresolved("InvalidSecret", f"{field}.key", message) from None


def section_of(secret: Manifest, entry: str) -> str:
    """Whether an entry is, or belongs, in `data` or `stringData`. As in Kubernetes, stringData wins."""
    in_data = entry in section(secret, "data") or "stringData" not in secret
    return "data" if in_data and entry not in section(secret, "stringData") else "stringData"


def fault_of(secret: Manifest, entry: str, error: BadValue) -> str:
    return with_cause(str(error), section(secret, section_of(secret, entry)).get(entry))


def text_of(secret: Manifest, entry: str) -> str | None:
    home = section_of(secret, entry)
    if entry not in section(secret, home):
        return None
    value = secret[home][entry]
    if value is None:
        return ""
    if not isinstance(value, str):
        raise BadValue("must be a string; put a number, true or false in quotes")
    if home == "data":
        try:
            value = base64.b64decode(re.sub("[\r\n]", "", value), validate=True).decode("utf-8-sig")
        except ValueError:
            raise BadValue("is not base64 of UTF-8 text; plain text goes under stringData") from None
    return value.strip(" \t\r\n")


def _required(secret: Manifest, entry: str) -> str:
    text = text_of(secret, entry)
    if not text:
        raise BadValue("is missing" if text is None else "is empty")
    return text


def _certificates(secret: Manifest, entry: str) -> str:
    text = _required(secret, entry)
    if len(text) > _LONGEST_CA:
        raise BadValue(f"is over {_LONGEST_CA // 1024} KiB; keep only the authorities of this server")
    try:
        return certificates_in(text.encode(errors="replace"))
    except ValueError as error:
        raise BadValue(str(error)) from None


def _user_and_password(secret: Manifest, entry: str) -> str:
    """The entry as Basic sends it."""
    text = _required(secret, entry)
    if ":" not in text or not text.isprintable():
        raise BadValue("must be user:password on one line, as the scheme is Basic")
    return _fit_for_header(base64.b64encode(text.encode()).decode())


def credential(secret: Manifest, entry: str) -> str:
    return _fit_for_header(_required(secret, entry))


def _fit_for_header(text: str) -> str:
    if len(text) > _LONGEST_CREDENTIAL:
        raise BadValue(f"is over {_LONGEST_CREDENTIAL} characters, too long for an HTTP header")
    if not (text.isascii() and text.isprintable()):
        raise BadValue("cannot go in an HTTP header: it must be one line of printable ASCII")
    return text
