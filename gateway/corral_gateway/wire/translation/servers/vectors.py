"""What the readers of every server's embeddings share."""

from abc import abstractmethod

from msgspec import Raw

from corral_gateway.wire.dialect import ParsedRequest, Reply
from corral_gateway.wire.translation.canonical import VectorWriter


class VectorReply(Reply):
    """Reads a server's vectors into a client's writer."""

    def __init__(self, request: ParsedRequest, writer: VectorWriter) -> None:
        super().__init__(request, request.model)
        self._writer = writer

    @abstractmethod
    def read_vectors(self, body: bytes) -> list[Raw]:
        """The vectors in the order of their inputs. It also notes the count of tokens, or a failure."""

    def read_frame(self, frame: bytes) -> bytes:
        raise ValueError("embeddings never stream")

    def read_plain(self, body: bytes) -> bytes:
        return self._writer.vectors(self.read_vectors(body), self.usage.prompt)
