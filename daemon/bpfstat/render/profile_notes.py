"""The caveats of a profile, which every output format shows."""

import math
from collections import defaultdict

from ..model.profile import (
    UNKNOWN_FUNCTION,
    UNKNOWN_LOCATION,
    UNKNOWN_MAP,
    Profile,
    ProgramProfile,
)
from ..model.reasons import explain_reason
from ..text import escape_text, truncate_list

# With this many samples, a share's 95% confidence interval is at most +-5 percentage points.
_MIN_SAMPLES = 400
_MAX_PROGRAMS_PER_NOTE = 10


def build_all_notes(profile: Profile) -> list[str]:
    """Return each distinct note once, after the programs that it applies to."""
    titles_by_note = defaultdict(list)
    for program in profile.programs:
        for note in build_program_caveats(program):
            titles_by_note[note].append(f"{program.name} (id {program.id})")
    return build_profile_notes(profile) + [
        escape_text(f"{', '.join(truncate_list(titles, _MAX_PROGRAMS_PER_NOTE))}: {note}")
        for note, titles in titles_by_note.items()
    ]


def build_profile_notes(profile: Profile) -> list[str]:
    notes = []
    if profile.gap:
        cause = explain_reason(profile.gap)
        notes.append(f"Sampling stopped for some of the time, so times are too low: {cause}.")
    elif not profile.samples:
        notes.append("No sample hit a program. Put the programs under load, or sample for longer.")
    return notes


def build_program_caveats(program: ProgramProfile) -> list[str]:
    notes, locations = [], [stack.calls[-1] for stack, _ in program.stacks]
    if 0 < program.samples < _MIN_SAMPLES:
        error_points = 100 / math.sqrt(program.samples)
        notes.append(
            f"Too few samples: a share may be off by {error_points:.0f} points. Sample for longer."
        )
    if program.unsampled:
        notes.append(
            f"Under-sampled: the timer missed about {program.unsampled:.0%} of the run time, as it "
            "does while interrupts are off or a virtual CPU waits. Shares cover only the rest, "
            "and `bpfstat stat` has the total."
        )
    if any(location.offset is not None for location in locations):
        notes.append(
            "No line information, so these are offsets in the code that `bpftool prog dump jited` "
            "shows. For lines, compile with `clang -g`, and load the program with its BTF."
        )
    if UNKNOWN_LOCATION in locations:
        notes.append(
            "A line is unknown if the kernel's unwinder skipped the program, the program was "
            "unloaded before its code was read, or the profile was full."
        )
    if any(stack.kernel[:1] == (UNKNOWN_FUNCTION,) for stack, _ in program.stacks):
        notes.append("Unknown helpers have no maps. To name them, let bpfstat read /proc/kallsyms.")
    if any(stack.map == UNKNOWN_MAP for stack, _ in program.stacks):
        notes.append("An unknown map is a helper's map argument that is computed at run time.")
    return notes
