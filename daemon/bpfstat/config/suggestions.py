"""Helpers for parsers: numbers, a length limit and spelling suggestions."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from ..errors import UserError

MAX_LENGTH = 16384


def check_length(text: str, description: str) -> None:
    if len(text) > MAX_LENGTH:
        raise UserError(f"the {description} has {len(text)} characters; shorten it to {MAX_LENGTH}")


def parse_number(text: str, bits: int) -> int | None:
    """Return the value of a decimal or 0x number, or None unless it is one that fits in `bits`."""
    if not re.fullmatch(r"[0-9]{1,20}|0[xX][0-9a-fA-F]{1,20}", text):
        return None
    value = int(text, 10 if text.isdigit() else 16)
    return None if value >> bits else value


def format_suggestion(word: str, choices: Iterable[str], fallback: str = "") -> str:
    """Return a remedy for an unknown word: the nearest choice, `fallback`, or all choices."""
    spellings = {choice.lower(): choice for choice in choices}
    for nearest in get_close_matches(word.lower(), spellings, n=1, cutoff=0.7):
        return f"did you mean {spellings[nearest]!r}?"
    return fallback or f"choose from {', '.join(spellings.values())}"
