"""Formats the checks of `bpfstat doctor` as text or JSON."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from ... import __version__
from ...text import escape_text

_WIDTH = 80


class Verdict(StrEnum):
    OK = auto()
    LIMITED = auto()
    NO = auto()
    UNKNOWN = auto()  # the check could not be run


class Check(NamedTuple):
    name: str
    verdict: Verdict
    detail: str = ""
    remedy: str = ""


def format_json(sections: Mapping[str, Sequence[Check]], summary: str, usable: bool) -> str:
    checks = [
        {"section": section, **check._asdict()}
        for section, checks in sections.items()
        for check in checks
    ]
    header = {"version": __version__, "usable": usable, "summary": summary}
    return json.dumps({**header, "checks": checks}, indent=2)


def format_text(sections: Mapping[str, Sequence[Check]], summary: str) -> str:
    lines = []
    for section, checks in sections.items():
        lines.append(section.capitalize())
        # A remedy that consecutive checks share is printed once, after the last of them.
        for check, next_check in zip(checks, [*checks[1:], None], strict=True):
            text = f"{check.name}: {check.detail}" if check.detail else check.name
            lines += _wrap_text(text, f"  {check.verdict:<9}")
            if check.remedy and not (next_check and next_check.remedy == check.remedy):
                lines += _wrap_text(check.remedy, f"{'-> ':>14}")
        lines.append("")
    return "\n".join([*lines, *_wrap_text(summary, "")])


def _wrap_text(text: str, prefix: str) -> list[str]:
    indent = " " * len(prefix)
    return textwrap.wrap(
        escape_text(text),
        _WIDTH,
        initial_indent=prefix,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
