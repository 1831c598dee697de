"""Refusing, for a while, the input that has just harmed servers. Pure.

SDKs retry by themselves. An input that crashes runners would crash the rest, and a load that does not fit may
first evict every other model.
"""

import hashlib

from corral_gateway.errors import GatewayError
from corral_gateway.inference.failures import DOES_NOT_FIT, QUARANTINED
from corral_gateway.inference.fit import SMALLEST_CONTEXT
from corral_gateway.inference.plans import JobTicket
from corral_gateway.scheduling.ticket import Denial
from corral_gateway.wire import operations

SECONDS = 60
_SCHEMA_SECONDS = 300  # longer, as a check has proven it
_MOST_ENTRIES = 1024
_MOST_HASHED_BYTES = 2**21


def schema_error() -> GatewayError:
    message = "this request's JSON schema has crashed the model twice; a `pattern` is the usual cause"
    return GatewayError(400, message, cause=QUARANTINED)


def schema_of(ticket: JobTicket) -> bytes:
    return operations.output_schema(ticket.job.operation, ticket.job.request)


def schema_key(ticket: JobTicket, schema: bytes) -> object:
    return "schema", ticket.served_model.name, digest(schema)


class Quarantine:
    def __init__(self) -> None:
        self._entries: dict[object, tuple[float, str]] = {}  # until when, and a message

    def check(self, ticket: JobTicket, now: float) -> None:
        """Raises if the job repeats an input that is held."""
        while self._entries and next(iter(self._entries.values()))[0] <= now:
            del self._entries[next(iter(self._entries))]
        if not self._entries:
            return
        if message := self._find(_options_key(ticket), now):
            raise GatewayError(400, message, cause=DOES_NOT_FIT)
        schema = schema_of(ticket)
        if schema and self._find(schema_key(ticket, schema), now) is not None:
            raise schema_error()
        if message := self._find(_prompt_key(ticket, schema), now):
            raise GatewayError(503, message, retry_after=SECONDS, cause=QUARANTINED)

    def note_crash(self, ticket: JobTicket, schema: bytes, now: float) -> object:
        """Takes a crash, of which a second holds the prompt. Returns its key, for `forget`."""
        key = _prompt_key(ticket, schema)
        is_first = self._find(key, now) is None
        self._add(key, "" if is_first else "this prompt has just crashed the model twice", now + SECONDS)
        return key

    def forget(self, key: object) -> None:
        self._entries.pop(key, None)

    def hold_schema(self, key: object, now: float) -> None:
        self._add(key, "", now + _SCHEMA_SECONDS)

    def note_end(self, ticket: JobTicket, failure: GatewayError | None, now: float) -> None:
        """Takes a job that got no answer. Holds its caller's load options if no server had the memory."""
        if (
            failure
            and failure.cause == DOES_NOT_FIT
            and ticket.denial is Denial.UNAVAILABLE
            and ticket.load_options
        ):
            self._add(_options_key(ticket), failure.message, now + SECONDS)

    def _find(self, key: object, now: float) -> str | None:
        until, message = self._entries.get(key, (now, ""))
        return message if until > now else None

    def _add(self, key: object, message: str, until: float) -> None:
        self._entries.pop(key, None)  # so that the oldest stays first
        self._entries[key] = until, message
        if len(self._entries) > _MOST_ENTRIES:
            del self._entries[next(iter(self._entries))]


def _prompt_key(ticket: JobTicket, schema: bytes) -> object:
    """A prompt with its options, lest one client's bad ones get it refused for all."""
    request, part = ticket.job.request, ticket.job.part
    # A batch that is sent again may be cut at other places, so a part stands for the whole.
    prompt = part.batch_digest if part else digest(request.prompt)
    options = bytes(request.fields.get("options", b""))
    return "prompt", ticket.served_model.name, prompt, digest(schema), digest(options)


def _options_key(ticket: JobTicket) -> object:
    """A caller's load options with the prompt's rough size, as they may fit with a smaller context."""
    size = int(ticket.tokens // SMALLEST_CONTEXT).bit_length()
    return "options", ticket.served_model.name, ticket.caller, ticket.load_options, size


def digest(content: bytes) -> bytes:
    """Takes only the length and a sample of a very long text, which would hold up the event loop."""
    sample = content[:: len(content) // _MOST_HASHED_BYTES + 1]
    return hashlib.sha256(b"%d %s" % (len(content), sample)).digest()
