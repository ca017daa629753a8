"""How text from a record reaches a terminal."""

MAX_TEXT_CHARS = 200


def printable(value: object) -> str:
    """One line of ASCII with no control characters, cut to a limit."""
    text = str(value)
    escaped = text[:MAX_TEXT_CHARS].encode("unicode_escape").decode()
    return f"{escaped}..." if len(text) > MAX_TEXT_CHARS else escaped
