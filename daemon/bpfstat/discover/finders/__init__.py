"""Each finder searches one source for the holders or the attach points of programs.

A finder takes the requested programs and all programs. It yields None wherever it can be suspended,
so that it never blocks the daemon. It raises OSError if descriptors or memory run out.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ...model.program import Program

PERF_EVENT = "perf_event"  # the attach point of a sampling event whose name is unknown


class LabelKind(Enum):
    OWNER = auto()
    PIN = auto()
    ATTACHED = auto()
    LINK = auto()  # a link that does not report its attach point


class Finding(NamedTuple):
    program_id: int
    kind: LabelKind
    text: str
    callers: tuple[int, ...] = ()  # the programs that tail-call it, or that it extends
    replaces_main: bool = False  # whether it replaces its caller's main function
    pid: int = 0  # the owner process


Programs = Mapping[int, Program]
Findings = Iterator[Finding | None]
Finder = Callable[[Programs, Programs], Findings]
