"""A chat's first title. It takes no model call, which would cost time and the chat's cached prompt."""

_LONGEST = 60


def title_of(text: str) -> str:
    words = " ".join(text.lstrip()[: 20 * _LONGEST].split())
    title = "".join(filter(str.isprintable, words)).strip()
    if len(title) > _LONGEST:
        start = title[:_LONGEST]
        title = start[: space if (space := start.rfind(" ")) > _LONGEST // 2 else -1].rstrip() + "…"
    return title or "Untitled"
