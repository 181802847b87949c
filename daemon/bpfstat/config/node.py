"""A configuration value with its source location, for error messages."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..text import escape_text
from .suggestions import format_suggestion

BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}


@dataclass(frozen=True)
class ConfigNode:
    """All scalars are text, so YAML cannot convert a program name such as `no` or `0x10`."""

    content: str | list[ConfigNode] | dict[str, ConfigNode]
    source_location: str = ""  # empty for a flag
    base_directory: Path = Path()  # for relative paths

    def __bool__(self) -> bool:
        return self.content != ""

    def make_error(self, message: str) -> UserError:
        lines = "\n".join(map(escape_text, message.split("\n")))  # filter errors span lines
        return UserError(
            f"{escape_text(self.source_location)}: {lines}" if self.source_location else lines
        )

    @contextmanager
    def add_error_location(self) -> Iterator[None]:
        try:
            yield
        except (UserError, ArgumentTypeError) as error:
            raise self.make_error(str(error)) from None

    def as_text(self) -> str:
        if not isinstance(self.content, str):
            raise self.make_error(
                "expected one value; quote it if it has brackets, braces or a colon"
            )
        return self.content

    def parse[T](self, parser: Callable[[str], T]) -> T:
        text = self.as_text()
        with self.add_error_location():
            return parser(text)

    def as_choice(self, choices: Collection[str]) -> str:
        text = self.as_text()
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise self.make_error(f"{text!r} is not a choice; {format_suggestion(text, choices)}")

    def as_boolean(self) -> bool:
        return BOOLEANS[self.as_choice(BOOLEANS)]

    def as_path(self) -> Path:
        if not self.as_text().isprintable():
            raise self.make_error("the path has control characters; remove them")
        return self.base_directory / self.as_text()

    def as_list(self) -> list[ConfigNode]:
        """A scalar is treated as a list of one item."""
        return list(filter(None, self.content if isinstance(self.content, list) else [self]))

    def as_mapping(self) -> Mapping[str, ConfigNode]:
        """Return a mapping whose keys the user chooses."""
        if self and not isinstance(self.content, dict):
            raise self.make_error("expected lines of `key: value`, with a space after the colon")
        return self.content if isinstance(self.content, dict) else {}

    def as_fields(self, keys: Collection[str], unsupported: Collection[str] = ()) -> Fields:
        """Return the known keys that have a value. `a.b` may be written as nested keys."""
        spellings = {_normalize_key(key): key for key in keys}
        sections = {key.partition(".")[0] for key in keys if "." in key}
        fields: Fields = {}
        for spelling, value in self._flatten_sections(sections):
            if _normalize_key(spelling) in unsupported:
                raise value.make_error("bpfstat does not implement this key; remove it")
            if not (key := spellings.get(_normalize_key(spelling))):
                raise value.make_error(f"unknown key; {format_suggestion(spelling, keys)}")
            if key in fields:
                raise value.make_error("it is set twice; remove one")
            fields[key] = value
        return {key: value for key, value in fields.items() if value}

    def _flatten_sections(self, sections: Collection[str]) -> Iterator[tuple[str, ConfigNode]]:
        for key, value in self.as_mapping().items():
            if _normalize_key(key) in sections:
                yield from ((f"{key}.{name}", node) for name, node in value.as_mapping().items())
            else:
                yield key, value


Fields = dict[str, ConfigNode]


def _normalize_key(key: str) -> str:
    """Accept the spelling of the flag for a key too."""
    return key.lower().replace("-", "_").replace(".", "_")
