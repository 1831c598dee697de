"""Which of a route's backends a request may use, and in what order."""

import hashlib
import math
from collections.abc import Hashable, Sequence

import msgspec
from msgspec import Raw

from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire.body import NULL
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.slices import list_items

Tiers = tuple[tuple[Target, ...], ...]

_LONG_BYTES = 2**18


class _Turn(msgspec.Struct, gc=False):
    role: str = ""
    content: Raw = Raw()


class _Part(msgspec.Struct, gc=False):
    text: Raw = Raw(b'""')


_turns = msgspec.json.Decoder(list[_Turn]).decode
_parts = msgspec.json.Decoder(list[_Part | str | None]).decode


def needs_draw(served_model: ServedModel) -> bool:
    """Whether two of its backends have the same priority, so that their order depends on the request."""
    choices = served_model.choices
    return len(choices) > 1 and len({choice[0].backend.priority for choice in choices}) < len(choices)


def generation_tiers(served_model: ServedModel, request: ParsedRequest) -> Tiers:
    """By priority. Within one, a weighted draw that is the same for every turn of a conversation."""
    choices = served_model.choices
    if not needs_draw(served_model):
        return choices
    start = hashlib.blake2b(opening(request), digest_size=8)

    def rank(numbered: tuple[int, tuple[Target, ...]]) -> tuple[int, float]:
        # Rendezvous hashing: a change to one backend moves only the chats that it must.
        backend, draw = numbered[1][0].backend, start.copy()
        twins = sum(choice[0].backend.model == backend.model for choice in choices[: numbered[0]])
        draw.update(f"{backend.model} {twins}".encode())
        return backend.priority, -math.log((int.from_bytes(draw.digest()) + 1) / 2**64) / backend.weight

    return tuple(choice for _, choice in sorted(enumerate(choices), key=rank))


def embedding_tiers(served_model: ServedModel) -> Tiers:
    """Only the first backend's model, in its oldest content, up or down: other vectors would not compare."""
    same = [target for target in served_model.targets if may_embed(served_model, target)]
    if not same:
        return ()
    digests = min(
        same,
        key=lambda target: (target.backend.priority, target.model.modified or math.inf, target.model.digest),
    ).model.digests
    tiers = (
        tuple(t for t in choice if t in same and t.model.digests & digests) for choice in served_model.choices
    )
    return tuple(filter(None, tiers))


def may_embed(served_model: ServedModel, target: Target) -> bool:
    """Whether the target is of the first backend's model."""
    backends = [b for b in served_model.route.backends if b.weight] if served_model.route else []
    first = min(backends, key=lambda backend: backend.priority, default=target.backend)
    return first.model.lower() == target.backend.model.lower()


class ModelSource(msgspec.Struct, frozen=True):
    """The one model that all the vectors of a split batch come from, or all the parts of a resumed answer."""

    key: str
    digests: frozenset[str]
    urls: frozenset[str] | None  # the only servers to use, where the digests do not tell the content
    options: bytes | None = None  # the route's, as JSON, where they must be the same too
    likeness: Hashable = None  # in place of `urls`, where the listings tell something of the content

    def includes(self, target: Target) -> bool:
        if self.options is not None and self.options != _options(target):
            return False
        if (target.key, target.model.digests) != (self.key, self.digests):
            return False
        if self.likeness is not None:
            return self.likeness == _likeness(target)
        return _has_real_digest(target) if self.urls is None else target.server.config.url in self.urls

    def was_replaced_on(self, server: LiveServer) -> bool:
        """Whether the server now lists other content under the model's name."""
        model = server.models.get(self.key)
        return model is not None and model.digests != self.digests

    def tiers(self, served_model: ServedModel) -> Tiers:
        """What is left of it among the model's targets, which a change of config may have replaced."""
        return tuple(filter(None, (tuple(filter(self.includes, choice)) for choice in served_model.choices)))


def common_source(targets: Sequence[Target]) -> ModelSource | None:
    """The model of all these targets, if they are known to have the same: by its digest, or as Pods."""
    if len({(target.key, target.model.digests) for target in targets}) != 1:
        return None
    urls = None
    if not all(map(_has_real_digest, targets)):
        if len({target.server.endpoint.name for target in targets}) > 1:
            return None
        urls = frozenset(target.server.config.url for target in targets)
    return ModelSource(targets[0].key, targets[0].model.digests, urls)


def answer_source(target: Target) -> ModelSource:
    """Where an answer that began on this target may go on."""
    urls = None if _has_real_digest(target) else frozenset([target.server.config.url])
    return ModelSource(target.key, target.model.digests, urls, _options(target), _likeness(target))


def _likeness(target: Target) -> Hashable:
    """What two OpenAI-style servers must share for their models of one name to count as the same."""
    if (engine := target.model.engine) is None:
        return None
    # Only sizes and a file's name together tell models apart. With less, it takes the Pods of one endpoint.
    return engine, target.backend.selector if engine.file else target.server.endpoint.name


def _options(target: Target) -> bytes:
    return msgspec.json.encode(target.backend.options, order="sorted")


def _has_real_digest(target: Target) -> bool:
    """Only Ollama lists one. Where it lists several for a name, it does not tell which would run."""
    return target.server.is_ollama and bool(target.model.digest) and not target.model.other_digests


def opening(request: ParsedRequest) -> bytes:
    """Up to and including the first thing that the user said, or a digest of that if it is long."""
    if request.opening is None:
        try:
            words = _first_words(request.fields.get("messages") or request.fields.get("input", b""))
        except (ValueError, TypeError):
            words = request.prompt
        request.opening = _digest_if_long(words)
    return request.opening


def _first_words(messages: Raw) -> bytes:
    words = []
    for turn in list_items(_turns, messages):
        words.append(_words(turn.content))
        if turn.role == "user":
            break
    return b"".join(words)


def _words(content: Raw) -> bytes:
    """Without the cache marks that Anthropic's clients move from turn to turn."""
    if content and memoryview(content)[0] == ord("["):
        return b"".join([_text(part.text) for part in _parts(content) if isinstance(part, _Part)])
    return _text(content or NULL)


def _text(json: Raw) -> bytes:
    return _digest_if_long(json if len(json) > _LONG_BYTES else str(msgspec.json.decode(json)).encode())


def _digest_if_long(text: bytes | Raw) -> bytes:
    return hashlib.sha256(text).digest() if len(text) > _LONG_BYTES else bytes(text)
