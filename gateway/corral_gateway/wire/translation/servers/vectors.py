"""What the readers of every server's embeddings share."""

from abc import abstractmethod

from msgspec import Raw

from corral_gateway.wire.dialect import ParsedRequest, Reply
from corral_gateway.wire.envelope import Envelope, filled
from corral_gateway.wire.translation.canonical import VectorWriter


class VectorReply(Reply):
    """Reads a server's vectors into a client's writer."""

    def __init__(self, request: ParsedRequest, writer: VectorWriter) -> None:
        super().__init__(request, request.model)
        self._writer = writer

    @abstractmethod
    def read_vectors(self, envelope: Envelope) -> list[Raw]:
        """The vectors in the order of their inputs. It also notes the count of tokens, or a failure."""

    def read_frame(self, frame: bytes) -> bytes:
        raise ValueError("embeddings never stream")

    def read_plain(self, body: bytes) -> bytes:
        envelope, writer = Envelope(body), self._writer
        vectors = self.read_vectors(envelope)
        if writer.reads_numbers:
            return writer.vectors([*map(envelope.original, vectors)], self.usage.prompt)
        return filled(writer.vectors(vectors, self.usage.prompt), envelope.vectors)
