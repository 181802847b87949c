"""The names of functions to time."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError

MAX_FUNCTIONS = 32


class Function(NamedTuple):
    name: str
    path: Path | None = None  # of a user function
    offset: int = 0  # in that file


def parse_functions(texts: Iterable[str], kernel_only: bool = False) -> tuple[str, ...]:
    """Each name is that of a kernel function, or `PATH:SYMBOL`."""
    names = tuple(dict.fromkeys(name.strip() for text in texts for name in text.split(",")))
    if len(names) > MAX_FUNCTIONS:
        raise UserError(f"there are {len(names)} functions; time at most {MAX_FUNCTIONS} at once")
    for name in names:
        if not re.fullmatch(r"([^\0]{1,4096}:)?[\w.$@]{1,1024}", name, re.ASCII):
            raise UserError(f"{name!r} is not a function; write its name, or PATH:SYMBOL")
        if kernel_only and ":" in name:
            raise UserError(f"{name!r} is a user function; time it with `bpfstat latency -T`")
    return names
