"""Escapes and truncates untrusted text, to prevent injection and unbounded output."""

from collections.abc import Sequence

_MAX_LABEL_LENGTH, _MAX_LIST_ITEMS = 256, 3


def escape_text(text: str) -> str:
    """Escape control characters, and the surrogates that encode invalid UTF-8 bytes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def sanitize_label(text: str) -> str:
    return escape_text(text[:_MAX_LABEL_LENGTH])


def truncate_list(items: Sequence[str], limit: int = _MAX_LIST_ITEMS) -> list[str]:
    """Return the first `limit` items, followed by the count of the rest, as in `+2`."""
    return [*items[:limit], f"+{len(items) - limit}"] if len(items) > limit else list(items)
