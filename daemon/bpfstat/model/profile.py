"""The sampled stacks of each program, without kernel addresses."""

from collections.abc import Callable, Hashable, Iterator
from enum import StrEnum
from typing import NamedTuple


class Location(NamedTuple):
    """A location in a program: a source line or, without line information, an offset."""

    function: str
    file: str = ""
    line: int = 0
    text: str = ""
    offset: int | None = None  # bytes of machine code from the function's start

    @property
    def label(self) -> str:
        if self.line:
            return f"{self.file.rpartition('/')[2]}:{self.line}"
        return self.function if self.offset is None else f"{self.function}+{self.offset:#x}"


class MapName(NamedTuple):
    name: str
    id: int | None = None


UNKNOWN_MAP = MapName("(unknown)")
UNKNOWN_FUNCTION = "[unknown]"
UNKNOWN_LOCATION = Location("(unknown)")


class Stack(NamedTuple):
    """The frames from a program's main function to the sampled instruction, outermost first."""

    calls: tuple[Location, ...]
    map: MapName | None = None  # the helper's map argument
    kernel: tuple[str, ...] = ()  # kernel functions, starting with the helper


class Weight(NamedTuple):
    samples: int
    nanoseconds: float

    def add_to[Item: Hashable](self, sums: dict[Item, Weight], key: Item) -> None:
        samples, nanoseconds = sums.get(key, (0, 0.0))
        sums[key] = Weight(samples + self.samples, nanoseconds + self.nanoseconds)


class Share[Item: Hashable](NamedTuple):
    item: Item
    samples: int
    fraction: float  # of the program's time
    ns_per_run: float | None


class FrameKind(StrEnum):
    PROGRAM = "program"
    SUBPROGRAM = "subprogram"
    LINE = "line"
    MAP = "map"
    KERNEL = "kernel"


class StackFrame(NamedTuple):
    kind: FrameKind
    name: str
    location: Location | None = None


class HookCost(NamedTuple):
    """The kernel's time to dispatch to all programs on one kind of hook."""

    name: str
    nanoseconds: float | None  # None without samples, because it may still be nonzero
    programs: int  # the number of programs that share the cost, excluding their callees
    unseen: str = ""  # the part of the hook that samples miss


class ProgramProfile(NamedTuple):
    id: int
    name: str
    type: str
    stacks: tuple[tuple[Stack, Weight], ...]
    runs: float | None = None
    runs_of: str = ""  # A tail-called program has no count, so `runs` is that of these callers.
    unsampled: float = 0.0  # the fraction of the run time that timers miss with interrupts disabled
    hooks: tuple[HookCost, ...] = ()  # A tail-called program has those of its callers.

    @property
    def samples(self) -> int:
        return sum(weight.samples for _, weight in self.stacks)

    @property
    def nanoseconds(self) -> float:
        return sum(weight.nanoseconds for _, weight in self.stacks)

    @property
    def ns_per_run(self) -> float | None:
        """Return the time per run, unless the samples are known to have missed a part of it."""
        is_complete = self.stacks and not self.unsampled
        return self.nanoseconds / self.runs if self.runs and is_complete else None

    def get_function_shares(self) -> list[Share[str]]:
        """Return the time of each function with its helpers, but without its subprograms."""
        return self._get_shares(lambda stack: stack.calls[-1].function)

    def get_line_shares(self) -> list[Share[Location]]:
        """Return the time of each line with its helpers, wherever the line was inlined."""
        return self._get_shares(
            lambda stack: leaf._replace(function="") if (leaf := stack.calls[-1]).line else leaf
        )

    def get_helper_shares(self) -> list[Share[str]]:
        return self._get_shares(lambda stack: stack.kernel[0] if stack.kernel else None)

    def get_map_shares(self) -> list[Share[MapName]]:
        return self._get_shares(lambda stack: stack.map)

    def iter_frames(self) -> Iterator[tuple[list[StackFrame], Weight]]:
        """Yield each stack as its program, subprograms, line, map and kernel functions."""
        for stack, weight in self.stacks:
            main, *subprograms = stack.calls
            frames = [
                StackFrame(FrameKind.PROGRAM, self.name, main),
                *(StackFrame(FrameKind.SUBPROGRAM, call.function, call) for call in subprograms),
                StackFrame(FrameKind.LINE, stack.calls[-1].label, stack.calls[-1]),
                *([StackFrame(FrameKind.MAP, f"map:{stack.map.name}")] if stack.map else []),
                *(StackFrame(FrameKind.KERNEL, name) for name in stack.kernel),
            ]
            yield frames, weight

    def _get_shares[Item: Hashable](self, key: Callable[[Stack], Item | None]) -> list[Share[Item]]:
        """Sum the stacks by `key`, and return the largest share first."""
        sums: dict[Item, Weight] = {}
        for stack, weight in self.stacks:
            if (item := key(stack)) is not None:
                weight.add_to(sums, item)
        total, per_run = self.nanoseconds, self.ns_per_run
        return [
            Share(item, samples, ns / total, per_run and per_run * ns / total)
            for item, (samples, ns) in sorted(sums.items(), key=lambda pair: -pair[1][1])
        ]


class Profile(NamedTuple):
    started_at: float  # seconds since the epoch
    seconds: float
    programs: tuple[ProgramProfile, ...]  # most expensive first
    gap: str = ""  # why samples were unavailable for part of the duration

    @property
    def samples(self) -> int:
        return sum(program.samples for program in self.programs)
