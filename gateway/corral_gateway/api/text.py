"""Names as text that is safe to show. Servers choose their models' names, and people their own."""


def escape_controls(text: str) -> str:
    """Escapes control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
