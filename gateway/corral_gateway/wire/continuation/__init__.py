"""Going on with an answer that stopped short, on a server that has not seen it.

The rest of the answer is rewritten as frames of the original request, and given to the reader of the original
reply. So the client's dialect goes on with its own ids and indexes, and knows nothing of the cut.
"""

from corral_gateway.errors import CannotResume
from corral_gateway.wire.continuation.base import CutAnswer
from corral_gateway.wire.continuation.ollama import OllamaAnswer
from corral_gateway.wire.continuation.openai import OpenAIAnswer
from corral_gateway.wire.continuation.templates import ModelFormat
from corral_gateway.wire.dialect import Outbound, Reply
from corral_gateway.wire.ollama import OllamaReply
from corral_gateway.wire.openai_chunks import ChunkReader


def cut_answer(original: Outbound, reply: Reply, model: ModelFormat) -> CutAnswer:
    """`reply` has read what was sent for `original`. Raises CannotResume where that alone rules it out."""
    if isinstance(reply, OllamaReply) and model.writes_text:
        return OllamaAnswer(original, reply, model)
    if isinstance(reply, ChunkReader) and model.engine:
        return OpenAIAnswer(original, reply, model.engine)
    raise CannotResume("unsupported", "its server has no way to continue such an answer")
