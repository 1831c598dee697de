"""OpenAI's image generations and edits."""

from typing import ClassVar

import msgspec
from msgspec import Raw

from corral_gateway.wire import forms, openai
from corral_gateway.wire.body import decode_object, encode
from corral_gateway.wire.dialect import Destination, Operation, Outbound, ParsedRequest
from corral_gateway.wire.frames import named_event
from corral_gateway.wire.relayed import Answer, RelayedReply


def _images_of(answer: Answer) -> list[Raw]:
    return msgspec.json.decode(answer.data, type=list[Raw] | None) or []


class ImageReply(RelayedReply):
    """A stream has one `completed` event for each image, so only the end of the reply ends it."""

    completed: ClassVar[str] = "image_generation.completed"
    _has_image = False

    def read_frame(self, frame: bytes) -> bytes:
        if not frame.startswith(b"{"):
            return super().read_frame(frame)
        # Ollama ignores `stream`, and an SDK that waits for events would find none in its plain reply.
        images = _images_of(self.read_answer(frame))
        events = (encode(decode_object(image) | {"type": self.completed}) for image in images)
        frames = (named_event(self.completed.encode(), event).rstrip() for event in events)
        return b"".join(map(super().read_frame, frames))

    def end(self) -> bytes:
        out = super().end()
        self.finished = self.finished or (self._has_image and self.failure is None)
        return out

    def count_event(self, event: Answer) -> None:
        if event.type == self.completed:
            self._has_image = True
            self.usage.count_images(1)

    def count_plain(self, answer: Answer) -> None:
        self.usage.count_images(len(_images_of(answer)))


class EditReply(ImageReply):
    completed = "image_edit.completed"


class _Edit(Operation):
    """OpenAI's SDKs send a form. Ollama takes only JSON, with the image in base64."""

    def read(self, body: bytes, content_type: bytes) -> ParsedRequest:
        if forms.is_form(content_type):
            return forms.read(self, body, content_type, ("image", "image[]"))
        return super().read(body, content_type)

    def outbound(self, request: ParsedRequest, to: Destination) -> Outbound:
        if isinstance(request, forms.Form):
            return forms.outbound(self, request, to, self.reply(request, None))
        return super().outbound(request, to)


GENERATIONS = Operation(
    path="/v1/images/generations",
    dialect=openai.DIALECT,
    reply=ImageReply,
    prompt_fields=("prompt",),
    option_fields={"seed": "seed"},
    needs="image",
    reaches_api=False,
)
EDITS = _Edit(
    path="/v1/images/edits",
    dialect=openai.DIALECT,
    reply=EditReply,
    prompt_fields=("prompt",),
    option_fields={"seed": "seed"},
    needs="image",
    reaches_api=False,
)
OPERATIONS = (GENERATIONS, EDITS)
