"""Writing a conversation as the messages of OpenAI's chat completions."""

import base64
import itertools
import re
import string
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence

from msgspec import Raw

from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.slices import concatenated, slices
from corral_gateway.wire.translation.canonical import NO_TEXT, Message, Text
from corral_gateway.wire.translation.values import decode_text, invalid, joined

_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)"
    rb"|(?P<wav>RIFF....WAVE)|(?P<mp3>ID3|\xff[\xf2\xf3\xfa\xfb])",
    re.DOTALL,
)
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()


class _OpenCalls:
    """The calls that still lack a result. OpenAI pairs the two by id, which Ollama's clients may not send."""

    def __init__(self) -> None:
        self._generated = 0
        self._ids: OrderedDict[str, None] = OrderedDict()
        self._by_name: defaultdict[str, deque[str]] = defaultdict(deque)

    def forget(self) -> None:
        self._ids.clear()
        self._by_name.clear()

    def open(self, given: str, name: str) -> str:
        while not given or given in self._ids:
            given = self._generate_id()
        self._ids[given] = None
        self._by_name[name].append(given)
        return given

    def close(self, result: Message) -> str:
        """The id of the call that a result answers, found by id, else by the tool's name, else in order."""
        found, named = result.tool_call_id, self._by_name[result.tool_name]
        while found not in self._ids and named:
            found = named.popleft()
        if found in self._ids:
            del self._ids[found]
            return found
        return self._ids.popitem(last=False)[0] if self._ids else result.tool_call_id or self._generate_id()

    def _generate_id(self) -> str:
        # Ids repeat on every turn, for the server's prompt cache. Mistral's templates want nine characters.
        self._generated += 1
        return f"call{self._generated:05}"


def write_messages(messages: list[Message]) -> list[Fields]:
    calls, written = _OpenCalls(), []
    for is_result, run in itertools.groupby(_with_one_system(messages), lambda each: each.role == "tool"):
        if not is_result:
            written += [_message(message, calls) for message in run]
            continue
        # A result can hold only text, so its images follow in a message of the user's.
        media: list[Text] = []
        for result in run:
            written.append({"role": "tool", "content": result.content, "tool_call_id": calls.close(result)})
            media += result.media
        if media:
            written.append({"role": "user", "content": _content(NO_TEXT, media)})
    return written


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Joins the opening system messages, as Ollama does. Many templates refuse a second one."""
    opening = [*itertools.takewhile(lambda message: message.role == "system" and not message.media, messages)]
    if len(opening) < 2:
        return messages
    system = Message("system", joined([message.content for message in opening], rb"\n\n"))
    return [system, *messages[len(opening) :]]


def _message(message: Message, calls: _OpenCalls) -> Fields:
    out: Fields = {"role": message.role, "content": _content(message.content, message.media)}
    if message.thinking != NO_TEXT:
        # Some servers read the one name, and some the other.
        out["reasoning"] = out["reasoning_content"] = message.thinking
    if message.tool_calls:
        calls.forget()
        out["tool_calls"] = [
            {
                "id": calls.open(call.id, call.name),
                "type": "function",
                "function": {"name": call.name, "arguments": str(call.arguments, "utf-8")},
            }
            for call in message.tool_calls
        ]
    return out


def _content(text: Text, media: Sequence[Text]) -> Text | list[Fields]:
    if not media:
        return text
    # Ollama, too, puts images before the text.
    parts = [_media_part(item) for item in media]
    return parts if text == NO_TEXT else [*parts, {"type": "text", "text": text}]


def _media_part(item: Text) -> Fields:
    """An image or a sound, whose type its first bytes show."""
    data = memoryview(item)[1:-1]
    if any(b"\\" in piece for piece in slices(data)):
        data = memoryview(encode(decode_text(item).replace("\r", "").replace("\n", "")))[1:-1]
    padding = len(end := bytes(data[-2:])) - len(end.rstrip(b"="))
    if len(data) % 4 or any(piece.translate(None, _BASE64) for piece in slices(data[: len(data) - padding])):
        raise invalid("images", "an image is not base64")
    if (signature := _SIGNATURES.match(base64.b64decode(data[:16]))) is None or not signature.lastgroup:
        raise invalid("images", "an image is not PNG, JPEG, GIF or WebP, nor a WAV or MP3 sound")
    kind = signature.lastgroup
    if kind in ("wav", "mp3"):
        return {
            "type": "input_audio",
            "input_audio": {"data": Raw(concatenated([b'"', data, b'"'])), "format": kind},
        }
    url = Raw(concatenated([b'"data:image/%s;base64,' % kind.encode(), data, b'"']))
    return {"type": "image_url", "image_url": {"url": url}}
