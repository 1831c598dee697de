"""OpenAI's text to speech, the one route whose reply can be plain bytes."""

import re

from corral_gateway.wire import openai
from corral_gateway.wire.dialect import Operation, ParsedRequest
from corral_gateway.wire.relayed import RelayedReply

_AUDIO_TYPE = re.compile(rb"audio/[ -~]{1,200}")


class SpeechReply(RelayedReply):
    """Passes audio on as it comes. The server's content type says whether it comes as events."""

    last_event = "speech.audio.done"
    _has_audio = False

    def begin(self, content_type: bytes, context: int | None = None) -> None:
        if not content_type.startswith(b"text/event-stream"):
            # A server must not make the gateway's address serve a page or a script.
            is_audio = _AUDIO_TYPE.fullmatch(content_type)
            self.raw_type = content_type if is_audio else b"application/octet-stream"

    def feed(self, data: bytes) -> bytes:
        if self.raw_type is None:
            return super().feed(data)
        self._has_audio = self._has_audio or bool(data)
        return data

    def end(self) -> bytes:
        if self.raw_type is None:
            return super().end()
        self.finished = self._has_audio
        return b""


class _Speech(Operation):
    def read(self, body: bytes, content_type: bytes) -> ParsedRequest:
        request = super().read(body, content_type)
        request.stream = True  # a client plays audio as it arrives, and has no field to ask for that
        return request


SPEECH = _Speech(
    path="/v1/audio/speech",
    dialect=openai.DIALECT,
    reply=SpeechReply,
    prompt_fields=("instructions", "input"),
    reaches_api=False,
)
OPERATIONS = (SPEECH,)
