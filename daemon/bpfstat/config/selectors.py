"""Parses the selectors of `-b` and `--exclude`, and matches programs against them."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Protocol

from bpfskel.loaded import PROGRAM_TYPES, TRUNCATED_NAME_LENGTH

from ..errors import UserError
from .suggestions import check_length, format_suggestion, parse_number


class Selectable(Protocol):
    @property
    def id(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def tag(self) -> str: ...
    @property
    def type(self) -> str: ...


class SelectorKind(Enum):
    ID = auto()
    NAME = auto()
    GLOB = auto()
    TAG = auto()
    TYPE = auto()
    PIN = auto()
    OWNER = auto()


class Selector(NamedTuple):
    text: str  # as it was typed
    kind: SelectorKind
    value: str

    @property
    def is_pattern(self) -> bool:
        """Return whether the selector can match programs that the user did not name."""
        return self.kind in (SelectorKind.GLOB, SelectorKind.TYPE, SelectorKind.OWNER)

    @property
    def by_identity(self) -> bool:
        return self.kind in (SelectorKind.ID, SelectorKind.PIN)

    @property
    def pin(self) -> Path | None:
        return Path(self.value) if self.kind is SelectorKind.PIN else None

    def matches(self, program: Selectable, pinned: Mapping[Path, int], owner: str = "") -> bool:
        """Return whether the program is selected. `pinned` maps each pin to its program's id."""
        match self.kind:
            case SelectorKind.ID:
                return str(program.id) == self.value
            case SelectorKind.NAME:
                return self.value in (program.name, program.name[:TRUNCATED_NAME_LENGTH])
            case SelectorKind.GLOB:
                return fnmatchcase(program.name, self.value)
            case SelectorKind.TAG:
                return program.tag == self.value
            case SelectorKind.TYPE:
                return program.type == self.value
            case SelectorKind.PIN:
                return program.id == pinned.get(Path(self.value))
            case SelectorKind.OWNER:
                names = owner, owner.removesuffix(".service")
                return bool(owner) and any(fnmatchcase(name, self.value) for name in names)


def parse_selectors(texts: Iterable[str]) -> tuple[Selector, ...]:
    selectors = []
    for text in texts:
        check_length(text, "selector list")
        for item in map(str.strip, text.split(",")):
            try:
                selectors.append(Selector(item, *_parse_selector(item)))
            except UserError as error:
                raise UserError(f"selector {item or text!r}: {error}") from None
    return tuple(selectors)


def _parse_selector(text: str) -> tuple[SelectorKind, str]:
    prefix, colon, value = (part.strip() for part in text.partition(":"))
    if colon:
        if prefix.lower() not in _PREFIX_PARSERS:
            remedy = format_suggestion(f"{prefix}:", (f"{known}:" for known in _PREFIX_PARSERS))
            raise UserError(f"no such prefix; {remedy}")
        return _PREFIX_PARSERS[prefix.lower()](value)
    if text.lower() == "all":
        return SelectorKind.GLOB, "*"
    if text.startswith("/"):
        raise UserError("a path needs its prefix; write pinned:PATH")
    if re.fullmatch(r"[0-9a-f]{16}", text):
        raise UserError(f"this looks like a tag; write tag:{text}, or name:{text} for a name")
    return _parse_id(text) if text.isdigit() else _parse_name(text)


def _parse_id(text: str) -> tuple[SelectorKind, str]:
    value = parse_number(text, bits=31)
    if not value:
        raise UserError(f"an id is a number from 1 to {2**31 - 1}; `bpfstat list` shows them")
    return SelectorKind.ID, str(value)


def _parse_name(text: str) -> tuple[SelectorKind, str]:
    if re.fullmatch(r"[\w.]+", text, re.ASCII):
        return SelectorKind.NAME, text
    if re.fullmatch(r"(?:[\w.*?]|\[!?[\w.-]+\])+", text, re.ASCII):
        return SelectorKind.GLOB, text
    raise UserError(
        "write an id, a name (letters, digits, _ and .), a glob, tag:HEX, type:TYPE, "
        "pinned:PATH, owner:GLOB or all, with one comma between selectors"
    )


def _parse_tag(text: str) -> tuple[SelectorKind, str]:
    if not re.fullmatch(r"[0-9a-fA-F]{16}", text):
        raise UserError("a tag is 16 hex digits; copy it from `bpftool prog`")
    return SelectorKind.TAG, text.lower()


def _parse_type(text: str) -> tuple[SelectorKind, str]:
    name = "sched_cls" if text.lower() == "tc" else text.lower()
    if name not in PROGRAM_TYPES:
        raise UserError(f"no such program type; {format_suggestion(name, (*PROGRAM_TYPES, 'tc'))}")
    return SelectorKind.TYPE, name


def _parse_pin(text: str) -> tuple[SelectorKind, str]:
    if not text or not text.isprintable():
        raise UserError("it needs a printable path, as in pinned:/sys/fs/bpf/lb")
    return SelectorKind.PIN, str(Path(text).absolute())


def _parse_owner(text: str) -> tuple[SelectorKind, str]:
    if not text or not text.isprintable():
        raise UserError(
            "it needs a name or a glob, as in owner:falco*; `bpfstat list` shows owners"
        )
    return SelectorKind.OWNER, text


_PREFIX_PARSERS = {
    "id": _parse_id, "name": _parse_name, "tag": _parse_tag, "type": _parse_type,
    "pinned": _parse_pin, "owner": _parse_owner,
}  # fmt: skip
